"""Decodes users' files as text: UTF-8, or UTF-16 that starts with a byte order mark."""

import io
from collections.abc import Callable, Generator, Iterable, Iterator

import webencodings

from raywake.errors import InputError
from raywake.files.streams import Location, open_bytes, unpacked_chunks

LONGEST_LINE = 2**26  # characters
_NOT_TEXT = "not UTF-8 text. Save the file as UTF-8."
_HAS_NUL = "not UTF-8 text, since it has a NUL byte. Remove that, or save the file as UTF-8."


def read_text(location: Location, *, errors: str = "strict") -> str:
    """A whole file as text, with "\\n" for every line end. A compressed file is unpacked.

    Args:
        location: a path or a URI.
        errors: what to do with bytes that do not decode, as in `bytes.decode`.

    Raises:
        InputError: the file cannot be read or decoded. The message names the file and the line.
    """
    with open_bytes(location) as file:
        return decode_text(unpacked_chunks(file), str(location), errors)


def read_pieces(location: Location, *, errors: str = "strict") -> Generator[str, None, None]:
    """Stream what `read_text` gives, about a megabyte at a time."""
    with open_bytes(location) as file:
        yield from decode_pieces(unpacked_chunks(file), str(location), errors)


def read_lines(location: Location) -> Generator[tuple[int, str], None, None]:
    """Stream a file's lines without their ends, each with its number from 1. A compressed file is unpacked.

    Raises:
        InputError: the file cannot be read, or a line is not text. The lines before that one come first.
    """
    with open_bytes(location) as file:
        lines = decode_lines(unpacked_chunks(file), lambda number: f"{location}, line {number}")
        for number, line in enumerate(lines, 1):
            yield number, line.removesuffix("\n")


def is_utf8(location: Location) -> bool:
    """Whether the decoder takes a file for UTF-8. Only then can the file be split at any line feed byte."""
    with open_bytes(location) as file:
        _, encoding = webencodings.decode(file.read(3), "utf-8")
    return encoding.name == "utf-8"


def decode_text(chunks: Iterable[bytes], name: str, errors: str = "strict") -> str:
    """The text that `chunks` hold, with "\\n" for every line end. An error calls the file `name`."""
    return "".join(decode_pieces(chunks, name, errors))


def decode_pieces(chunks: Iterable[bytes], name: str, errors: str = "strict") -> Iterator[str]:
    """What `decode_text` gives, in pieces."""
    line = 1
    try:
        for piece in _decode(chunks, errors, translate_ends=True):
            line += piece.count("\n")
            yield piece
    except UnicodeDecodeError:
        raise InputError(f"{name}, line {line}: {_NOT_TEXT}") from None


def decode_lines(
    chunks: Iterable[bytes], where: Callable[[int], str], translate_ends: bool = True
) -> Iterator[str]:
    """The lines that `chunks` hold, with their ends. A NUL character is refused, as a sign of binary data.

    So is a line of `LONGEST_LINE` characters, before it fills the memory.

    Args:
        where: names the file and the line in an error, given the line's number.
        translate_ends: whether "\\r\\n" and "\\r" become "\\n". If not, only "\\n" ends a line.
    """
    number = 1
    unfinished: list[str] = []  # the pieces of the current line

    def refusal(problem: str) -> InputError:
        old_mac_lines = sum(piece.count("\r") for piece in unfinished)
        return InputError(f"{where(number + old_mac_lines)}: {problem}")

    try:
        for piece in _decode(chunks, "strict", translate_ends):
            text, nul, _ = piece.partition("\0")
            *finished, rest = text.split("\n")
            if sum(map(len, unfinished)) + len(finished[0] if finished else rest) >= LONGEST_LINE:
                raise InputError(f"{where(number)}: it has {LONGEST_LINE:,} characters or more. Split it.")
            if finished:
                finished[0] = "".join([*unfinished, finished[0]])
                unfinished.clear()
            for line in finished:
                yield line + "\n"
            number += len(finished)
            unfinished.append(rest)
            if nul:
                raise refusal(_HAS_NUL)
    except UnicodeDecodeError:
        raise refusal(_NOT_TEXT) from None
    if last := "".join(unfinished):
        yield last


def _decode(chunks: Iterable[bytes], errors: str, translate_ends: bool) -> Iterator[str]:
    """Pieces of text. All that precedes an undecodable byte is given before the error is raised."""
    decoder = webencodings.IncrementalDecoder("utf-8", errors=errors)
    ends = io.IncrementalNewlineDecoder(None, translate_ends)
    try:
        for chunk in chunks:
            yield ends.decode(decoder.decode(chunk))
        yield ends.decode(decoder.decode(b"", final=True), final=True)
    except UnicodeDecodeError as error:
        # The valid start of this chunk holds the line ends from which the error's line is counted.
        yield ends.decode(error.object[: error.start].decode(error.encoding, errors), final=True)
        raise
