"""The final model: base and averages of one checkpoint, at a place that does not change."""

from collections.abc import Callable

from raywake.checkpoint import atomic, retention, save_load
from raywake.checkpoint.manifest import MANIFEST, Checkpoint, read_final, weights_file
from raywake.config.averages import POSTHOC_PREFIX
from raywake.config.schema import Config
from raywake.errors import DamageError
from raywake.events import Message
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import FINAL


def write_final(
    run: StoragePath, source: Checkpoint, config: Config, emit: Callable[[Message], None]
) -> None:
    """Write the weights of `source` as the run's final model, unless a better one is there already."""
    folder = run / FINAL
    names = [name for name in source.weights if not name.startswith(POSTHOC_PREFIX)]
    weights = {name: save_load.load_weights(source, name, lazy=True) for name in names}
    if earlier := read_final(run):
        if _is_better(earlier, source, config) and _is_intact(earlier):
            emit(Message(f"{folder} stays as it is: no checkpoint equals its model of step {earlier.step}."))
            return
        atomic.remove(earlier)
    if folder.info().is_file or any(map(folder.has, [MANIFEST, *map(weights_file, names)])):
        problem = f"{folder} holds a model that this run did not write, so the final one is not written."
        emit(Message(f"{problem} `raywake export` gives it.", warning=True))
        return
    contents = save_load.CheckpointState(weights, save_load.for_inference(source))
    save_load.save(folder, source.step, source.metrics, contents)


def _is_intact(checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.verify()
    except DamageError:
        return False
    return True


def _is_better(earlier: Checkpoint, source: Checkpoint, config: Config) -> bool:
    """Whether an earlier final model beats `source`, by its score or by having more averages.

    That happens when the checkpoint that it came from has been damaged since, which makes it the last copy.
    """
    if earlier.step == source.step:
        return not set(earlier.weights) <= set(source.weights)
    scored = config.checkpoint.final == "best" and earlier.score(config.monitor) is not None
    return scored and retention.ranked([source, earlier], config)[0] is earlier
