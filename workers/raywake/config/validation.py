"""Validates keys against a pydantic model, with errors that name the key and the fix."""

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from raywake.errors import InputError, suggest

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], keys: Any, prefix: str = "", context: Any = None) -> Model:
    try:
        # A user's model ignores unknown keys unless told otherwise.
        extra = None if "extra" in model.model_config else "forbid"
        return model.model_validate(keys, context=context, extra=extra)  # type: ignore[arg-type]
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for details in error.errors():
            key, problem = _explain(model, details, prefix)
            problems.setdefault(key, []).append(problem)
        lines = [f"{key}: {_best(found)}" if key else _best(found) for key, found in problems.items()]
        raise InputError("\n".join(lines)) from None


def _best(problems: list[str]) -> str:
    """One message for a key, though each member of a union type has its own complaint.

    A complaint about more than the type wins. Otherwise the expected types are listed together.
    """
    expected = [problem for problem in problems if problem.startswith("expected ")]
    if others := [problem for problem in problems if problem not in expected]:
        return others[0]
    options = dict.fromkeys(problem.removeprefix("expected ").partition("; got")[0] for problem in expected)
    return f"expected {' or '.join(options)}; got{expected[0].partition('; got')[2]}"


def _explain(model: type[BaseModel], details: ErrorDetails, prefix: str) -> tuple[str, str]:
    """The dotted key of one pydantic error, and what is wrong with it."""
    parts = [prefix] if prefix else []
    owner = model
    kind: Any = model
    for part in details["loc"]:
        inner = _models_in(kind)
        is_dict = dict in map(_origin, (kind, *get_args(kind)))
        if isinstance(part, int):
            parts.append(str(part))
        elif is_dict and "[" not in part:  # one with a bracket is pydantic's label for a union's member
            parts.append(part)
            if inner:
                kind = inner[0]
        elif inner and part in inner[0].model_fields:
            parts.append(part)
            kind = inner[0].model_fields[part].annotation
        elif inner and details["type"] == "extra_forbidden" and part == details["loc"][-1]:
            parts.append(part)
            owner = inner[0]
    key = ".".join(parts)
    match details["type"]:
        case "extra_forbidden":
            return key, f"unknown key. {_nearest(model, owner, parts, prefix)}"
        case "missing":
            return key, "this key is required."
        case "value_error" | "assertion_error":
            return key, details["msg"].partition(", ")[2].rstrip(".") + "."
        case "model_type" | "dict_type":
            return key, f"expected a mapping of keys; got {details['input']!r}."
    expected = details["msg"].removeprefix("Input should be ").split(", unable")[0].split(", got")[0]
    return key, f"expected {expected[0].lower()}{expected[1:]}; got {details['input']!r}."


def _nearest(root: type[BaseModel], owner: type[BaseModel], parts: list[str], prefix: str) -> str:
    """A suggestion for an unknown key."""
    section = "".join(f"{part}." for part in parts[:-1])
    if "." in parts[-1]:
        return "Only an override joins keys with dots. In a file or a dict, nest them."
    if not prefix:  # the right key in the wrong section
        for name, field in root.model_fields.items():
            if any(parts[-1] in inner.model_fields for inner in _models_in(field.annotation)):
                return f"Did you mean {name}.{parts[-1]}?"
    return suggest(parts[-1], owner.model_fields).replace("Did you mean ", f"Did you mean {section}")


def _origin(kind: Any) -> Any:
    return getattr(kind, "__origin__", kind)


def _models_in(kind: Any) -> list[type[BaseModel]]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return [kind]
    return [model for argument in get_args(kind) for model in _models_in(argument)]
