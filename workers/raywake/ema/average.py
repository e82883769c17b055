"""The average of a model's weights."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor, nn

from raywake.ema.decay import Decay, Warmup
from raywake.ema.model_tensors import ModelTensors
from raywake.errors import InputError, RaywakeError, suggest
from raywake.modules import is_dense, overwrite, plain_state
from raywake.optim.kernels.dispatch import Dispatcher
from raywake.optim.kernels.table import Algorithm, Scalar, TensorEntry, match_layout, wide_dtype

STATE_VERSION = 1
SEVERAL_OPTIMIZERS = (
    "Several optimizers have one EMA, so only the first to step updates it, before the others' parameters "
    "have moved. Give it to the optimizer that steps last, and to no other."
)


class EMA:
    """An exponential moving average of `model`'s parameters and buffers, kept in at least fp32.

    It starts as a copy of the weights. Give it to a fused optimizer, or call `update()` after each step
    of any other.

    Args:
        decay: each step makes `ema = decay * ema + (1 - decay) * weights`. 0.999 if nothing replaces it.
        half_life: in place of `decay`, the samples after which a step counts half. Needs `batch_size`.
        sigma_rel: in place of `decay`, a window that grows with the run and has this relative width.
        warmup: starts from a low decay. At step t, "ratio" caps it at t / (9 + t), and "power" at
            1 - (1 + (t - 1) / warmup_steps) ** -warmup_power.
        start_step: up to this step the average is a copy of the weights.
        every: updates at every Nth step only, with the decay corrected to span the same time.
        buffers: whether float buffers are averaged or copied. Integer buffers are always copied, and so are
            those of torch's spectral norm, pruning and quantization.
        copy_buffers: shell patterns for the names of further buffers to copy.
        device: where the average lives; by default beside each weight.
        skip_frozen: keeps no copy of frozen parameters. One's average starts when it is unfrozen.
    """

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
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"EMA takes the model itself, not a {type(model).__name__}.")
        if buffers not in ("average", "copy"):
            raise InputError(f"buffers must be 'average' or 'copy'; got {buffers!r}.")
        if decay is None and half_life is None and sigma_rel is None:
            decay = 0.999
        self._decay = Decay(
            decay, half_life, batch_size, sigma_rel, warmup, warmup_steps, warmup_power, start_step, every
        )
        self._model = model
        self._copies_buffers = buffers == "copy"
        self._device = None if device is None else torch.empty(0, device=device).device
        self._step: Scalar = 0
        self._most_steps = 0  # what `_step` would be without skipped steps, while it is on a GPU
        self._applied = False
        self._averages: dict[str, Tensor] = {}
        self._model_tensors: ModelTensors | None = None
        self._alone: tuple[ModelTensors, Dispatcher] | None = None  # the kernel of `update`
        self._owned = False  # by an optimizer
        self._updated_by: dict[int, set[int]] = {}  # the optimizers of this step, with their parameters' ids
        found = ModelTensors(model)
        self._copied_patterns = [copy_buffers] if isinstance(copy_buffers, str) else list(copy_buffers)
        for pattern in self._copied_patterns:
            if not any(fnmatchcase(name, pattern) for name in found.buffers):
                hint = suggest(pattern, sorted(found.buffers)) if found.buffers else "The model has none."
                raise InputError(f"copy_buffers: no buffer matches {pattern}. {hint}")
        self._skipped = set(found.tensors) - found.buffers if skip_frozen else set()  # `_rebind` narrows it
        self._frozen: list[Tensor] = []
        self._bind()

    @property
    def step(self) -> int:
        """The optimizer steps seen so far; those skipped for an overflow do not count."""
        return int(self._step)

    def update(self) -> None:
        """Move the average toward the weights. Call it once after each optimizer step."""
        if self._owned:
            raise RaywakeError("This EMA belongs to an optimizer, whose step() updates it. Remove update().")
        model_tensors = self._bind()
        if self._alone is None or self._alone[0] is not model_tensors:
            rows: list[TensorEntry] = []
            self._add_to(rows, 0)
            self._alone = model_tensors, Dispatcher(rows, 1, Algorithm.SGD)
        self._alone[1].update([], 1.0, [self._advance(1)], 1.0)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the averaged weights inside the block, and exactly its own after it."""
        live = self._bind().tensors
        own = {name: live[name].detach().clone() for name in self._distinct()}
        was_applied, self._applied = self._applied, True
        try:
            _copy(self._averages, live, own)
            yield
        finally:
            self._applied = was_applied
            _copy(own, ModelTensors(self._model).tensors, own)  # the block may have moved the model

    def weights(self) -> dict[str, Any]:
        """A copy of the averaged `state_dict`. It loads into the model without its wrappers."""
        return {key: _copied(value) for key, value in self._view().items()}

    def reset(self) -> None:
        """Start again from the model's present weights, at step 0."""
        _copy(self._bind().tensors, self._averages, self._distinct())
        self._step = 0

    def state_dict(self) -> dict[str, Any]:
        """The state to resume from. As in torch, its tensors are the live ones. Settings are not in it."""
        return {"version": STATE_VERSION, "step": self.step, "weights": self._view()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise InputError("This is not the state_dict() of an EMA, or it is from a newer Raywake.")
        model_tensors = self._bind()
        live = model_tensors.tensors
        names = {id(tensor): name for name, tensor in reversed(live.items())}
        keys = {names.get(id(value)): key for key, value in plain_state(self._model).items()}
        loaded = {name: state["weights"].get(keys.get(name, name)) for name in self._distinct()}
        for name, value in loaded.items():
            # A buffer may have grown. Unless the model's is loaded too, its average then starts again.
            if value is None or (value.shape != live[name].shape and name not in model_tensors.buffers):
                found = "nothing" if value is None else f"shape {tuple(value.shape)}"
                raise InputError(f"The EMA state has {found} for {name}, of shape {tuple(live[name].shape)}.")
        _copy(loaded, self._averages, loaded)
        if any(value.shape != live[name].shape for name, value in loaded.items()):
            self._model_tensors = None
        self._step = state["step"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_binding": None, "_alone": None, "_owned": False, "_updated_by": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        older = {
            "_copied_patterns": [],
            "_updated_by": {},
            "_most_steps": 0,
        }  # an earlier release lacks these
        vars(self).update(older | state)

    def _view(self) -> dict[str, Any]:
        """The averaged `state_dict`, sharing memory with the average."""
        live = self._bind().tensors
        known = {id(tensor): self._averages.get(name, tensor).detach() for name, tensor in live.items()}
        state = plain_state(self._model)
        known |= {
            id(item): item for item in state.values() if isinstance(item, Tensor) and not is_dense(item)
        }
        if all(id(value) in known for value in state.values()):
            return {key: known[id(value)] for key, value in state.items()}
        with self.applied():  # a hook derives some entries from the weights
            state = plain_state(self._model)
            return {
                key: known[id(item)] if id(item) in known else _copied(item) for key, item in state.items()
            }

    def _copies(self, name: str, model_tensors: ModelTensors) -> bool:
        """Whether the average takes this tensor as it is."""
        if name not in model_tensors.buffers:
            return False
        is_named = any(fnmatchcase(name, pattern) for pattern in self._copied_patterns)
        return self._copies_buffers or is_named or name in model_tensors.derived

    def _moving(self) -> set[str]:
        """The names of the tensors that are truly averaged."""
        model_tensors = self._bind()
        floats = (name for name, average in self._averages.items() if average.is_floating_point())
        return {name for name in floats if not self._copies(name, model_tensors)}

    def _distinct(self) -> list[str]:
        """One name for each average: tied weights have several."""
        return list({id(average): name for name, average in reversed(self._averages.items())}.values())[::-1]

    # The rest is what a fused optimizer calls.

    def _bind(self) -> ModelTensors:
        """The model's present tensors, each with an average of the same layout."""
        model_tensors = self._model_tensors
        if (
            model_tensors is None
            or not model_tensors.is_current()
            or any(item.requires_grad for item in self._frozen)
        ):
            return self._rebind()
        return model_tensors

    @torch.inference_mode(False)
    @torch.no_grad()
    def _rebind(self) -> ModelTensors:
        model_tensors = ModelTensors(self._model)
        self._skipped &= {name for name, tensor in model_tensors.tensors.items() if not tensor.requires_grad}
        self._frozen = [model_tensors.tensors[name] for name in self._skipped]
        averages: dict[str, Tensor] = {}
        by_tensor: dict[int, Tensor] = {}
        taken: set[int] = set()
        for name, tensor in model_tensors.tensors.items():
            if name in self._skipped:
                continue
            if id(tensor) not in by_tensor:
                old = self._averages.get(name)
                if old is None or old.shape != tensor.shape or old.is_meta:
                    old = tensor.detach().clone()  # a new tensor's average starts from its value
                elif id(old) in taken:
                    old = old.clone()  # weights that were tied are apart now
                by_tensor[id(tensor)] = match_layout(old, tensor, wide_dtype(tensor), self._device)
                taken.add(id(by_tensor[id(tensor)]))
            averages[name] = by_tensor[id(tensor)]
        self._averages, self._model_tensors = averages, model_tensors
        return model_tensors

    def _add_to(self, rows: list[TensorEntry], number: int) -> None:
        """Put this average into the rows as their average `number`, adding rows for tensors without one."""
        model_tensors = self._bind()
        by_tensor = {id(row.weight): row for row in rows}
        for name in self._distinct():
            tensor = model_tensors.tensors[name]
            if (row := by_tensor.get(id(tensor))) is None:
                rows.append(row := TensorEntry(tensor))
            row.averages[number] = self._averages[name]
            row.copied |= self._copies(name, model_tensors) << number

    def _counts(self, optimizer: int, params: Iterable[Tensor]) -> bool:
        """Whether this optimizer's step is a new one for the average.

        Optimizers with parameters of their own, as in a GAN, make one step together. It ends when some
        parameter is updated again.
        """
        if self._updated_by.keys() == {optimizer}:
            return True
        own = set(map(id, params))
        if self._updated_by and all(own.isdisjoint(other) for other in self._updated_by.values()):
            self._updated_by[optimizer] = own
            warnings.warn(SEVERAL_OPTIMIZERS, stacklevel=1)
            return False
        self._updated_by = {optimizer: own}
        return True

    def _advance(self, steps: Scalar) -> Scalar:
        """Count a step (1) or a skipped one (0), and return the share that a step taken now has."""
        if self._applied:
            raise RaywakeError("The model holds the averaged weights: leave ema.applied() before a step.")
        if isinstance(steps, Tensor) and self._device is not None and self._device.type == "cpu":
            return self._advance_on_host(steps)
        lerp_weight = self._decay.lerp_weight(self._step + 1)
        self._step = self._step + (steps.double() if isinstance(steps, Tensor) else steps)
        return lerp_weight

    def _advance_on_host(self, steps: Tensor) -> float:
        """Only the GPU knows which steps were skipped. The host asks it only when an update could be due."""
        if not isinstance(self._step, Tensor):
            self._most_steps = int(self._step)
        self._most_steps += 1
        if not self._decay.lerp_weight(self._most_steps):
            self._step = self._step + steps.double()
            return 0.0
        lerp_weight = self._decay.lerp_weight(self.step + 1)
        self._step = self.step + int(steps)
        return lerp_weight


def moving_tensors(ema: EMA) -> set[str]:
    """The names of the tensors that `ema` averages, as opposed to those that it copies or skips."""
    return ema._moving()


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _copy(source: Mapping[str, Any], target: Mapping[str, Tensor], names: Iterable[str]) -> None:
    for name in names:
        overwrite(target[name], source[name])
    torch.clear_autocast_cache()  # it would go on serving casts of the old weights
