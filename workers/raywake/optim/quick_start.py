"""torch's optimizer class, without its import of the compiler on first use, which takes over a second."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def _without_importing_dynamo(method: Callable[..., Any]) -> Any:
    """torch wraps these methods to keep Dynamo from tracing them. Until it is imported, nothing traces."""
    plain = getattr(method, "__wrapped__", method)

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (method if "torch._dynamo" in sys.modules else plain)(*arguments, **keywords)

    return call


class QuickStartOptimizer(Optimizer):
    add_param_group = _without_importing_dynamo(Optimizer.add_param_group)
    zero_grad = _without_importing_dynamo(Optimizer.zero_grad)
    state_dict = _without_importing_dynamo(Optimizer.state_dict)
    load_state_dict = _without_importing_dynamo(Optimizer.load_state_dict)
