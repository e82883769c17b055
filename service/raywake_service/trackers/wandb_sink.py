"""Weights & Biases, through its client and its usual variables.

The client sends in the background and confirms nothing, so Raywake's record cannot say what has arrived.
Online, the position travels with the metrics, in the run's summary. Offline, each start writes the whole run.
"""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from PIL.Image import Image

from raywake.sink import Sink

STEP = "step"  # W&B's own step can only rise, and the test scores belong to an earlier one
POSITION = "raywake/sent"
EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}
# The output, the command line and the load of this process say nothing about the workers.
SETTINGS = {"console": "off", "x_disable_meta": True, "x_disable_stats": True, "save_code": False}


class WandbSink(Sink):
    def open(self, run_id: str, name: str, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        self._run = wandb.init(
            id=run_id,
            name=os.environ.get("WANDB_NAME") or name,
            resume=None if is_offline else "allow",
            config=dict(config),
            allow_val_change=True,
            settings=wandb.Settings(quiet=True, **SETTINGS),
        )
        self._run.define_metric("*", step_metric=STEP)
        self._sent: dict[str, int] = json.loads(self._run.summary.get(POSITION, "{}"))
        if is_offline:
            _remove_earlier_copies(Path(self._run.dir).parent, run_id)

    def last_step(self, kind: Literal["metric", "image"], name: str) -> int:
        return self._sent.get(f"{kind} {name}", -1)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, STEP: step})
        self._sent |= {f"metric {name}": step for name in metrics}

    def log_image(self, step: int, name: str, image: Image) -> None:
        import wandb

        self._run.log({name: wandb.Image(image, caption=f"step {step}"), STEP: step})
        self._sent[f"image {name}"] = step

    def flush(self) -> None:
        self._run.summary[POSITION] = json.dumps(self._sent)

    def finish(self, status: str, summary: Mapping[str, Any]) -> None:
        self._run.summary.update({f"raywake/{name}": value for name, value in summary.items()})
        self._run.summary["raywake/status"] = status
        self._run.finish(EXIT_CODES[status])


def _remove_earlier_copies(folder: Path, run_id: str) -> None:
    """`wandb sync` would have one replace the other, and that of a killed process may be cut off."""
    for other in folder.parent.glob(f"offline-run-*-{run_id}*"):
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)
