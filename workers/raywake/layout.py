"""The names in a run's directory. docs/runs.md describes each."""

RECORD = "run.json"
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
METRICS = "metrics"
TENSORBOARD = "tensorboard"
ASSETS = "assets"
WORK = "prepared"
LOGS = "logs"
EXPORT = "export.json"  # in an exported folder, in place of RECORD
