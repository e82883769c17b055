"""The names in a run's directory. docs/runs.md describes each."""

RECORD = "run.json"
CHECKPOINTS = "checkpoints"
METRICS = "metrics"
TENSORBOARD = "tensorboard"
ASSETS = "assets"
WORK = "prepared"
LOGS = "logs"
