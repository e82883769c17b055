"""Composes a config from a file, what it extends, and `key=value` overrides; then validates it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.errors import InputError, suggest
from raywake.files.text import decode_text
from raywake_service.config.expansion import check_expansion
from raywake_service.config.redaction import register_secret
from raywake_service.config.yaml_numbers import check_numbers

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
MAX_BYTES = 2**20
MOST_FILES = 100  # that `extends` leads to, each counted as often as it is reached
_READY = Path(str(resources.files("raywake_service.configs")))
_KEY = re.compile(r"[\w-]+(\.[\w-]+|\[\d+\])*")


def ready_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_READY.glob("*.yaml"))}


def ready_task(name: str) -> dict[Any, Any]:
    """The `task` section of a ready config, with what it extends. Values that it leaves open stay so."""
    keys = OmegaConf.to_container(_read(ready_configs()[name], [], count()).task)
    assert isinstance(keys, dict)
    return keys


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    return _validated(*compose(source, overrides))


def compose(source: ConfigSource, overrides: Sequence[str]) -> tuple[dict[Any, Any], str]:
    """The keys, not yet validated, and what to call their origin in an error."""
    if isinstance(overrides, str) and overrides:
        overrides = [overrides]
    tree, name = _tree(source)
    return _resolved(tree, overrides, name)


def portable_keys(source: ConfigSource, overrides: Sequence[str]) -> dict[str, Any]:
    """Keys that need neither these files nor this environment. Those that refer to other keys still do."""

    def settled(raw: Any, resolved: Any) -> Any:
        if isinstance(raw, dict):
            return {key: settled(item, resolved[key]) for key, item in raw.items()}
        if isinstance(raw, list):
            return list(map(settled, raw, resolved))
        return _escaped(resolved) if isinstance(raw, str) and "oc.env" in raw else raw

    tree, name = _tree(source)
    resolved = _resolved(tree, overrides, name)[0]  # this puts the overrides into the tree
    return settled(OmegaConf.to_container(tree), resolved)


def _tree(source: ConfigSource) -> tuple[DictConfig, str]:
    if isinstance(source, Mapping):
        name = "the config"
        default_dir = {}
        with reported(name):
            tree = _extended(OmegaConf.create(dict(source)), Path.cwd(), [], count())
    else:
        path = _find(os.fspath(source), Path.cwd())
        name = str(path)
        default_dir = {"run": {"dir": f"runs/{path.stem}"}}
        tree = _read(path, [], count())
    with reported(name):
        return _merged([OmegaConf.create(default_dir), tree], name), name


def override(config: Config, overrides: Sequence[str]) -> Config:
    """A run's stored config, which has no interpolations left, with some keys changed."""
    if not overrides:
        return config
    with reported("the run's config"):
        tree = OmegaConf.create(_escaped(config.model_dump(mode="json")))
    return _validated(*_resolved(tree, overrides, "the run's config"))


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _resolved(tree: DictConfig, overrides: Sequence[str], name: str) -> tuple[dict[Any, Any], str]:
    for item in overrides:
        key, equals, text = item.partition("=")
        if not (equals and _KEY.fullmatch(key)):
            raise InputError(f"{item!r} is not an override. Write key=value, as in train.max_steps=100.")
        with reported(item):
            OmegaConf.update(tree, key, _value(key, text))
            _bounded(tree, f"{name} with its overrides")
    with reported(name):
        keys = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    assert isinstance(keys, dict)
    # A section whose keys are all commented out reads as null. Only for the EMA does that mean "off".
    keys = {key: {} if value is None and key != "ema" else value for key, value in keys.items()}
    return keys, f"{name} with its overrides" if overrides else name


def _validated(keys: dict[Any, Any], origin: str) -> Config:
    register_secret(keys)
    try:
        return validate(Config, keys)
    except InputError as error:
        raise InputError(f"In {origin}:\n{error}") from None


