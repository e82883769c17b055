"""The names in a run's directory. docs/runs.md describes each."""

RECORD = "run.json"
CHECKPOINTS = "checkpoints"
DAMAGED = "damaged"
ABANDONED = "abandoned"  # a numbered folder for each rollback
FINAL = "final"
FROZEN = "frozen"
SNAPSHOTS = "snapshots"
METRICS = "metrics"
TENSORBOARD = "tensorboard"
TRACKERS = "trackers"
IMAGES = "images"
ASSETS = "assets"
ASSET_MANIFEST = "assets-manifest.json"
WORK = "prepared"
RAY_SHARDS = f"{WORK}/ray-data"
PREDICTIONS = "predictions"
POSTHOC_SCORES = "sweeps"
LOGS = "logs"
TRACES = "traces"
MODEL_CONFIG = "model-config"
MICRO_BATCHES = "micro-batches.json"
LOCK = ".raywake-claim"
EXPORT = "export.json"  # in an exported folder, in place of RECORD
EXPORT_FORMAT, EXPORT_VERSION = "raywake.export", 1

FOLDERS = (
    CHECKPOINTS,
    DAMAGED,
    FINAL,
    FROZEN,
    SNAPSHOTS,
    METRICS,
    TENSORBOARD,
    TRACKERS,
    IMAGES,
    ASSETS,
    WORK,
    PREDICTIONS,
    POSTHOC_SCORES,
    LOGS,
    TRACES,
    MODEL_CONFIG,
)

# The names of the files that Raywake writes in these folders. They have no manifest to list them.
FILE_PATTERNS = {
    METRICS: r"\d{6}-\d{6}\.jsonl",
    TENSORBOARD: r"events\.out\.tfevents\..+",
    TRACKERS: r".+\.sink\.json",
    IMAGES: r"step-(?P<step>\d{8,})-.+\.png",
    PREDICTIONS: r"step-\d{8,}-.+",
    POSTHOC_SCORES: r"\d{8,}-.+\.json",
    LOGS: r"\d{8}-\d{6}(\.part-\d{6,})?\.log",
    TRACES: r"step-\d{8,}\.json",
    MODEL_CONFIG: r"(model|config|generation_config)\.json",
}
