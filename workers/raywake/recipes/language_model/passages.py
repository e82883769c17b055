"""Cuts plain text into passages of some 4 kB, which are held out whole.

A passage ends after a line that its own hash chooses, so an edit changes only the passages around it. Stored
runs rely on these cuts, so they must stay as they are.
"""

import re
from collections.abc import Iterable, Iterator

from xxhash import xxh3_64_intdigest

SHORTEST, LONGEST = 2**10, 2**16  # bytes. A file's last passage may be shorter
ODDS = 3 * 2**10  # a line of n bytes ends a passage with a chance of n in this many
_LINE = re.compile(rb"[^\n]{1,4096}[\x80-\xbf]{0,3}\n?|\n")  # a longer one is cut between characters


def passages(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """One file's text. Where its chunks end makes no difference."""
    passage = bytearray()
    for lines in _lines(chunks):
        for line in lines:
            passage += line
            size = len(passage)
            if size >= SHORTEST and (xxh3_64_intdigest(line) % ODDS < len(line) or size >= LONGEST):
                yield bytes(passage)
                passage.clear()
    if passage:
        yield bytes(passage)


def _lines(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    last = b""  # it may go on in the next chunk
    for chunk in filter(None, chunks):
        *lines, last = _LINE.findall(last + chunk)
        yield lines
    yield [last]
