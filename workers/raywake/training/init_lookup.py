"""Finds what `init.checkpoint` or `init.weights` names, and checks it before any worker starts."""

from collections.abc import Callable

from raywake.checkpoint import save_load
from raywake.checkpoint.init_source import INDEX, InitSource, weight_files
from raywake.checkpoint.manifest import MANIFEST, STATE, Checkpoint, weights_file
from raywake.checkpoint.scan import frozen_damage, lost_averages, require_averages
from raywake.config.averages import POSTHOC_PREFIX
from raywake.config.schema import Config
from raywake.data.sampling.skips import NO_SKIPS, Skips
from raywake.errors import DamageError, InputError, suggest
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import EXPORT, EXPORT_FORMAT, EXPORT_VERSION, RECORD
from raywake.training.optimization.update import is_optimizer, optimizer_components
from raywake.training.warm_start import check_start

# The names that transformers, diffusers and peft give a model's weights, in order of preference.
_MODEL_FILES = [
    name + ending
    for name in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for ending in ("", INDEX)
] + ["adapter_model.safetensors"]
RunLookup = Callable[[str, str | int], Checkpoint]  # from a run's location, and "best", "last" or a step


def find_init_source(config: Config, checkpoint_of_run: RunLookup) -> InitSource | None:
    init = config.init
    key, location = (
        ("init.checkpoint", init.checkpoint) if init.checkpoint else ("init.weights", init.weights)
    )
    if location is None:
        return None
    place = StoragePath.at(location)
    if place.name.startswith("rank-") and place.parent.has(MANIFEST):
        raise InputError(f"{key}: {place} holds one worker's slices. Give its checkpoint, {place.parent}.")
    if not place.parent.has(place.name) and not place.parent.has(MANIFEST):
        raise InputError(f"{key}: there is no file or folder {place}.")
    found = _checkpoint(place, config, key, checkpoint_of_run)
    if found is not None:
        init_source = _from_checkpoint(*found, config, key)
    elif init.checkpoint:
        raise InputError(
            f"{key}: {place} is neither a run nor a checkpoint. init.weights takes plain weights."
        )
    else:
        init_source = _from_file(place, config)
    if init.checkpoint:
        _check_whole_state(init_source, config)
    return init_source


def inherited_skips(config: Config, init_source: InitSource | None) -> Skips:
    """The skips that `init.checkpoint` was trained under. Its step means another batch without them."""
    if not (config.init.checkpoint and init_source and isinstance(init_source.source, Checkpoint)):
        return NO_SKIPS
    return Skips.of(save_load.describe_components(init_source.source)["data"].get("skips", ()))


def is_run(place: StoragePath) -> bool:
    return not place.info().is_file and place.has(RECORD)


def _checkpoint(
    place: StoragePath, config: Config, key: str, checkpoint_of_run: RunLookup
) -> tuple[Checkpoint, str | None] | None:
    """The checkpoint that is meant, and its weights if the path is that of their file."""
    step, named = config.init.step, None
    if is_run(place):
        run = config.init.checkpoint or config.init.weights or ""  # as typed, with a URI's options
        default = "last" if config.init.checkpoint else "best"
        return checkpoint_of_run(run, default if step is None else step), None
    try:
        if not place.info().is_file and place.has(MANIFEST):
            checkpoint = Checkpoint.read(place)
        elif place.name.startswith("model") and place.parent.has(MANIFEST) and place.parent.has(STATE):
            checkpoint = Checkpoint.read(place.parent)
            named = {weights_file(name): name for name in checkpoint.weights}.get(place.name)
            if named is None:
                return None
        else:
            return None
    except DamageError:
        if place.info().is_file or place.has(STATE):
            raise
        return None  # some other program's manifest
    if step not in (None, checkpoint.step):
        raise InputError(f"init.step: {key} is not a run, but the checkpoint of step {checkpoint.step}.")
    return checkpoint, named


def _from_checkpoint(checkpoint: Checkpoint, named: str | None, config: Config, key: str) -> InitSource:
    folder, use = checkpoint.folder, config.init.use and config.init.use.lower()
    if named and use not in (None, named):
        raise InputError(f"init.use is {use}, but {key} is the file of the {named} weights. Leave one out.")
    name = named or use or "base"
    if folder.has(EXPORT) and name == folder.read_record(EXPORT, EXPORT_FORMAT, EXPORT_VERSION)["weights"]:
        name = "base"  # an export's only weights
    if name not in checkpoint.weights:
        names = [item for item in checkpoint.weights if not item.startswith(POSTHOC_PREFIX)]
        raise InputError(f"init.use: {folder} has no weights named {name}. {suggest(name, names)}")
    present = folder.entries()
    if lost := checkpoint.lacks(name, present):
        raise InputError(checkpoint.missing(lost))
    if damage := frozen_damage(checkpoint):
        raise InputError(damage)
    profiles = [item for item in checkpoint.weights if item.startswith(POSTHOC_PREFIX) and item != name]
    return InitSource(checkpoint.without([*lost_averages(checkpoint, present), *profiles]), name)


def _from_file(place: StoragePath, config: Config) -> InitSource:
    if config.init.use or config.init.step is not None:
        raise InputError(f"init.use and init.step choose within a run, and {place} is none. Leave them out.")
    if not place.info().is_file:
        if not (names := list(filter(place.has, _MODEL_FILES))):
            raise InputError(f"init.weights: {place} is not a run, a checkpoint or a file of weights.")
        place = place / names[0]
    weight_files(place)
    if place.is_local:
        InitSource(place).read_weights()  # the files are mapped, so this reads little
    return InitSource(place)


def _check_whole_state(init_source: InitSource, config: Config) -> None:
    checkpoint = init_source.source
    assert isinstance(checkpoint, Checkpoint)
    components = save_load.describe_components(checkpoint)
    stored = {key: item.get("name") for key, item in components.items() if is_optimizer(key)}
    if not stored:
        raise InputError(
            f"init.checkpoint: {checkpoint.path} has no training state. Give it as init.weights."
        )
    wanted = optimizer_components(config.optim)
    for key, name in stored.items():
        if key in wanted and name in (None, wanted[key]):
            continue
        if key == "optimizer" and key in wanted:
            problem = f"optim.name is {config.optim.name}, but init.checkpoint has the state of {name}"
        else:
            problem = (
                f"The phases or optimizers under optim are not those of init.checkpoint, which has {key}"
            )
        raise InputError(f"{problem}. Set it back, or use init.weights.")
    require_averages(checkpoint, list(config.averages), config)
    check_start(checkpoint.step, config.train.max_steps or 0)
