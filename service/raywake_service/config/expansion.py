"""Measures what a config's `${...}` would expand to, without expanding them."""

import re
from typing import Any, NamedTuple

from raywake.errors import InputError

MOST_VALUES = 100_000  # that interpolations stand for
MOST_CHARACTERS = 2**24
_INNERMOST = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_TAKES_A_KEY = re.compile(r"\s*oc\.(?:select|deprecated|dict\.values|dict\.keys)\s*:([^,]*)")
Key = tuple[str, ...]


class _Size(NamedTuple):
    values: int = 0
    characters: int = 0
    referred: int = 0  # those of the values that come through an interpolation


def check_expansion(keys: Any, name: str) -> None:
    """Refuse keys that would be too large once resolved. An error calls the config `name`."""
    nodes: dict[Key, Any] = {}
    sizes: dict[Key, _Size] = {}

    def children(key: Key) -> dict[Key, Any]:
        node = nodes[key]
        items = node.items() if isinstance(node, dict) else enumerate(node)
        return {(*key, str(part)): item for part, item in items}

    def index(key: Key, node: Any) -> None:
        nodes[key] = node
        if isinstance(node, dict | list | tuple):
            for inner, item in children(key).items():
                index(inner, item)

    def size_of(key: Key) -> _Size:
        if key not in sizes:
            sizes[key] = _Size()  # OmegaConf reports a key that refers to itself
            node = nodes[key]
            parts = [_Size(1, len(node) if isinstance(node, str) else 0)]
            if isinstance(node, dict | list | tuple):
                parts += map(size_of, children(key))
            elif isinstance(node, str):
                found = map(size_of, _targets(key, nodes))
                parts += [size._replace(referred=size.values) for size in found]
            sizes[key] = size = _Size(*map(sum, zip(*parts, strict=True)))
            if size.referred > MOST_VALUES or size.characters > MOST_CHARACTERS:
                limit = (
                    f"{MOST_VALUES:,} values"
                    if size.referred > MOST_VALUES
                    else f"{MOST_CHARACTERS:,} characters"
                )
                problem = f"{'.'.join(key) or 'it'} expands to over {limit}, which is too large for a config"
                raise InputError(f"In {name}:\n{problem}. Use fewer ${{...}} or aliases.")
        return sizes[key]

    index((), keys)
    size_of(())


def _targets(key: Key, nodes: dict[Key, Any]) -> list[Key]:
    """The keys that the text at `key` refers to, once for each reference."""
    targets = []

    def replace(match: re.Match[str]) -> str:
        resolver = _TAKES_A_KEY.match(match[1])
        if (target := _find(resolver[1] if resolver else match[1], key, nodes)) is None:
            return ""
        targets.append(target)
        value = nodes[target]  # which may be part of an outer reference's key
        return (
            str(value) if isinstance(value, str | int) and re.fullmatch(r"[\w.-]{,200}", str(value)) else ""
        )

    text, count = nodes[key], 1
    while count:
        text, count = _INNERMOST.subn(replace, text)
    return targets


def _find(reference: str, origin: Key, nodes: dict[Key, Any]) -> Key | None:
    """The key that is named, or the interpolation through which the way to it leads."""
    reference = reference.strip(" '\"")
    dots = len(reference) - len(reference.lstrip("."))
    key = origin[:-dots] if dots else ()
    for part in re.findall(r"[^.\[\]]+", reference):
        if isinstance(nodes[key], str):
            break
        if isinstance(nodes[key], list | tuple) and re.fullmatch(r"-\d{1,9}", part):
            part = str(len(nodes[key]) + int(part))
        if (key := (*key, part)) not in nodes:
            return None
    return key or None
