"""The average of a model's weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from raywake.ema.averaged_module import AveragedModule
from raywake.ema.blueprint import Blueprint
from raywake.ema.decay import Decay, DecayShape, Warmup
from raywake.ema.model_tensors import ModelTensors
from raywake.ema.tracker import AverageTracker
from raywake.errors import InputError, RaywakeError, suggest
from raywake.modules import is_dense, name_patterns, named_parameters, overwrite, plain_state
from raywake.optim import remainders
from raywake.optim.averaging import Tracker, tracker_of
from raywake.optim.kernels.dispatch import Dispatcher
from raywake.optim.kernels.table import Algorithm, TensorEntry

STATE_VERSION = 1


class EMA:
    """An exponential moving average of `model`'s parameters and buffers, kept in at least fp32.

    It starts as a copy of the weights. Give it to a fused optimizer, or call `update()` after each step
    of any other. An optimizer with `state="int8"` holds the parameters' averages in 24 bits.

    Args:
        decay: each step makes `ema = decay * ema + (1 - decay) * weights`. 0.999 if nothing replaces it.
        half_life: in place of `decay`, the samples after which a step counts half. Needs `batch_size`.
        sigma_rel: in place of `decay`, a window that grows with the run and has this relative width.
        schedule: "linear" or "cosine" takes the decay to `final_decay` (by default 1) in `schedule_steps`.
        warmup: starts from a low decay. At step t, "ratio" caps it at t / (9 + t), and "power" at
            1 - (1 + (t - 1) / warmup_steps) ** -warmup_power.
        start_step: up to this step the average is a copy of the weights.
        every: updates at every Nth step only, with the decay corrected to span the same time.
        match: shell patterns for the names of what is averaged. The rest is the live model's, with no copy.
        buffers: whether float buffers are averaged or copied. Integer buffers are always copied, and so are
            those of torch's spectral norm, pruning and quantization.
        copy_buffers: shell patterns for the names of further buffers to copy.
        device: where the average lives; by default beside each weight.
        skip_frozen: keeps no copy of frozen parameters. One's average starts when it is unfrozen.
    """

    _module: AveragedModule | None = None  # made on first use

    def __init__(
        self,
        model: nn.Module,
        decay: float | None = None,
        *,
        half_life: float | None = None,
        batch_size: int | None = None,
        sigma_rel: float | None = None,
        warmup: Warmup | None = None,
        warmup_steps: float = 1.0,
        warmup_power: float = 2 / 3,
        start_step: int = 0,
        every: int = 1,
        buffers: Literal["average", "copy"] = "average",
        copy_buffers: str | Iterable[str] = (),
        device: torch.device | str | None = None,
        skip_frozen: bool = False,
        match: str | Iterable[str] | None = None,
        schedule: DecayShape = "constant",
        final_decay: float | None = None,
        schedule_steps: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"EMA takes the model itself, not a {type(model).__name__}.")
        if buffers not in ("average", "copy"):
            raise InputError(f"buffers must be 'average' or 'copy'; got {buffers!r}.")
        if decay is None and half_life is None and sigma_rel is None:
            decay = 0.999
        decays = Decay(
            *(decay, half_life, batch_size, sigma_rel, warmup, warmup_steps, warmup_power, start_step, every),
            *(schedule, final_decay, schedule_steps),
        )
        indexed_device = None if device is None else torch.empty(0, device=device).device
        found = ModelTensors(model)
        patterns = [copy_buffers] if isinstance(copy_buffers, str) else list(copy_buffers)
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in found.buffers):
                hint = suggest(pattern, sorted(found.buffers)) if found.buffers else "The model has none."
                raise InputError(f"copy_buffers: no buffer matches {pattern}. {hint}")
        matched = None if match is None else [match] if isinstance(match, str) else list(match)
        for pattern in matched or ():
            if not any(fnmatchcase(name, pattern) for name in found.tensors):
                hint = suggest(pattern, name_patterns(found.tensors))
                raise InputError(f"match: no parameter or buffer matches {pattern}. {hint}")
        self._tracker = AverageTracker(
            model,
            decays,
            indexed_device,
            copies_buffers=buffers == "copy",
            copied_patterns=patterns,
            patterns=matched,
            skipped=set(found.tensors) - found.buffers if skip_frozen else set(),  # `bind` keeps the frozen
        )
        self._alone: tuple[object, Dispatcher] | None = None  # the kernel of `update`
        self._tracker.bind()

    @property
    def step(self) -> int:
        """The optimizer steps seen so far; those skipped for an overflow do not count."""
        return int(self._tracker.step)

    @property
    def module(self) -> Any:
        """A module of the model's class that holds the average, and follows it: a teacher, for example.

        Its parameters share the average's memory and take no gradients. It starts in eval mode. What it
        writes to its buffers is dropped at the next update.
        """
        if self._module is None or self._module.linked_to is not self._tracker.bind():
            self._refresh_module()
        assert self._module is not None
        return self._module.module

    def _refresh_module(self) -> None:
        tracker = self._tracker
        live = tracker.bind()
        if self._module is not None and self._module.linked_to is live:
            self._module.refresh()
            return
        if self._module is None or not self._module.fits(tracker.model):
            blueprint = Blueprint(tracker.model)
            self._module = AveragedModule(blueprint, named_parameters(tracker.model), shared=[self])
            tracker.on_change = self._refresh_module
        self._module.link(live, live.tensors | tracker.whole_tensors())

    def update(self) -> None:
        """Move the average toward the weights. Call it once after each optimizer step."""
        tracker = self._tracker
        if tracker.owned:
            raise RaywakeError("This EMA belongs to an optimizer, whose step() updates it. Remove update().")
        inputs = tracker.bind(), remainders.changes()
        if self._alone is None or self._alone[0] != inputs:
            entries: list[TensorEntry] = []
            tracker.add_to(entries, 0)
            self._alone = inputs, Dispatcher(entries, 1, Algorithm.SGD)
        self._alone[1].update([], 1.0, [tracker.advance(1)], 1.0)
        tracker.changed()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the averaged weights inside the block, and exactly its own after it."""
        tracker = self._tracker
        live = tracker.bind().tensors
        own = {name: live[name].detach().clone() for name in tracker.distinct_names()}
        was_applied = tracker.applied
        tracker.applied = True
        try:
            _copy(tracker.value, live, own)
            yield
        finally:
            tracker.applied = was_applied
            _copy(
                own.__getitem__, ModelTensors(tracker.model).tensors, own
            )  # the block may have moved the model

    def weights(self) -> dict[str, Any]:
        """A copy of the averaged `state_dict`. It loads into the model without its wrappers."""
        return {key: _copied(value) for key, value in self._view().items()}

    def reset(self) -> None:
        """Start again from the model's present weights, at step 0."""
        tracker = self._tracker
        live = tracker.bind().tensors
        for name in tracker.distinct_names():
            tracker.overwrite(name, live[name])
        torch.clear_autocast_cache()
        tracker.step = 0
        tracker.changed()

    def state_dict(self) -> dict[str, Any]:
        """The state to resume from. As in torch, its tensors are the live ones. Settings are not in it.

        Compact averages are given as fp32 copies on the host.
        """
        return {"version": STATE_VERSION, "step": self.step, "weights": self._view(copies_on="cpu")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise InputError("This is not the state_dict() of an EMA, or it is from a newer Raywake.")
        tracker = self._tracker
        model_tensors = tracker.bind()
        live = model_tensors.tensors
        names = {id(tensor): name for name, tensor in reversed(live.items())}
        keys = {names.get(id(value)): key for key, value in plain_state(tracker.model).items()}
        loaded = {name: state["weights"].get(keys.get(name, name)) for name in tracker.distinct_names()}
        for name, value in loaded.items():
            # A buffer may have grown. Unless the model's is loaded too, its average then starts again.
            if value is None or (value.shape != live[name].shape and name not in model_tensors.buffers):
                found = "nothing" if value is None else f"shape {tuple(value.shape)}"
                raise InputError(f"The EMA state has {found} for {name}, of shape {tuple(live[name].shape)}.")
        for name, value in loaded.items():
            tracker.overwrite(name, value)
        torch.clear_autocast_cache()
        if any(value.shape != live[name].shape for name, value in loaded.items()):
            tracker.model_tensors = None
        tracker.step = state["step"]
        tracker.changed()

    def __getstate__(self) -> dict[str, Any]:
        """A flat dict, with the tracker's fields under underscore names. Tables of addresses are left out."""
        state = vars(self) | {f"_{name}": value for name, value in vars(self._tracker).items()}
        del state["_tracker"], state["_model_tensors"]
        return state | {
            "_alone": None,
            "_module": None,
            "_unpacked": None,
            "_on_change": None,
            "_owned": False,
            "_updated_by": {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = dict(state)
        names = [item.name for item in fields(AverageTracker)]
        stored = {name: own.pop(f"_{name}") for name in names if f"_{name}" in own}
        vars(self._tracker).update(vars(AverageTracker(**stored)))  # with defaults for what older ones lack
        vars(self).update(own)

    @cached_property
    def _tracker(self) -> AverageTracker:
        """A blank for `__setstate__` to fill. An optimizer that the model refers to asks for it first."""
        return AverageTracker.__new__(AverageTracker)

    def _view(self, copies_on: str | None = None) -> dict[str, Any]:
        """The averaged `state_dict`, sharing memory with the average unless that is compact."""
        tracker = self._tracker
        live = tracker.bind().tensors
        known = {id(tensor): tracker.averages.get(name, tensor).detach() for name, tensor in live.items()}
        compact = (name for name in tracker.distinct_names() if name in tracker.remainders)
        known |= {id(live[name]): tracker.value(name).to(copies_on) for name in compact}
        state = plain_state(tracker.model)
        known |= {
            id(item): item for item in state.values() if isinstance(item, Tensor) and not is_dense(item)
        }
        if all(id(value) in known for value in state.values()):
            return {key: known[id(value)] for key, value in state.items()}
        with self.applied():  # a hook derives some entries from the weights
            state = plain_state(tracker.model)
            return {
                key: known[id(item)] if id(item) in known else _copied(item) for key, item in state.items()
            }


@tracker_of.register
def _tracker_of_ema(ema: EMA) -> Tracker:
    return ema._tracker


def moving_tensors(ema: EMA) -> set[str]:
    """The names of the tensors that `ema` averages, as opposed to those that it copies or skips."""
    return ema._tracker.moving_names()


def averaged_tensors(ema: EMA) -> tuple[ModelTensors, Mapping[str, Tensor]]:
    """The model's present tensors, and the averages of those that have one, by name."""
    return ema._tracker.bind(), ema._tracker.whole_tensors()


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _copy(source: Callable[[str], Tensor], target: Mapping[str, Tensor], names: Iterable[str]) -> None:
    for name in names:
        overwrite(target[name], source(name))
    torch.clear_autocast_cache()  # it would go on serving casts of the old weights
