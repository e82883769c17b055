"""Gives a new run's train state what `init.checkpoint` or `init.weights` names."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from raywake.checkpoint import save_load
from raywake.checkpoint.huggingface import weight_names
from raywake.checkpoint.init_source import InitSource
from raywake.checkpoint.manifest import Checkpoint
from raywake.checkpoint.sharded import Stored
from raywake.config.schema import Config
from raywake.data.sampling.order import SampleOrder
from raywake.errors import InputError
from raywake.events import Message
from raywake.modules import buffer_places, plain_state
from raywake.training import early_stopping
from raywake.training.local_state import declare_late_buffers
from raywake.training.optimization.torch_optimizer import TRAINED_WEIGHTS
from raywake.training.optimization.update import is_optimizer
from raywake.training.train_state import TrainState

KEYS_SHOWN = 12


def warm_start(
    init_source: InitSource, train_state: TrainState, config: Config, order: SampleOrder
) -> list[Message]:
    if config.init.checkpoint:
        return list(_whole_state(init_source, train_state, order))
    return list(_weights_alone(init_source, train_state, config.init.strict))


def check_start(step: int, steps: int) -> None:
    """A run of no steps only evaluates, whatever step it starts from."""
    if 0 < steps < step:
        raise InputError(
            f"init.checkpoint is of step {step}, past this run's end at {steps}. Its steps count too: "
            "raise train.max_steps or train.epochs, or use init.weights to start at step 0."
        )


def _whole_state(init_source: InitSource, train_state: TrainState, order: SampleOrder) -> Iterator[Message]:
    checkpoint = init_source.source
    assert isinstance(checkpoint, Checkpoint)
    contents = save_load.load(checkpoint, lazy=True)
    contents.weights["base"] = contents.weights[init_source.weights]
    if init_source.weights != "base":  # or they would replace the chosen weights again
        for name in filter(is_optimizer, contents.components):
            contents.components[name].pop(TRAINED_WEIGHTS, None)
    contents.components.pop(early_stopping.COMPONENT, None)  # that run's reason to end is not this one's
    declare_late_buffers(train_state.model, save_load.first_workers_state(checkpoint))
    buffers = buffer_places(train_state.model)
    if problems := _compare(plain_state(train_state.model), contents.weights["base"], buffers)[1]:
        raise InputError(
            "\n".join([f"init.checkpoint: {init_source} does not fit the task's model.", *problems])
            + "\ninit.weights takes the weights that do fit."
        )
    yield Message(f"Going on from step {checkpoint.step} of {init_source}. No key is missing or unexpected.")
    yield from train_state.restore(
        checkpoint.step, train_state.select(contents, checkpoint.path), checkpoint.path
    )
    if changed := order.changes(contents.components["data"]):
        what = f"The sample order differs from that checkpoint's, in {', '.join(changed)}"
        yield Message(f"{what}. Training goes on at step {checkpoint.step} of the new order.", warning=True)


def _weights_alone(init_source: InitSource, train_state: TrainState, strict: bool) -> Iterator[Message]:
    own = plain_state(train_state.model)
    given: Mapping[str, Any] = _unwrapped(init_source.read_weights(), own)
    if given.keys() - own.keys():
        given = weight_names.under_own_keys(train_state.model, given)
    fitting, problems = _compare(own, given, _unsized_buffers(train_state.model))
    if not fitting or (strict and problems):
        what = "init.strict is true, and not every" if fitting else "init.weights: no"
        raise InputError("\n".join([f"{what} key of {init_source} fits the task's model.", *problems]))
    train_state.start_from(fitting, str(init_source))
    if problems:
        lead = f"Starting from {len(fitting)} keys of {init_source}."
        rest = "The rest of the model starts as it was built."
        yield Message("\n".join([f"{lead} {rest}", *problems]), warning=True)
    else:
        yield Message(f"Starting from {init_source}. No key is missing or unexpected.")


def _unwrapped(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Without the prefixes that torch.compile and DDP gave the keys."""
    plain = {key if key in own else key.replace("_orig_mod.", ""): item for key, item in state.items()}
    if all(key.startswith("module.") and key not in own for key in plain):
        return {key.removeprefix("module."): item for key, item in plain.items()}
    return plain


def _unsized_buffers(model: nn.Module) -> set[str]:
    """The keys of buffers that get their size in training: None or empty ones, and observers'."""
    return {
        key
        for key, (module, name) in buffer_places(model).items()
        if (buffer := module._buffers[name]) is None
        or not buffer.numel()
        or hasattr(module, "calculate_qparams")
    }


def _compare(
    own: Mapping[str, Any], given: Mapping[str, Any], any_size: Container[str]
) -> tuple[dict[str, Any], list[str]]:
    """The given entries that fit the model's own, and a line for each kind of misfit."""
    fitting, misshapen = {key: item for key, item in given.items() if key in any_size}, []
    for key in filter(own.__contains__, given):
        if (shape := _shape(given[key])) == _shape(own[key]) or key in any_size:
            fitting[key] = given[key]
        else:
            misshapen.append(f"{key} {shape} for {_shape(own[key])}")
    # A tied weight is often stored under just one of its names.
    covered = {id(own[key]) for key in fitting.keys() & own.keys()}
    kinds = {
        "Missing keys": [key for key, item in own.items() if key not in given and id(item) not in covered],
        "Unexpected keys": [key for key in given if key not in own and key not in any_size],
        "Keys of another shape": misshapen,
    }
    return fitting, [f"{kind} ({len(keys)}): {_some(keys)}" for kind, keys in kinds.items() if keys]


def _shape(item: Any) -> list[int] | None:
    return list(item.shape) if isinstance(item, Stored) else None


def _some(keys: Sequence[str]) -> str:
    if len(keys) > KEYS_SHOWN:
        print("\n".join(keys))  # under Ray this goes to the log
    return ", ".join(keys[:KEYS_SHOWN]) + (", and more in the log or above" if len(keys) > KEYS_SHOWN else "")
