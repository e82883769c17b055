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
from raywake.optim.kernels.table import Scalar, TensorEntry, match_layout, wide_dtype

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
        by_tensor: dict[int, Tensor] = {}
        taken: set[int] = set()
        matched = {id(tensor) for name, tensor in model_tensors.tensors.items() if self._matches(name)}
        for name, tensor in model_tensors.tensors.items():
            if name in self.skipped or id(tensor) not in matched:
                continue
            if id(tensor) not in by_tensor:
                old = self.averages.get(name)
                if old is None or old.shape != tensor.shape or old.is_meta:
                    old = tensor.detach().clone()  # a new tensor's average starts from its value
                elif id(old) in taken:
                    old = old.clone()  # weights that were tied are apart now
                by_tensor[id(tensor)] = match_layout(old, tensor, wide_dtype(tensor), self.device)
                taken.add(id(by_tensor[id(tensor)]))
            averages[name] = by_tensor[id(tensor)]
        self.averages = averages
        self.model_tensors = model_tensors
        return model_tensors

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
            entry.averages[number] = self.averages[name]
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

    def advance(self, steps: Scalar) -> Scalar:
        """Count a step (1) or a skipped one (0), and return the lerp weight of a step taken now."""
        if self.applied:
            raise RaywakeError("The model holds the averaged weights: leave ema.applied() before a step.")
        if isinstance(steps, Tensor) and self.device is not None and self.device.type == "cpu":
            return self._advance_on_host(steps)
        lerp_weight = self.decay.lerp_weight(self.step + 1)
        self.step = self.step + (steps.double() if isinstance(steps, Tensor) else steps)
        return lerp_weight

    def changed(self) -> None:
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
