"""A validation split out of the training data."""

from raywake import InputError
from raywake.streaming import StreamingDataset

MOST_BYTES = 4 * 2**30


def evenly(total: int, count: int) -> set[int]:
    """`count` places below `total`, at even distances."""
    return {(index + 1) * total // count - 1 for index in range(count)} - {-1}


def hold_out_shards(shards: StreamingDataset, fraction: float, held_out: bool, key: str) -> StreamingDataset:
    """The held-out samples, or the others. An error advises to set `key`, for separate validation data."""
    if not fraction:
        return shards
    if shards.nbytes > MOST_BYTES:
        raise InputError(
            f"The shards have {shards.nbytes / 2**30:,.0f} GB, and each validation would fetch them for its "
            f"held-out samples. Give {key} shards of its own, or set task.val_fraction=0."
        )
    return shards.split(fraction)[held_out]
