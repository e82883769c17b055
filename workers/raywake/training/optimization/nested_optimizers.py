"""The optimizers that another one wraps, such as Muon for the matrices and AdamW for the rest."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer


class NestedOptimizers:
    """Saves their state, unless the wrapper has a `state_dict` of its own. torch's would leave it out."""

    def __init__(self, wrapper: Optimizer) -> None:
        self._wrapper, self._nested = wrapper, dict(_optimizers_in(wrapper))
        self._needs_saving = type(wrapper).state_dict is Optimizer.state_dict
        # Loading a state replaces an optimizer's groups and its `state`, and so ends any sharing of them.
        numbers = {id(group): number for number, group in enumerate(wrapper.param_groups)}
        self._shared_groups = {
            name: [numbers.get(id(group)) for group in nested.param_groups]
            for name, nested in self._nested.items()
        }
        self._share_state = {name for name, nested in self._nested.items() if nested.state is wrapper.state}
        self._first_rates = self._rates()

    def state_dict(self) -> dict[str, Any]:
        names = self._nested.keys() - self._share_state if self._needs_saving else ()
        return {name: self._nested[name].state_dict() for name in sorted(names)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call this after the wrapper has loaded its own state."""
        for name, nested in self._nested.items() if self._needs_saving else ():
            if name in self._share_state:
                nested.state = self._wrapper.state
            elif name in state:
                nested.load_state_dict(state[name])
            for place, number in enumerate(self._shared_groups[name]):
                if number is not None:
                    nested.param_groups[place] = self._wrapper.param_groups[number]

    def ignore_the_rate(self) -> bool:
        """Whether the wrapper's learning rate has changed since the start, and none of theirs has."""
        if not self._nested:
            return False
        (own, theirs), (first_own, first_theirs) = self._rates(), self._first_rates
        return own != first_own and theirs == first_theirs

    def _rates(self) -> tuple[list[float], list[float]]:
        def of(*optimizers: Optimizer) -> list[float]:
            return [float(group.get("lr") or 0) for item in optimizers for group in item.param_groups]

        return of(self._wrapper), of(*self._nested.values())


def _optimizers_in(wrapper: Optimizer) -> Iterator[tuple[str, Optimizer]]:
    """Those in its attributes, and in the lists and dicts among them."""
    for name, value in vars(wrapper).items():
        if isinstance(value, Mapping):
            members = {f"{name}.{key}": item for key, item in value.items() if isinstance(key, str | int)}
        elif isinstance(value, list | tuple):
            members = {f"{name}.{number}": item for number, item in enumerate(value)}
        else:
            members = {name: value}
        yield from (
            (key, item)
            for key, item in members.items()
            if isinstance(item, Optimizer) and item is not wrapper
        )
