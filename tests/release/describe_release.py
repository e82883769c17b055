"""Runs under a release. Writes all that it offers to `surface.json`."""

import inspect
import json
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

import harness
import raywake
import release_surface as surface
from release_surface import UNKNOWN
from releases import imported_files

PROTOCOLS = "__len__", "__iter__", "__getitem__", "__enter__", "__exit__", "__call__"
# Tried for each key, with its default and its choices. "." is a name, and also a path that exists.
VALUES = None, True, False, 1, 8, 0.1, ".", "8", "0.5ep", "1GB", ["."], [1, 2], [0.1, 0.2], {}


def describe(item):
    is_function = inspect.isroutine(item) or (inspect.isclass(item) and not issubclass(item, BaseException))
    return {"parameters": surface.parameters(item) if is_function else None}


def members(kind):
    """Those that Raywake defines, not those from torch or Python."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("raywake")]
    return {name for base in own for name in vars(base) if name in PROTOCOLS or not name.startswith("_")}


def public_names():
    site, found, instances = Path(raywake.__file__).parents[1], {}, surface.instances()
    packages = [".".join(file.parent.relative_to(site).parts) for file in site.glob("*/**/__init__.py")]
    for package in map(import_module, packages):
        for name in getattr(package, "__all__", ()):
            item, path = getattr(package, name), f"{package.__name__}:{name}"
            found[path] = describe(item)
            if inspect.isclass(item):
                found |= {f"{path}.{member}": describe(getattr(item, member)) for member in members(item)}
                attributes = vars(instances[name]) if name in instances else ()
                found[path] |= {
                    "bases": [base.__name__ for base in item.__mro__ if _is_public(base)],
                    "attributes": [key for key in attributes if not key.startswith("_")],
                }
    return found


def _is_public(kind):
    return not kind.__module__.startswith("raywake") or kind.__name__ in raywake.__all__


def _parts(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _accepts(job, model, key, value):
    """Beside an unknown key, so that the rules which span several keys do not come into play."""
    try:
        model.model_validate({key: value, UNKNOWN: 1}, extra="forbid", context=job.paths)
    except ValidationError as error:
        return all(problem["loc"][0] != key for problem in error.errors())
    raise AssertionError(f"{model.__name__} takes an unknown key")


def keys(job, model, path=()):
    """Each key's path, with values that it accepts. A section in a list or a mapping gets one entry there."""
    for key, field in model.model_fields.items():
        parts = list(_parts(field.annotation))
        if sections := [part for part in parts if inspect.isclass(part) and issubclass(part, BaseModel)]:
            entry = {list: [0], dict: ["named"]}.get(get_origin(field.annotation), [])
            yield from keys(job, sections[0], (*path, key, *entry))
        choices = [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]
        default = [] if field.is_required() or sections else [to_jsonable_python(field.default)]
        values = [value for value in (*default, *choices, *VALUES) if _accepts(job, model, key, value)]
        assert values or sections, f"VALUES has nothing for {key}"
        yield {"path": [*path, key], "values": values, "is_section": bool(sections)}


if __name__ == "__main__":
    jobs = {name: harness.make_job("run", name) for name in harness.ready_configs()}
    first = next(iter(jobs.values()))
    found = {
        "names": public_names(),
        "ready_configs": [*jobs],
        "keys": [key for key in keys(first, type(first.config)) if key["path"][0] != "task"],
        "recipes": {
            job.config.task.name: [*keys(job, job.task_class().Config, ["task"])] for job in jobs.values()
        },
        "commands": surface.commands(),
        "routes": surface.routes(),
    }
    Path("surface.json").write_text(json.dumps(found))
    print(imported_files())
