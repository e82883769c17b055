"""Keeps secrets out of what is stored and printed.

A secret is the user and password or the signature in a URI, the value of a config key or an environment
variable with a name such as `api_key` or `HF_TOKEN`, or that of a variable which `RAYWAKE_SECRETS` lists.
"""

import io
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raywake.config.schema import Config

LISTED = "RAYWAKE_SECRETS"
SHORTEST = 8  # a shorter value would match innocent text
_WORDS = r"(^|_)(secret|password|passwd|api_?key|(access|private)_key)(_|$)"
_VARIABLE = re.compile(rf"(?i)(?!.*_(id|path|file|dir|name)$).*({_WORDS}|(^|_)token$)")
_KEY = re.compile(rf"(?i)(?!.*_(id|path|file|dir|name)$)(.*{_WORDS}|(hf|hub|auth|access|api|session)_token$)")
_USER = re.compile(r"(?<=://)[^\s:/@]+:(?!\d+/)[^\s@]+@")
_SIGNATURE = re.compile(
    r"(?i)([?&](?:x-amz-|x-goog-)?(?:signature|sig|credential|security-token|token|client_secret)=)[^&#\s'\"]+"
)
_STAND_IN = re.compile(r"<secret:(\w+)>")
_seen: set[str] = set()


def is_secret_variable(name: str) -> bool:
    return bool(_VARIABLE.match(name)) or name in os.environ.get(LISTED, "").split(",")


def register_secret(value: Any, key: str = "secret") -> None:
    """Hide this text from now on; or, in a config's keys, the values that are secret."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            register_secret(item, str(name))
    elif isinstance(value, list):
        for item in value:
            register_secret(item, key)
    elif isinstance(value, str) and _holds_secret(key, value) and len(value) >= SHORTEST:
        _seen.add(value)


def _holds_secret(key: str, value: str) -> bool:
    """A key named `token` may well hold a word of text, as pad_token and eos_token do."""
    is_named = _KEY.match(key) or (key == "token" and re.fullmatch(r"[\w.=-]{20,}", value))
    return bool(is_named and value) and not is_redacted(value)


def redact(text: str) -> str:
    text = _SIGNATURE.sub(r"\1<secret>", _USER.sub("", text))
    stand_ins = dict.fromkeys(_seen, "<secret>") | {
        value: f"<secret:{name}>"
        for name, value in os.environ.items()
        if len(value) >= SHORTEST and value in text and is_secret_variable(name)
    }
    for value in sorted(stand_ins, key=len, reverse=True):
        text = text.replace(value, stand_ins[value])
    return text


def redacted(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: redacted(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, key) for item in value]
    if not isinstance(value, str):
        return value
    return "<secret>" if _holds_secret(key, text := redact(value)) else text


def redacted_config(config: "Config") -> dict[str, Any]:
    """A config as a run or an export keeps it. The other sections hold no free text."""
    keys = config.model_dump(mode="json")
    keys |= {section: redacted(keys[section]) for section in ("task", "init")}
    for section, key in (("run", "dir"), ("workers", "nccl")):
        keys[section][key] = redacted(keys[section][key])
    for update in (keys["optim"], *keys["optim"]["phases"].values()):
        for optimizer in (update, *update["groups"]):
            optimizer["args"] = redacted(optimizer["args"])
    return keys


def restore_secrets(value: Any) -> Any:
    """Stored keys, with the secrets that came from variables which are set here too."""
    if isinstance(value, Mapping):
        return {name: restore_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(restore_secrets, value))
    if isinstance(value, str):
        return _STAND_IN.sub(lambda found: os.environ.get(found[1], found[0]), value)
    return value


def is_redacted(value: Any) -> bool:
    return isinstance(value, str) and (value == "<secret>" or bool(_STAND_IN.fullmatch(value)))


class RedactingStream(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)
