"""The template that names a checkpoint's directory, such as `epoch{epoch}-step{step}-{val/ema/loss:.3f}`."""

import math
import re
from collections.abc import Mapping

COUNTERS = "step", "epoch"
LONGEST = 200  # bytes; file systems allow 255
_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")
_SPEC = re.compile(r"(0?[1-9]\d?)?(d|(\.\d)?[feg])?")


def check(template: str) -> str:
    """Return the template if it is valid, as a pydantic validator does. Raises `ValueError` if not."""
    text = _FIELD.sub("0", template)
    if not re.fullmatch(r"\w[\w.,=+@-]*", text) or len(text.encode()) > LONGEST // 2:
        raise ValueError(
            f"outside its {{fields}}, a name has at most {LONGEST // 2} letters, digits and . , = + @ _ -, "
            "and starts with a letter or a digit"
        )
    fields = _FIELD.findall(template)
    for name, spec in fields:
        if not _SPEC.fullmatch(spec) or (spec.endswith("d") and name not in COUNTERS):
            example = "06d" if name in COUNTERS else ".3f"
            raise ValueError(f"{{{name}:{spec}}} has no valid format; try {{{name}:{example}}}")
    if "step" not in dict(fields):
        raise ValueError("it needs {step}, so that no two checkpoints get one name")
    return template


def metrics_in(template: str) -> list[str]:
    return [name for name, _ in _FIELD.findall(template) if name not in COUNTERS]


def could_give(template: str, name: str) -> bool:
    """Whether `render` could make `name` from this template."""
    between = map(re.escape, _FIELD.split(template)[::3])
    return bool(re.fullmatch(r"(none|-?[\d.]+(e[+-]\d+)?)".join(between), name))


def render(template: str, step: int, epochs: float, metrics: Mapping[str, float | None]) -> str:
    """A checkpoint's name. `{epoch}` counts whole epochs, unless its format is one for fractions."""

    def field(found: re.Match[str]) -> str:
        name = found[1]
        spec = found[2] or ""
        if name in COUNTERS:
            value = step if name == "step" else epochs
            return format(value if spec.endswith(("f", "e", "g")) else math.floor(value), spec).strip()
        score = metrics.get(name)
        return "none" if score is None else format(score, spec or ".4f").strip()

    return _FIELD.sub(field, template).encode()[:LONGEST].decode(errors="ignore")