def _value(key: str, text: str) -> Any:
    """A number, switch, null, [list], {mapping} or quoted string as in YAML. Other text stays as typed."""
    if key == "checkpoint.name" and not text.startswith(('"', "'")):
        return text  # a template may start with a brace
    if text.startswith(("[", "{", '"', "'")) or (key != "run.dir" and re.fullmatch(r"[\w.+~-]+", text)):
        if re.fullmatch(r"0\d+", text):
            return text  # not octal
        check_numbers(text, key)
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index, call-overload]
    return text


def _find(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)
    if path.exists() and not path.is_dir():
        return Path(os.path.abspath(path))
    ready = ready_configs()
    if (stem := name.removesuffix(".yaml")) in ready:
        return ready[stem]
    near = [*ready, *(item.name for item in path.parent.glob("*.y*ml"))]
    raise InputError(
        f"There is no config file {path}, and no ready config of that name. {suggest(name, near)}"
    )


def _read(path: Path, chain: list[Path], reads: Iterator[int]) -> DictConfig:
    if path in chain:
        raise InputError(f"extends goes in a circle: {' -> '.join(map(str, [*chain, path]))}.")
    if next(reads) > MOST_FILES:
        raise InputError(f"{path}: extends leads to over {MOST_FILES} files. Name each of them once.")
    with reported(str(path)):
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, which is too large for a config.")
        text = decode_text([data], str(path))
        if spacing := re.search(r"^[^#\n'\"]*?(^ *|:)\xa0", text, re.MULTILINE):
            line = text.count("\n", 0, spacing.end()) + 1
            raise InputError(f"{path}, line {line}: a no-break space. Replace it with an ordinary one.")
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise InputError(f"{path} must be a YAML mapping, with at least `task: {{name: ...}}`.")
        check_numbers(text, str(path))
        tree = OmegaConf.create(text)
        assert isinstance(tree, DictConfig)
        return _extended(tree, path.parent, [*chain, path], reads)


def _extended(tree: DictConfig, folder: Path, chain: list[Path], reads: Iterator[int]) -> DictConfig:
    name = str(chain[-1]) if chain else "the config"
    parents = _bounded(tree, name).pop("extends", None) or []
    if parents and not OmegaConf.is_list(parents):
        parents = [parents]
    trees = []
    for parent in parents:
        path = _find(str(parent), folder)
        # A digits.yaml of the user's own can extend the ready one.
        extends_itself = chain[-1:] == [path]
        trees.append(_read(ready_configs().get(path.stem, path) if extends_itself else path, chain, reads))
        if path.parent == _READY and chain:
            del trees[-1]["run"]["dir"]  # or the run would land on top of the ready job's
    return _merged([*trees, tree], name)


def _merged(trees: Sequence[DictConfig], name: str) -> DictConfig:
    merged = trees[0]
    for tree in trees[1:]:
        merged = _bounded(OmegaConf.merge(merged, tree), name)
    return merged


def _bounded(tree: Any, name: str) -> DictConfig:
    """The tree, if it may be resolved. OmegaConf resolves parts of one when it merges or updates it."""
    assert isinstance(tree, DictConfig)
    check_expansion(OmegaConf.to_container(tree), name)
    return tree


@contextmanager
def reported(name: str) -> Iterator[None]:
    """Turn the libraries' errors into ours."""
    try:
        yield
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces." if "\\t" in (error.problem or "") else ""
        raise InputError(f"{name}{line}: not valid YAML: {error.problem}.{hint}") from None
    except OmegaConfBaseException as error:
        key = f"{error.full_key}: " if error.full_key else ""
        raise InputError(f"In {name}:\n{key}{str(error).splitlines()[0]}") from None
    except UnicodeError:
        raise InputError(f"{name}: not UTF-8 text. Save the file as UTF-8.") from None
    except (OSError, yaml.YAMLError, RecursionError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {name}: {str(error).splitlines()[0]}") from None
