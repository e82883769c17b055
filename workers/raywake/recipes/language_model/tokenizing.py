"""Turns a stream of text into tokens, a batch of pieces at a time.

A tokenizer takes some 150 bytes of memory for each byte of a call's text, and one core for each string. So
text is cut into pieces, at places where the tokens come out as they would from one call.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from raywake.recipes.language_model.corpus import DOCUMENT_GAP, Stream

PIECE = 2**14  # characters
MARGIN = 128  # characters on each side of a cut that the tokenizer is shown
BATCH_BYTES = 2**21
STRING_BYTES = 16  # what a string costs the tokenizer beyond its text, in bytes of text
# Where a token may end, the likeliest first: after a word, at the start of a line, anywhere.
_PLACES = [re.compile(pattern) for pattern in (r"(?<=\S) ", r"(?<=\n)\S", "")]


class Piece(NamedTuple):
    """Its text starts with the end of the one before, so the tokenizer does not take it for a beginning."""

    text: str
    repeated: int  # tokens of that start
    ends_document: bool


def tokenize(stream: Stream, tokenizer: Any) -> Iterator[np.ndarray]:
    """The tokens in consecutive arrays. Without a tokenizer they are the bytes."""
    if tokenizer is None:
        gap = DOCUMENT_GAP.encode()
        yield from (np.frombuffer(gap if chunk is None else chunk, np.uint8) for chunk in stream)
        return
    end = tokenizer.eos_token_id
    if end is None:
        stream = _with_gaps(stream)
    for batch in _batches(_pieces(stream, tokenizer)):
        tokens: list[int] = []
        for piece, ids in zip(batch, _encode(tokenizer, [piece.text for piece in batch]), strict=True):
            tokens += ids[piece.repeated :]
            if piece.ends_document and end is not None:
                tokens.append(end)
        yield np.array(tokens, np.uint32)


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    extras = {"return_attention_mask": False, "return_token_type_ids": False}
    return tokenizer(texts, add_special_tokens=False, verbose=False, **extras)["input_ids"]


def _with_gaps(stream: Stream) -> Stream:
    for chunk in stream:
        if chunk is None:
            yield DOCUMENT_GAP.encode()
        yield chunk


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text.encode()) + STRING_BYTES
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(stream: Stream, tokenizer: Any) -> Iterator[Piece]:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text, repeated = "", 0
    for chunk in stream:
        text += decoder.decode(chunk or b"", final=chunk is None)
        start = 0
        while len(text) - start >= PIECE + 2 * MARGIN:
            cut, overlap = _cut(text, start + PIECE, tokenizer)
            yield Piece(text[start:cut], repeated, ends_document=False)
            start, repeated = (cut, 0) if overlap is None else (cut - MARGIN, overlap)
        text = text[start:]
        if chunk is None:
            yield Piece(text, repeated, ends_document=True)
            text, repeated = "", 0
    if text := text + decoder.decode(b"", final=True):
        yield Piece(text, repeated, ends_document=False)


def _cut(text: str, near: int, tokenizer: Any) -> tuple[int, int | None]:
    """A place where what follows leaves the tokens before it as they are, and the margin's number of tokens.

    Inside an endless word there may be no such place. The number is then None.
    """
    for places in _PLACES:
        for place in places.finditer(text, near, near + MARGIN):
            cut = place.start()
            before, across = _encode(tokenizer, [text[cut - MARGIN : cut], text[cut - MARGIN : cut + MARGIN]])
            if across[: len(before)] == before:
                return cut, len(before)
    return near, None
