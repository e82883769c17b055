"""Saves in the background, one checkpoint at a time. The caller waits only for a copy in memory."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.save_load import SavePlan
from raywake.checkpoint.staging import Staging


class AsyncSaver:
    def __init__(self) -> None:
        self._staging = Staging()
        self._thread = ThreadPoolExecutor(1, "raywake-saver")
        self._preallocating: Future[None] | None = None
        self._saving: Future[Checkpoint] | None = None

    def preallocate(self, plan: SavePlan) -> None:
        """Start allocating the host memory for saves of this size, in the background."""
        self._preallocating = self._thread.submit(self._staging.preallocate, plan.tensors)

    def start(self, plan: SavePlan, write: Callable[[SavePlan], Checkpoint]) -> None:
        """Copy the plan's tensors, and call `write` with the copy in the background."""
        assert self._saving is None, "collect() comes first"
        if self._preallocating:
            self._preallocating.result()
        if not self._staging.fits(plan.tensors):
            self._thread.submit(self._staging.preallocate, plan.tensors).result()
        self._saving = self._thread.submit(write, replace(plan, tensors=self._staging.copy(plan.tensors)))

    @property
    def has_ended(self) -> bool:
        """Whether a save is ready to be collected."""
        return self._saving is not None and self._saving.done()

    def collect(self) -> Checkpoint | None:
        """Wait for the save in flight, if there is one. Raises what it raised."""
        saving = self._saving
        self._saving = None
        return None if saving is None else saving.result()

    def close(self) -> None:
        """Wait for a save in flight, so that an error in training does not lose it."""
        self._thread.shutdown()
        self._staging.release()
