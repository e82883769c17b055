"""Captions in columns: TSV with or without a header, CSV, and the tables that Flickr's sets come as."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raywake import InputError
from raywake.files import read_rows
from raywake.recipes.common.parsing import unquoted

Line = tuple[int, str]
Row = tuple[str, str, str]  # the file and line, an image, and its caption
# The first of these that a header has is taken. They are written without spaces and underscores.
_IMAGE_NAMES = "image", "imageid", "imagename", "filename", "id"
_TEXT_NAMES = "caption", "text", "comment", "sentence", "captions", "sentences", "raw"
_TWO_COLUMNS = (
    "it does not have two columns. Give an image id, a tab and a caption, or start the file with a line "
    "that names its columns, such as image,caption"
)


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    image: int
    text: int


def header_of(lines: Sequence[Line]) -> Header | None:
    """The columns that the first line names, if an image and a caption are among them."""
    line = next((line for _, line in lines[:2] if not re.match(r'"?sep=.', line)), "")  # Excel's hint
    for delimiter in "\t,;|":
        names = [name.strip(' "') for name in line.rstrip(f"{delimiter} ").split(delimiter)]
        keys = [re.sub("[ _]", "", name.lower()) for name in names]
        image, text = ([keys.index(key) for key in own if key in keys] for own in (_IMAGE_NAMES, _TEXT_NAMES))
        if image and text:
            return Header(delimiter, names, image[0], text[0])
    return None


def table_rows(location: str, lines: Sequence[Line]) -> Iterator[Row]:
    """The rows of a file with these lines, none of which is blank."""
    header = header_of(lines)
    if header is None:
        return _pairs(location, lines)
    if header.delimiter == "|":
        return _barred(location, lines[1:], header)
    is_pair = (header.delimiter, len(header.names), header.image) == ("\t", 2, 0)
    if is_pair and all("\t" in line for _, line in lines):  # so no cell goes on over a line's end
        return _pairs(location, lines[1:])
    return _named(location, header)


def _pairs(location: str, lines: Sequence[Line]) -> Iterator[Row]:
    """An image and a caption a line, with a tab between them."""
    for number, line in lines:
        where, (image, tab, rest) = f"{location}, line {number}", line.strip(" ").partition("\t")
        image, text = unquoted([image.strip(), rest.strip()])
        if not tab or ("\t" in text and text == rest.strip()):
            raise InputError(f"{where}: {_TWO_COLUMNS}.")
        yield where, image, text


def _barred(location: str, lines: Sequence[Line], header: Header) -> Iterator[Row]:
    """Flickr30k's `results.csv`, which has bars between its cells and no quoting."""
    for number, line in lines:
        where, cells = f"{location}, line {number}", line.split("|", len(header.names) - 1)
        if len(cells) < len(header.names):
            raise InputError(f"{where}: it is not {'| '.join(header.names)}. Add the missing bar.")
        yield where, cells[header.image].strip(), cells[header.text].strip()


def _named(location: str, header: Header) -> Iterator[Row]:
    columns = header.names[header.image], header.names[header.text]
    for where, row in read_rows(location, "csv", columns):
        image, text = ("" if row[name] is None else str(row[name]).strip() for name in columns)
        yield where, image, text
