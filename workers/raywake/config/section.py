"""What the sections of a config share: their base class, and the types of their values."""

import math
import re
from typing import Annotated, Any, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    field_validator,
)

from raywake.sizes import parse_size

_EPOCHS = re.compile(r"(\d+\.?\d*|\.\d+)ep")


def _step_or_epoch(value: Any) -> int | str:
    if (type(value) is int and value >= 0) or (isinstance(value, str) and _EPOCHS.fullmatch(value)):
        return value
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    raise ValueError(f"expected a number of steps, or a share of an epoch such as 0.5ep; got {value!r}")


def interval(value: Any) -> int | str:
    if float(str(moment := _step_or_epoch(value)).removesuffix("ep")) == 0:
        raise ValueError("an interval must be above 0; null turns it off")
    return moment


def _size(value: Any) -> int | str:
    parse_size(value, "it")
    return value if isinstance(value, str) else int(value)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


StepOrEpoch = Annotated[int | str, PlainValidator(_step_or_epoch), PlainSerializer(lambda value: value)]
Interval = Annotated[int | str, PlainValidator(interval), PlainSerializer(lambda value: value)]
Size = Annotated[int | str, PlainValidator(_size), PlainSerializer(lambda value: value)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[str], BeforeValidator(listed), Field(min_length=1)]


def in_steps(moment: int | str, epoch_steps: int) -> float:
    return moment if isinstance(moment, int) else float(moment.removesuffix("ep")) * epoch_steps


def whole_steps(steps: float) -> int:
    """Rounded up, but not for the error of a float such as 0.1 * 30."""
    return math.ceil(round(steps, 6))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_flag_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            fix = ". To do without it, set it to null" if not value and type(None) in get_args(kind) else ""
            raise ValueError(f"this is not a switch, so it cannot be {str(value).lower()}{fix}")
        return value
