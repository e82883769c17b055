"""Notices changes to a model's parameters that training, or a resume, could not follow."""

from collections.abc import Iterator

from torch import nn

from raywake.errors import InputError
from raywake.events import Message
from raywake.modules import named_parameters


class Structure:
    """The parameters as the model was built.

    Attributes:
        trained: the names of those that the optimizer has, whether or not they rest at present.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._built = model, named_parameters(model)
        self._frozen = {name: param for name, param in self._built.items() if not param.requires_grad}
        self.trained = self._built.keys() - self._frozen.keys()
        self._has_warned = False

    def frozen_keys(self) -> dict[str, str]:
        """The keys of the parameters that were built frozen, each with the first key of that parameter."""
        first: dict[nn.Parameter, str] = {}
        return {name: first.setdefault(param, name) for name, param in self._frozen.items()}

    def check_frozen(self) -> None:
        for name, param in self._frozen.items():
            if param.requires_grad:
                raise InputError(
                    f"The task has unfrozen {name}, which would not be trained. Leave it trainable in "
                    "build_model(), and freeze it in loss() for as long as it should rest."
                )

    def check_parameters(self) -> Iterator[Message]:
        now, known = named_parameters(self._model), set(self._built.values())
        for name, param in now.items():
            if param.requires_grad and param not in known:
                raise InputError(
                    f"The parameter {name} was made after build_model(), so the optimizer does not train it. "
                    "Make it there and change its values in place, or freeze it."
                )
        renamed = sorted(now.keys() ^ self._built.keys())
        if renamed and not self._has_warned:
            self._has_warned = True
            problem = f"The model has gained or lost the parameter {renamed[0]} since build_model()"
            fix = "Apply pruning and parametrizations there, and change only their values later"
            yield Message(f"{problem}, so its checkpoints will not load for a resume. {fix}.", warning=True)
