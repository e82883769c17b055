"""Makes a parameter's moments and remainder in the format that an optimizer is set to, from any other."""

from typing import Any

import torch
from torch import Tensor, nn

from raywake.errors import InputError
from raywake.optim import remainders
from raywake.optim.kernels.formats import HALF_TYPES, Packed, StateFormat
from raywake.optim.kernels.table import DTYPE_CODES, match_layout, wide_dtype

REMAINDER, SECOND_MOMENT = "remainder", "exp_avg_sq"
MOMENTS = "exp_avg", SECOND_MOMENT, "momentum_buffer"


def state_format(name: str) -> StateFormat:
    if name not in ("fp32", "bf16", "int8"):
        raise InputError(f"state must be 'fp32', 'bf16' or 'int8'; got {name!r}.")
    return StateFormat[name.upper()]


def can_be_compact(tensor: Tensor) -> bool:
    """Other types, such as fp64, and subclasses of `Tensor` keep their state as wide as they are."""
    return tensor.dtype in DTYPE_CODES and type(tensor) in (Tensor, nn.Parameter)


def fitted_moment(
    stored: Tensor | Packed | None, key: str, param: Tensor, wanted: StateFormat
) -> Tensor | Packed:
    """`stored` itself, if it has that format and the parameter's layout already."""
    if stored is not None and stored.shape != param.shape:
        shapes = f"{tuple(stored.shape)}, but its parameter has {tuple(param.shape)}"
        raise InputError(f"The optimizer's {key} has shape {shapes}. Is the state from another model?")
    if isinstance(stored, Packed):
        if wanted == StateFormat.INT8 and stored.fits(param):
            return stored
        stored = stored.read()
    if wanted == StateFormat.INT8:
        packed = Packed.zeros_like(param, is_signed=key != SECOND_MOMENT)
        if stored is not None:
            packed.write(stored)
        return packed
    dtype = torch.bfloat16 if wanted == StateFormat.BF16 else wide_dtype(param)
    return torch.zeros_like(param, dtype=dtype) if stored is None else match_layout(stored, param, dtype)


def fit_remainder(
    state: dict[str, Any], param: Tensor, wanted: StateFormat, is_loaded: bool = False
) -> Tensor | None:
    """Give a 16-bit parameter's state a remainder of the width that goes with that format.

    If optimizers share the remainder, that in `state` replaces theirs only if `is_loaded`.
    """
    stored = state.pop(REMAINDER, None)
    if param.dtype not in HALF_TYPES or not can_be_compact(param):
        return None
    dtype = torch.int8 if wanted == StateFormat.INT8 else torch.int16
    if stored is None or stored.shape != param.shape or stored.is_floating_point():  # torch's loading casts
        stored = torch.zeros_like(param, dtype=dtype)
    elif stored.dtype != dtype:
        stored = stored >> 8 if dtype == torch.int8 else stored.short() << 8
    if (common := remainders.shared(param)) is not None and common is not stored:
        stored = common.copy_(stored) if is_loaded else common
    state[REMAINDER] = remainder = match_layout(stored, param, dtype)
    remainders.publish(param, remainder)
    return remainder


def exported(item: Any) -> Any:
    """For a `state_dict`: a packed moment as exact bf16. It is on the host, since a GPU may lack the room."""
    return item.read().bfloat16().cpu() if isinstance(item, Packed) else item
