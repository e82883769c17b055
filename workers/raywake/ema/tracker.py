"""The inside of an `EMA`: the averaged tensors, their match to the model's, and the step count."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from raywake.ema.decay import Decay
from raywake.ema.model_tensors import ModelTensors
from raywake.errors import RaywakeError
from raywake.modules import overwrite
from raywake.optim.kernels import formats
from raywake.optim.kernels.table import Move, Scalar, TensorEntry, match_layout, wide_dtype
from raywake.optim.remainders import find as find_remainder
from raywake.optim.state import can_be_compact

SEVERAL_OPTIMIZERS = (
    "Several optimizers have one EMA, so only the first to step updates it, before the others' parameters "
    "have moved. Give it to the optimizer that steps last, and to no other."
)


@dataclass(eq=False, repr=False)
class AverageTracker:
    """Implements `optim.averaging.Tracker`. A pickled `EMA` stores these fields by name."""

    model: nn.Module
    decay: Decay
    device: torch.device | None  # None keeps each average beside its weight
    copies_buffers: bool
    copied_patterns: list[str] = field(default_factory=list)  # for the names of further buffers to copy
    patterns: list[str] | None = None  # for the names of all that is averaged; None is everything
    skipped: set[str] = field(default_factory=set)  # frozen parameters, which have no average yet
    frozen: list[Tensor] = field(default_factory=list)  # the tensors of `skipped`
    averages: dict[str, Tensor] = field(default_factory=dict)  # tied weights have one under several names
    is_compact: bool = False
    remainders: dict[str, Tensor] = field(default_factory=dict)  # of the averages that are compact, in bf16
    unpacked: dict[str, Tensor] | None = None  # see `whole_tensors`
    model_tensors: ModelTensors | None = None  # what `averages` was last matched to
    step: Scalar = 0
    most_steps: int = 0  # what `step` would be without skipped steps, while it is on a GPU
    applied: bool = False  # whether the model holds the averaged weights now
    owned: bool = False  # whether an optimizer updates the average
    updated_by: dict[int, set[int]] = field(default_factory=dict)  # this step's optimizers: their params' ids
    on_change: Callable[[], None] | None = None  # called when the averages have new values

    def distinct_names(self) -> list[str]:
        """One name for each average: tied weights have several."""
        return list({id(average): name for name, average in reversed(self.averages.items())}.values())[::-1]

    def value(self, name: str) -> Tensor:
        """The average itself or, if it is compact, a copy in fp32."""
        average, remainder = self.averages[name], self.remainders.get(name)
        return average if remainder is None else formats.joined(average, remainder)

    def overwrite(self, name: str, value: Tensor) -> None:
        if (remainder := self.remainders.get(name)) is None:
            overwrite(self.averages[name], value)
        else:
            formats.split_into(self.averages[name], remainder, value.detach())

    def whole_tensors(self) -> dict[str, Tensor]:
        """The averages as tensors that follow each update. For a compact one of a model that is not in bf16,
        that takes a copy, which is kept from the first call on."""
        live = self.bind().tensors
        if not self.remainders:
            return self.averages
        if self.unpacked is None:
            names = (name for name in self.remainders if live[name].dtype != torch.bfloat16)
            self.unpacked = {name: self.value(name) for name in names}
        return self.averages | self.unpacked

    def set_compact(self, is_compact: bool) -> None:
        if is_compact != self.is_compact:
            self.is_compact = is_compact
            self._rebind()
            self.changed()

    def moving_names(self) -> set[str]:
        """The names of the tensors that are averaged, and not copied."""
        model_tensors = self.bind()
        floats = (name for name, average in self.averages.items() if average.is_floating_point())
        return {name for name in floats if not self._copies(name, model_tensors)}

    def _copies(self, name: str, model_tensors: ModelTensors) -> bool:
        """Whether the average takes this tensor as it is."""
        if name not in model_tensors.buffers:
            return False
        is_named = any(fnmatchcase(name, pattern) for pattern in self.copied_patterns)
        return self.copies_buffers or is_named or name in model_tensors.derived

    def _matches(self, name: str) -> bool:
        return self.patterns is None or any(fnmatchcase(name, pattern) for pattern in self.patterns)

    def bind(self) -> ModelTensors:
        """The model's present tensors, each with an average of the same layout."""
        model_tensors = self.model_tensors
        if (
            model_tensors is None
            or not model_tensors.is_current()
            or any(item.requires_grad for item in self.frozen)
        ):
            return self._rebind()
        return model_tensors

    @torch.inference_mode(False)
    @torch.no_grad()
    def _rebind(self) -> ModelTensors:
        model_tensors = ModelTensors(self.model)
        self.skipped &= {name for name, tensor in model_tensors.tensors.items() if not tensor.requires_grad}
        self.frozen = [model_tensors.tensors[name] for name in self.skipped]
        averages: dict[str, Tensor] = {}
        remainders: dict[str, Tensor] = {}
        by_tensor: dict[int, tuple[Tensor, Tensor | None]] = {}
        taken: set[int] = set()
        matched = {id(tensor) for name, tensor in model_tensors.tensors.items() if self._matches(name)}
        for name, tensor in model_tensors.tensors.items():
            if name in self.skipped or id(tensor) not in matched:
                continue
            if id(tensor) not in by_tensor:
                old, rest = self.averages.get(name), self.remainders.get(name)
                if old is None or old.shape != tensor.shape or old.is_meta:
                    old, rest = tensor.detach().clone(), None  # a new tensor's average starts from its value
                elif id(old) in taken:
                    old, rest = self.value(name).clone(), None  # weights that were tied are apart now
                is_compact = self.is_compact and name not in model_tensors.buffers and can_be_compact(tensor)
                by_tensor[id(tensor)] = self._fitted(old, rest, tensor, is_compact)
                taken.add(id(by_tensor[id(tensor)][0]))
            averages[name], rest = by_tensor[id(tensor)]
            if rest is not None:
                remainders[name] = rest
        self.averages, self.remainders, self.unpacked = averages, remainders, None
        self.model_tensors = model_tensors
        return model_tensors

    def _fitted(
        self, average: Tensor, remainder: Tensor | None, tensor: Tensor, is_compact: bool
    ) -> tuple[Tensor, Tensor | None]:
        """An average and its remainder, in the layout of the model's tensor."""
        if is_compact and remainder is not None:
            high = match_layout(average, tensor, torch.bfloat16, self.device)
            return high, match_layout(remainder, tensor, torch.int8, self.device)
        whole = average if remainder is None else formats.joined(average, remainder)
        whole = match_layout(whole, tensor, wide_dtype(tensor), self.device)
        if not is_compact:
            return whole, None
        high, remainder = (torch.empty_like(whole, dtype=dtype) for dtype in (torch.bfloat16, torch.int8))
        formats.split_into(high, remainder, whole)
        return high, remainder

    def add_to(self, entries: list[TensorEntry], number: int) -> None:
        """Become average `number` of `entries`, and append an entry for each tensor that has none."""
        model_tensors = self.bind()
        by_tensor = {id(entry.weight): entry for entry in entries}
        for name in self.distinct_names():
            tensor = model_tensors.tensors[name]
            entry = by_tensor.get(id(tensor))
            if entry is None:
                entry = TensorEntry(tensor)
                entries.append(entry)
            if entry.remainder is None and tensor.dtype in formats.HALF_TYPES:
                entry.remainder = find_remainder(tensor)  # another optimizer's
            entry.averages[number] = self.averages[name]
            if name in self.remainders:
                entry.average_remainders[number] = self.remainders[name]
            if self._copies(name, model_tensors):
                entry.copied |= 1 << number

    def is_new_step(self, optimizer: int, params: Iterable[Tensor]) -> bool:
        """Whether this optimizer's step is a new one for the average.

        Optimizers with parameters of their own, as in a GAN, make one step together. It ends when some
        parameter is updated again.
        """
        if self.updated_by.keys() == {optimizer}:
            return True
        own = set(map(id, params))
        if self.updated_by and all(own.isdisjoint(other) for other in self.updated_by.values()):
            self.updated_by[optimizer] = own
            warnings.warn(SEVERAL_OPTIMIZERS, stacklevel=1)
            return False
        self.updated_by = {optimizer: own}
        return True

    def advance(self, steps: Scalar) -> Move:
        """Count a step (1) or a skipped one (0), and return what a step taken now does to the average."""
        if self.applied:
            raise RaywakeError("The model holds the averaged weights: leave ema.applied() before a step.")
        if isinstance(steps, Tensor) and self.device is not None and self.device.type == "cpu":
            return Move(self._advance_on_host(steps), self.step)
        lerp_weight = self.decay.lerp_weight(self.step + 1)
        self.step = self.step + (steps.double() if isinstance(steps, Tensor) else steps)
        return Move(lerp_weight, self.step)

    def changed(self) -> None:
        for name, tensor in (self.unpacked or {}).items():
            tensor.copy_(self.value(name))
        if self.on_change is not None:
            self.on_change()

    def _advance_on_host(self, steps: Tensor) -> float:
        """`advance` for a CPU average of a GPU model.

        Only the GPU knows which steps were skipped, so the host waits for it only when an update may be due.
        """
        if not isinstance(self.step, Tensor):
            self.most_steps = int(self.step)
        self.most_steps += 1
        if not self.decay.lerp_weight(self.most_steps):
            self.step = self.step + steps.double()
            return 0.0
        lerp_weight = self.decay.lerp_weight(int(self.step) + 1)
        self.step = int(self.step) + int(steps)
        return lerp_weight
