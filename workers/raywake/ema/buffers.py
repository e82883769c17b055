"""Finds those of torch's own buffers that are not running statistics, and so must not be averaged."""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm

from raywake.modules import STANDS_FOR, own_buffers

# These define spectral norm's power iteration, orthogonal's base, observers and sparsity masks.
_TORCH_PACKAGES = "torch.nn.utils.parametrizations", "torch.ao."


def derived_buffers(module: nn.Module) -> list[str]:
    """The names of a module's own buffers that make sense only as the live model has them.

    The vectors of a power iteration change sign, so their mean can be near zero, and the weight is then
    divided by that. The mean of two masks is no mask.
    """
    module = vars(module).get(STANDS_FOR, module)
    packages = [kind.__module__ for kind in type(module).__mro__]
    if any(name.startswith(_TORCH_PACKAGES) for name in packages) and not isinstance(module, _NormBase):
        return list(own_buffers(module))
    names = []
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            names += [f"{hook.name}_u", f"{hook.name}_v"]
        elif isinstance(hook, BasePruningMethod):
            names.append(f"{hook._tensor_name}_mask")
    return names
