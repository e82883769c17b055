"""`raywake doctor --rehearse`: shows on the user's own task that a resumed run is the uninterrupted one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from raywake.checkpoint.manifest import Checkpoint, list_checkpoints
from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.errors import RaywakeError
from raywake.job import Rehearsal
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FINAL
from raywake.training.rehearsal import changed_attributes, differences
from raywake_service.console.exit_status import run_command
from raywake_service.console.signals import Interrupted
from raywake_service.processes import local_gpus

STEPS, SAVE_EVERY = 6, 3
EVAL_BATCHES = 2
ATTRIBUTES_SHOWN = 3


def rehearse(config: Config) -> str:
    """Says that the bits agree. Raises if they do not, or if the job fails."""
    with TemporaryDirectory(prefix="raywake-") as scratch:
        straight, resumed, run = (Path(scratch, name) for name in ("straight", "resumed", "run"))
        config = _shortened(config, run)
        _train_apart(config, Rehearsal(str(straight), STEPS))
        middle, *later = list_checkpoints(StoragePath.at(run))
        if not later:
            raise RaywakeError(
                f"A rehearsal needs a run of more than {SAVE_EVERY} steps. Raise train.max_steps."
            )
        for checkpoint in later:  # as if the run had been killed before them
            shutil.move(checkpoint.path, straight)
        shutil.rmtree(run / FINAL, ignore_errors=True)
        expected = Checkpoint.read(StoragePath.at(straight / later[-1].name))
        _train_apart(config, Rehearsal(str(resumed), expected.step - middle.step))
        difference = next(differences(expected, list_checkpoints(StoragePath.at(run))[-1]), None)
        what = f"resumed from step {middle.step} in a new process"
        if difference is None:
            return f"{what}, the run has the same bits at step {expected.step}"
        lost = changed_attributes(straight, resumed, middle.step)
        raise RaywakeError(
            f"{what}, the run differs at step {expected.step}: {difference}. {_cause(lost, config)}"
        )


def _shortened(config: Config, run: Path) -> Config:
    """The run keeps its length, and so its schedule. The rehearsal stops it early."""
    config = config.model_copy(deep=True)
    config.run.dir, config.run.resume, config.workers.max_failures = str(run), "auto", 0
    config.checkpoint.every, config.checkpoint.every_seconds, config.checkpoint.keep = SAVE_EVERY, None, None
    config.eval.every = config.eval.every and SAVE_EVERY
    config.eval.limit_batches, config.eval.predictions = EVAL_BATCHES, None
    return config


def _train_apart(config: Config, rehearsal: Rehearsal) -> None:
    """Train in a new process, which starts its own Ray."""
    message = json.dumps([config.model_dump(mode="json"), rehearsal])
    command = [sys.executable, "-P", "-m", __name__]
    result = subprocess.run(command, input=message, text=True, capture_output=True)
    if result.returncode < 0 or result.returncode > 128:
        raise Interrupted(abs(result.returncode) % 128)
    if result.returncode:
        raise RaywakeError(result.stderr.partition("Error: ")[2].strip() or result.stderr.strip())


def _cause(lost: list[str], config: Config) -> str:
    if lost:
        return (
            f"The resume did not bring back {', '.join(lost[:ATTRIBUTES_SHOWN])}. A task saves such values "
            "in state_dict() and load_state_dict(), a module in a buffer or its extra state, and an "
            "optimizer in its state_dict()."
        )
    if local_gpus() and config.workers.gpu is not False and config.train.deterministic is not True:
        return "Some GPU kernels add in no fixed order. Set train.deterministic=true."
    return (
        "No attribute of the task, the model or the optimizer was lost. Look for a global variable, state in "
        "the dataset, the clock, or a generator of your own that is not seeded."
    )


def _train() -> None:
    """What the new process runs."""
    from raywake_service.launch.train import launch

    keys, rehearsal = json.load(sys.stdin)
    launch(validate(Config, keys), rehearsal=Rehearsal(*rehearsal))


if __name__ == "__main__":
    run_command(_train)
