"""Counts the samples that could not be read, over all ranks and restarts, against `data.max_bad_samples`."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from raywake.data.sampling.partition import MicroBatch
from raywake.distributed import Ranks
from raywake.errors import BadSampleError, InputError

KEY = "bad_samples"


class BadSamples:
    """A sample is skipped whenever it fails, so this count decides only whether the run goes on.

    Args:
        warn: tells the user something.
    """

    def __init__(self, limit: int, ranks: Ranks, warn: Callable[[str], None]) -> None:
        self.limit, self._ranks, self._warn = limit, ranks, warn
        self._known: set[tuple[str, int]] = set()  # each one's split and index; the same on all ranks
        self._new: dict[tuple[str, int], str] = {}  # with its error; only this rank has met these

    def __len__(self) -> int:
        return len(self._known)

    @property
    def has_new(self) -> bool:
        return bool(self._new)

    def watching(
        self, split: str, steps: Iterator[list[MicroBatch]]
    ) -> Generator[list[MicroBatch], None, None]:
        """Yield the same micro-batches, and note what was left out of them."""
        try:
            for micro_batches in steps:
                for index, error in (bad for micro_batch in micro_batches for bad in micro_batch.bad):
                    if (split, index) not in self._known:
                        self._new[split, index] = error
                yield micro_batches
        except BadSampleError as error:
            fix = "To skip such samples, run the same command with data.max_bad_samples=100."
            raise InputError(f"{error} {fix}") from None

    def share(self) -> None:
        """Log and count what any rank has newly met. All ranks call this together, and fail together."""
        if not self.limit:
            return
        own, self._new = self._new, {}
        parts = self._ranks.all_gather_object(lambda: own)
        found = {key: error for part in parts for key, error in part.items()}
        for (split, index), error in sorted(found.items()):
            sample = f"sample {index} of the {split} split"
            if len(self._known) >= self.limit:
                raise InputError(
                    f"More than data.max_bad_samples={self.limit} samples cannot be read. Raise it, and "
                    f"resume. The last is {sample}: {error}"
                )
            self._known.add((split, index))
            self._warn(f"Skipping {sample} ({len(self._known)} of at most {self.limit}): {error}")

    def state_dict(self) -> dict[str, Any]:
        return {KEY: [list(key) for key in sorted(self._known)]} if self._known else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._known = {(split, index) for split, index in state.get(KEY, ())}
