"""Remembers digests of the data that a run began with, so that a resume notices a change."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from raywake import InputError

START_ANEW = "choose another run.dir, or start anew with --overwrite"
Parts = Mapping[str, str]  # the digest of each part of a folder, by its name there; or of a file, under ""


def digest_of(items: Iterable[Any]) -> str:
    """Of values that JSON can hold, in their order."""
    digest = xxhash.xxh3_128()
    for item in items:
        digest.update(json.dumps(item).encode() + b"\n")
    return digest.hexdigest()


def require_same(
    digests: Mapping[str, Parts] | None, what: str, location: str | None, now: Parts, fix: str = ""
) -> None:
    """Refuse data whose parts are not those that the run remembers.

    Args:
        digests: the run's, by `what`, such as "train images". A run that Raywake 0.1 started has none.
        fix: a sentence to end the message with.
    """
    if digests is None or (before := digests.get(what, {})) == now:
        return
    names = sorted(name for name in {*before, *now} if before.get(name) != now.get(name))
    places = [f"{location.rstrip('/')}/{name}".rstrip("/") for name in names] if location else []
    where = f"see {listed(places)}" if places else "they have gone"
    raise InputError(
        f"The {what} have changed since the run was started ({where}). "
        f"Put them back, {START_ANEW}. {fix}".rstrip()
    )


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
