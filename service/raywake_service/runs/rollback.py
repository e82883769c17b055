"""`raywake rollback`: takes a run back to a kept checkpoint, and records the batches that it is to skip.

The record is written first, with the rollback marked as unfinished, which keeps `train` out until it is done.
"""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from raywake.checkpoint import store
from raywake.checkpoint.abandon import abandon_after
from raywake.checkpoint.manifest import Checkpoint
from raywake.data.sampling.skips import Skips, Span
from raywake.errors import DamageError, InputError
from raywake.storage.metrics_log import read_history
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import ABANDONED, METRICS
from raywake_service.runs.lock import RunLock
from raywake_service.runs.run import Rollback, Run, StoredRun
from raywake_service.runs.storage_errors import storage_errors

_STEPS = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")


def rollback(run: str | os.PathLike[str], to: str | int | None = None, skip: str | Sequence[str] = ()) -> Run:
    """Take a run back to one of its checkpoints. `train` then continues from there.

    What the run has stored of later steps moves to `abandoned/N` inside it.

    Args:
        run: its directory or URI.
        to: a checkpoint's step, "best" or "last". By default, the last one before the skipped steps.
        skip: ranges of steps such as "1200-1350", with both ends. The batches that those steps trained on are
            left out from now on.

    Raises:
        raywake.InputError: there is no such run or checkpoint, or the run is being trained.
    """
    steps = Skips.of(map(_parse_steps, [skip] if isinstance(skip, str | int) else skip)).spans
    if to is None and not steps:
        raise InputError(
            "Give the checkpoint to go back to with --to, the steps to skip with --skip, or both."
        )
    folder = StoragePath.at(run)
    with storage_errors(folder, "RUN"):
        StoredRun(folder)  # taking the lock would make a folder that is not there
        with RunLock(folder) as lock:
            _carry_out(StoredRun(folder), to, steps, lock)
    return Run(run)


def _parse_steps(text: str) -> Span:
    if not isinstance(text, str):  # (22, 25) could be two steps or four
        raise InputError(f'skip: give steps as text, such as "1200-1350" or ["12", "15"]; got {text!r}.')
    if found := _STEPS.fullmatch(text):
        first, last = int(found[1]), int(found[2] or found[1])
        if 0 < first <= last:
            return first, last
    raise InputError(f"--skip: {text} is not a step or a range of steps. Give it as in --skip 1200-1350.")


def _carry_out(run: StoredRun, to: str | int | None, steps: Sequence[Span], lock: RunLock) -> None:
    folder, record = run.folder, run.record
    earlier = list(record.rollbacks)
    # With no new step since the last rollback, steps still mean what they meant to it, and this replaces it.
    is_untrained = earlier and (earlier[-1].mark == record.mark or run.step <= earlier[-1].step)
    replaced = earlier.pop() if is_untrained else None
    checkpoint = _target(run, to, steps, replaced)
    before = replace(record, rollbacks=earlier).skips
    entry = Rollback(
        step=checkpoint.step,
        from_step=replaced.from_step if replaced else run.step,
        steps=list(steps),
        batches=[(before.batch_of(first), before.batch_of(last)) for first, last in steps],
        folder=replaced.folder if replaced else _unused_folder(folder, len(earlier) + 1),
        mark=record.mark,
    )
    if entry.step == entry.from_step and not steps and not replaced:
        raise InputError(f"--to: {run.path} is at step {entry.step} already. Choose an earlier checkpoint.")
    read_history(folder)  # damage is reported while nothing has changed
    lock.check()
    if not replaced:
        record.write(folder / entry.folder)
    record = replace(record, test=None, stop_reason=None, rollbacks=[*earlier, entry])
    replace(record, status="failed", error=entry.cut_short(run.path)).write(folder)
    store.remove_leftovers(folder, run.config)
    abandon_after(folder, entry.step, folder / entry.folder)
    lock.check()
    entry.is_finished = True
    replace(record, status="stopped", error=None).write(folder)


def _target(
    run: StoredRun, to: str | int | None, steps: Sequence[Span], replaced: Rollback | None
) -> Checkpoint:
    if replaced:  # if it was cut short, some of its later checkpoints are still there
        run.checkpoints = [item for item in run.checkpoints if item.step <= replaced.step]
    if to is None:
        to = next((item.step for item in reversed(run.checkpoints) if item.step < steps[0][0]), None)
    if to is None:
        kept = ", ".join(str(item.step) for item in run.checkpoints) or "none"
        raise InputError(
            f"--skip: {run.path} has no checkpoint before step {steps[0][0]}; it keeps {kept}. "
            "Skip later steps, or start anew with --overwrite."
        )
    checkpoint = run.checkpoint(to)
    if steps and steps[0][0] <= checkpoint.step:
        raise InputError(
            f"--skip: the checkpoint of step {checkpoint.step} has trained on step {steps[0][0]} already. "
            f"Skip from step {checkpoint.step + 1} on, or go back to an earlier checkpoint."
        )
    try:
        checkpoint.verify()
    except DamageError as error:
        raise DamageError(f"{error} Choose another checkpoint with --to.") from None
    return checkpoint


def _unused_folder(run: StoragePath, number: int) -> str:
    """One that holds only a record is from a rollback that was killed before it began."""
    names = (f"{ABANDONED}/{later}" for later in itertools.count(number))
    return next(name for name in names if not (run / name / METRICS).entries())
