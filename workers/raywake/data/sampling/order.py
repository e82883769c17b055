"""Which samples make global batch n of an epoch. No I/O, no history and no rank in it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from raywake.data.sampling.permutation import permute
from raywake.data.sampling.skips import NO_SKIPS, Skips
from raywake.errors import InputError
from raywake.seeds import SeedDomain, derive

if TYPE_CHECKING:
    from raywake.data.sampling.samplers import Sampler

VERSION = 1  # of the order itself: a stored position means nothing under another
VERSION_WITH_SKIPS = 2  # the same order, so that a release which cannot skip sees a difference
BLOCK = 8192  # positions worked out at once, which spreads numpy's overhead over many batches


@dataclass(frozen=True)
class SampleOrder:
    """The order of a dataset's samples in each epoch, as a pure function of these settings.

    Each epoch shuffles the shards, lays them end to end, and cuts that line into `lanes` equal parts.
    Each lane is shuffled within windows of at most `window` samples, and a batch takes from the lanes in
    turn. A batch lists its samples lane by lane, so a rank that takes a slice of each batch stays in the
    same few lanes and needs only their shards. A dataset without shards is one shard; with the default
    of one lane and no window it gets a full shuffle. Without `shuffle`, the order is the stored one.

    In mosaicml-streaming's terms, a lane is a canonical node, and a window is a shuffle block.
    """

    shard_sizes: tuple[int, ...]
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    drop_last: bool = False
    lanes: int = 1
    window: int | None = None
    limit: int | None = None  # batches in an epoch
    fingerprint: str | None = None  # of stored shards, whose layout the order depends on
    stamps: str | None = None  # of Parquet files' times of change. A copy has others, so it is no setting
    sampler: "Sampler | None" = None
    is_open_ended: bool = False  # a stream has more than `samples` rows, and the run will not need them
    skips: Skips = NO_SKIPS  # they leave batches out of what is read, and change no batch

    def __post_init__(self) -> None:
        for name in ("batch_size", "lanes", "window", "limit"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value > 0):
                raise InputError(f"{name} must be a whole number above 0; got {value!r}.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_line"}

    @cached_property
    def samples(self) -> int:
        return sum(self.shard_sizes)

    @cached_property
    def batches(self) -> int:
        count = self.samples // self.batch_size if self.drop_last else -(-self.samples // self.batch_size)
        return min(count, self.limit or count)

    def size_of(self, batch: int) -> int:
        return min(self.batch_size, self.samples - batch * self.batch_size)

    def place_of(self, step: int) -> tuple[int, int]:
        """The epoch and the number in it of the batch that follows `step` finished steps."""
        return divmod(self.skips.batch_of(step + 1) - 1, self.batches)

    def settings(self) -> dict[str, Any]:
        """The settings that a stored position depends on."""
        names = "samples", "batch_size", "seed", "shuffle", "drop_last", "lanes", "window", "limit"
        shards = {"shards": self.fingerprint} if self.fingerprint else {}
        sampler = {"sampler": self.sampler.fingerprint} if self.sampler else {}
        open_ended = {"is_open_ended": True} if self.is_open_ended else {}
        own = {name: getattr(self, name) for name in names}
        skips = (
            {"version": VERSION_WITH_SKIPS, "skips": list(map(list, self.skips.spans))} if self.skips else {}
        )
        return {"version": VERSION} | own | shards | sampler | open_ended | skips

    def changes(self, stored: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The settings that differ from stored ones, by name: before, and now."""
        now = self.settings()
        pairs = {name: (stored.get(name), now.get(name)) for name in (*now, "shards", "streams", "sampler")}
        pairs.pop("is_open_ended", None)
        pairs.pop("skips", None)  # a rollback adds some after the checkpoint
        if stored.get("version") in (VERSION, VERSION_WITH_SKIPS):
            del pairs["version"]
        if self._may_equal(stored):
            del pairs["samples"]
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def _may_equal(self, stored: Mapping[str, Any]) -> bool:
        """Whether two counts can be of one stream, since the smaller was cut short by the run's length."""
        if self.is_open_ended and self.samples < stored["samples"]:
            return True
        return bool(stored.get("is_open_ended")) and self.samples >= stored["samples"]

    def epoch(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """The sample indices of each global batch, from batch `start` on."""
        if self.sampler is not None:
            yield from self.sampler.batches(replace(self, sampler=None), epoch, start)
            return
        stop = min(self.samples, self.batches * self.batch_size)
        block = max(1, BLOCK // self.batch_size) * self.batch_size
        for first in range(start * self.batch_size, stop, block):
            positions = np.arange(first, min(first + block, stop))
            if self.lanes > 1 and self.shuffle:
                by_lane = positions // self.batch_size * self.lanes + positions % self.lanes
                positions = positions[by_lane.argsort(kind="stable")]
            indices = self.at(epoch, positions)
            yield from (indices[at : at + self.batch_size] for at in range(0, len(indices), self.batch_size))

    def kept(self, epoch: int, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The batches of `epoch()` that are not skipped, each with its number."""
        for stretch in self.skips.kept(epoch, self.batches, start):
            yield from enumerate(islice(self.epoch(epoch, stretch.start), len(stretch)), stretch.start)

    def at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """The samples at some positions of an epoch. Position p is in lane p modulo `lanes`."""
        if not self.shuffle:
            return positions
        ends, shifts = self._line(epoch)
        places = self._places(epoch, positions)
        return places + shifts[ends.searchsorted(places, side="right")]

    @cached_property
    def _line(self) -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
        """For an epoch: where each shard ends on its line, and the step from there to a sample's index."""
        sizes = np.asarray(self.shard_sizes, np.int64)
        seed = self.seed  # so that the cached function does not refer to `self`

        @lru_cache(2)
        def line(epoch: int) -> tuple[np.ndarray, np.ndarray]:
            shards = permute(np.arange(len(sizes)), len(sizes), derive(seed, SeedDomain.SHARDS, epoch))
            ends = np.cumsum(sizes[shards])
            return ends, np.cumsum(sizes)[shards] - ends

        return line

    def _places(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Where each position lies on the epoch's line of shards, after the shuffle within its window."""
        depth, lane = np.divmod(positions, self.lanes)
        shortest, longer = divmod(self.samples, self.lanes)
        lane_size = shortest + (lane < longer)
        windows = -(-lane_size // (self.window or self.samples))
        width = -(-lane_size // windows)  # equal windows, or a short last one would hardly mix
        window, place = np.divmod(depth, width)
        keys = derive(self.seed, SeedDomain.WINDOW, epoch, lane.astype(np.uint64), window.astype(np.uint64))
        place = permute(place, np.minimum(width, lane_size - window * width), keys)
        return lane * shortest + np.minimum(lane, longer) + window * width + place


def without_lanes(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for a dataset that has no shards. Refuses `lanes` and `window`, which need shards."""
    for name in ("lanes", "window"):
        if settings.get(name) is not None:
            raise InputError(f"The setting {name} is only for a dataset of shards. Leave it out.")
    return {name: value for name, value in settings.items() if name not in ("lanes", "window")}
