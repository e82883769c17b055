"""Who has called the shadow, which decides what they are told."""

import sys
from pathlib import Path

_FORWARDING = ("torch.overrides", "torch._tensor", "torch.functional", "torch.nn.functional")
_FORWARDING += ("torch._jit_internal", "torch.utils._device", "torch.utils._contextlib")
_ACTS_FOR_THE_USER = ("torch.nn.modules.", "torch.nn.utils.rnn")


def _modules():
    frame = sys._getframe(1)
    while frame := frame.f_back:
        name = frame.f_globals.get("__name__") or ""
        if name not in _FORWARDING and not name.startswith("shadow."):
            yield name, frame


def caller():
    """The name of the calling module."""
    return next(_modules(), ("",))[0]


def is_torch(module):
    return module.partition(".")[0] == "torch"


def gets_the_truth(module):
    return is_torch(module) and not module.startswith(_ACTS_FOR_THE_USER)


def is_library(frame):
    """Libraries find no GPU, since they would remember it after the shadow has gone."""
    is_ours = (frame.f_globals.get("__name__") or "").startswith("raywake")
    return not is_ours and "site-packages" in frame.f_code.co_filename


def line():
    """The nearest line outside torch."""
    frame = next(frame for name, frame in _modules() if not is_torch(name))
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
