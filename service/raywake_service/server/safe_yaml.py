"""Composes a config from untrusted input, in bounded time, reading no file but the ready configs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from omegaconf import OmegaConf

from raywake.config.schema import Config
from raywake.config.validation import validate
from raywake.errors import InputError, suggest
from raywake_service.config.compose import compose, ready_configs, reported
from raywake_service.config.yaml_numbers import check_numbers
from raywake_service.server.errors import Forbidden

DEEPEST = 16  # levels of nesting
MOST_VALUES = 2000
LONGEST_TEXT = 4096  # characters in a value
_TOO_DEEP = f"nests deeper than {DEEPEST} levels, which the service does not take"
_TOO_MANY = f"holds over {MOST_VALUES:,} values, counting what its aliases stand for"


def read_config(source: str | Mapping[str, Any], overrides: Sequence[str]) -> Config:
    """The validated config. `source` is the name of a ready config, YAML text, or keys."""
    if isinstance(source, str):
        source = {"extends": source} if re.fullmatch(r"[\w./-]+", source) else _parsed(source)
    _check_keys(source)
    budget = MOST_VALUES
    for item in overrides:
        key, _, text = item.partition("=")
        where = f"The override {key!r:.80}"
        _check_text(item, where)
        if len(re.findall(r"[.\[]", key)) >= DEEPEST:
            raise InputError(f"{where} {_TOO_DEEP}.")
        if key != "checkpoint.name" or text.startswith(('"', "'")):  # as `compose` tells YAML from text
            budget -= _scan(text, where, budget) if text.startswith(("[", "{", '"', "'")) else 1
    parents = source.get("extends") or []
    files = [_ready(name) for name in (parents if isinstance(parents, list) else [parents])]
    return validate(Config, compose({**source, "extends": files}, overrides)[0])


def _ready(name: object) -> str:
    ready = ready_configs()
    stem = str(name).removesuffix(".yaml")
    if stem not in ready:
        hint = suggest(stem, ready)
        raise Forbidden(f"{name!r:.80} is not a ready config, and the service reads no other file. {hint}")
    return str(ready[stem])


def _parsed(text: str) -> dict[Any, Any]:
    text = text.removeprefix("\ufeff")
    _scan(text, "The config", MOST_VALUES)
    with reported("The config"):
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise InputError("The config must be a YAML mapping, with at least `task: {name: ...}`.")
        check_numbers(text, "The config")
        keys = OmegaConf.to_container(OmegaConf.create(text))
    assert isinstance(keys, dict)
    return keys


def _scan(text: str, where: str, budget: int) -> int:
    """Count the values of YAML text as it streams by, so that nothing large is ever built."""
    count = 0
    anchors: dict[str | None, int] = {}  # how many values each anchor stands for
    opened: list[tuple[str | None, int]] = []  # the open collections: each one's anchor, and the count before
    with reported(where):
        for event in yaml.parse(text, yaml.SafeLoader):
            place = f"{where}, line {event.start_mark and event.start_mark.line + 1}"
            if getattr(event, "tag", None):
                raise Forbidden(f"{place}: the service takes no YAML tags. Write the plain value.")
            if isinstance(event, yaml.AliasEvent):
                count += anchors.get(event.anchor, budget)  # one that is still open holds itself
            elif isinstance(event, yaml.ScalarEvent):
                _check_text(event.value, place)
                count += 1
                anchors[event.anchor] = 1
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, count))
                count += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                anchors[anchor] = count - before
            if len(opened) > DEEPEST or count > budget:
                raise InputError(f"{place}: it {_TOO_MANY if count > budget else _TOO_DEEP}.")
    return count


def _check_keys(keys: Mapping[str, Any]) -> None:
    level: list[tuple[str, Any]] = [("", keys)]
    count = 0
    for _ in range(DEEPEST + 1):
        count += len(level)
        if count > MOST_VALUES:
            raise InputError(f"The config {_TOO_MANY}.")
        inner: list[tuple[str, Any]] = []
        for path, value in level:
            if isinstance(value, str):
                _check_text(value, path)
            elif isinstance(value, Mapping):
                for key, item in value.items():
                    _check_text(str(key), f"The key {key!r:.80}")
                    inner.append((f"{path}.{key}".lstrip("."), item))
            elif isinstance(value, list):
                inner += [(path, item) for item in value]
        level = inner
    if level:
        raise InputError(f"The config {_TOO_DEEP}.")


def _check_text(text: str, where: str) -> None:
    if "${" in text:
        fix = "Write the value itself; `raywake submit` resolves them on your machine."
        raise Forbidden(f"{where}: the service resolves no ${{interpolation}}. {fix}")
    if len(text) > LONGEST_TEXT or re.search("[\0\ud800-\udfff]", text):
        raise InputError(
            f"{where}: a value is valid Unicode without NUL, of up to {LONGEST_TEXT:,} characters."
        )
