"""The final model: base and averages of one checkpoint, at a place that does not change."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from raywake.checkpoint import atomic, retention, save_load
from raywake.checkpoint.manifest import MANIFEST, STATE, STATE_TENSORS, Checkpoint, read_final, weights_file
from raywake.checkpoint.shared_work import find_damage, share
from raywake.config.averages import POSTHOC_PREFIX
from raywake.config.schema import Config
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FINAL

if TYPE_CHECKING:
    from raywake.distributed import Ranks


def write_final(
    run: StoragePath, source: Checkpoint, config: Config, ranks: "Ranks", emit: Callable[[Message], None]
) -> None:
    """Write the weights of `source` as the run's final model, unless a better one is there already.

    All ranks call this, and each writes some of the files. `source` must have been checked for damage.
    """
    folder = run / FINAL
    names = [name for name in source.weights if not name.startswith(POSTHOC_PREFIX)]
    earlier = ranks.broadcast_from_rank0(lambda: read_final(run))
    if earlier and _is_better(earlier, source, config) and not find_damage(ranks, earlier):
        emit(Message(f"{folder} stays as it is: no checkpoint equals its model of step {earlier.step}."))
        return
    if not ranks.broadcast_from_rank0(lambda: _make_room(folder, earlier, names)):
        problem = f"{folder} holds a model that this run did not write, so the final one is not written."
        emit(Message(f"{problem} `raywake export` gives it.", warning=True))
        return
    with ExitStack() as saving:
        marked = atomic.saving(folder, [*map(weights_file, names), STATE_TENSORS, STATE])
        ranks.broadcast_from_rank0(lambda: saving.enter_context(marked))
        jobs = [partial(save_load.copy_weights, source, name, folder) for name in names]
        written = share(ranks, [*jobs, partial(save_load.copy_inference_state, source, names, folder)])
        files = {name: entry for entries in written for name, entry in entries.items()}
        ranks.broadcast_from_rank0(
            Checkpoint(folder, source.step, source.metrics, names, files, FINAL).commit
        )


def _make_room(folder: StoragePath, earlier: Checkpoint | None, names: Sequence[str]) -> bool:
    """Remove the run's earlier final model. Returns false if someone else's is in the way."""
    if earlier:
        atomic.remove(earlier)
    return not (folder.info().is_file or any(map(folder.has, [MANIFEST, *map(weights_file, names)])))


def _is_better(earlier: Checkpoint, source: Checkpoint, config: Config) -> bool:
    """Whether an earlier final model beats `source`, by its score or by having more averages.

    That happens when the checkpoint that it came from has been damaged since, which makes it the last copy.
    """
    if earlier.step == source.step:
        return not set(earlier.weights) <= set(source.weights)
    scored = config.checkpoint.final == "best" and earlier.score(config.monitor) is not None
    return scored and retention.ranked([source, earlier], config)[0] is earlier
