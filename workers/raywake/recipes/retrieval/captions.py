"""Reads captions: a table, JSON lines, UNIMO's tokenised lines, or for queries plain text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from raywake import InputError
from raywake.files import read_lines
from raywake.recipes.common.parsing import is_json_object, is_text, json_object, line_error
from raywake.recipes.retrieval.caption_lists import captions_in
from raywake.recipes.retrieval.caption_tables import header_of, table_rows

# Rows of one length: token ids and, where the file gives them, sentence ids and position ids.
TokenIds = tuple[tuple[int, ...], ...]
_TOKENISED = re.compile(r"(?:[\d ]+;){3}|token_ids;", re.ASCII)
_NUMBERED = re.compile(r"(.+\.\w+)(#\d+)")  # Flickr's: a file's name, and which of its captions this is
_IMAGE_KEYS, _TEXT_KEYS = ("image", "image_id", "id"), ("text", "caption", "captions")
_Entry = tuple[str | None, str | TokenIds]  # an image, and what is said of it


class Caption(NamedTuple):
    image: str | None  # None for a query
    words: str
    text: TokenIds
    where: str  # its file and line
    number: str = ""  # such as "#0", if that followed the image's name


@dataclass(frozen=True)
class CaptionReader:
    encoder: Any  # its config
    tokenizer: Any
    max_length: int
    reads_lists: bool = True  # in a table's cells. To a run that Raywake 0.1 started, a cell is one caption

    def read(self, location: str, needs_images: bool = True) -> list[Caption]:
        entries = []
        for where, image, said in self._entries(location, needs_images):
            if not said or (needs_images and not image):
                raise InputError(f"{where}: it has no {'image id' if said else 'caption'}. Give both.")
            entries.append((where, image, said))
        if not entries:
            raise InputError(f"{location} holds no caption.")
        words = [said for _, _, said in entries if isinstance(said, str)]
        options = {"truncation": True, "max_length": self.max_length, "split_special_tokens": True}
        ids = iter(self.tokenizer(words, **options)["input_ids"] if words else ())
        captions = []
        for where, image, said in entries:
            numbered = _NUMBERED.fullmatch(image or "")
            image, number = numbered.groups() if numbered else (image, "")
            if isinstance(said, str):
                text: TokenIds = (tuple(next(ids)),)
            else:
                text, said = said, self.tokenizer.decode(said[0], skip_special_tokens=True)
            captions.append(Caption(image, said, text, where, number))
        return captions

    def _entries(self, location: str, needs_images: bool) -> Iterator[tuple[str, str | None, str | TokenIds]]:
        """Each entry, after its file and line."""
        lines = [(number, line) for number, line in read_lines(location) if line.strip()]
        if lines and lines[0][1].lower().startswith("token_ids;"):
            del lines[0]
        if not lines:
            return
        is_json = is_json_object(lines[0][1])
        if is_json or _TOKENISED.match(lines[0][1]):
            for number, line in lines:
                record = json_object(location, number, line) if is_json else None
                try:
                    entries = [self._from_ids(line)] if record is None else _from_json(record)
                except ValueError as error:
                    raise line_error(location, number, str(error)) from None
                yield from ((f"{location}, line {number}", *entry) for entry in entries)
        elif needs_images or header_of(lines) or all("\t" in line.strip() for _, line in lines):
            for where, image, cell in table_rows(location, lines):
                texts = captions_in(cell) if self.reads_lists else [cell]
                if not all(map(is_text, texts)):
                    raise InputError(f"{where}: a caption has an escape that is not text. Correct it.")
                yield from ((where, image, text) for text in texts)
        else:
            yield from ((f"{location}, line {number}", None, line.strip()) for number, line in lines)

    def _from_ids(self, line: str) -> _Entry:
        cells = line.split(";")
        rows = [cell.split() for cell in cells[:3]]
        if len(cells) != 5 or not _TOKENISED.match(line) or len({*map(len, rows)}) > 1 or not rows[0]:
            form = "token_ids;sentence_ids;position_ids;image;sentence_id"
            raise ValueError(f"it is not {form}, with as many numbers in each of the first three. Correct it")
        limits = {"token": "vocab_size", "sentence": "type_vocab_size", "position": "max_position_embeddings"}
        for row, (what, key) in zip(rows, limits.items(), strict=True):
            largest = max(map(int, row))
            limit = getattr(self.encoder, key, 0)
            if largest >= limit:
                found = f"it has the {what} id {largest}, and task.encoder knows only {limit} of them"
                raise ValueError(f"{found}. Use the encoder that the file was made for, or give text")
        cut = (row[:-1][: self.max_length - 1] + row[-1:] for row in rows)  # the end mark stays
        return cells[3].strip(), tuple(tuple(map(int, row)) for row in cut)


def _from_json(record: dict[str, Any]) -> list[_Entry]:
    image = next((key for key in _IMAGE_KEYS if key in record), _IMAGE_KEYS[0])
    said = next((key for key in _TEXT_KEYS if key in record), _TEXT_KEYS[0])
    name, texts = record.get(image), record.get(said)
    if not (isinstance(texts, list) and texts):
        texts = [texts]
    if not all(isinstance(text, str) and is_text(text) for text in texts):
        raise ValueError(f'"{said}" must be a caption, or a list of them')
    if not (name is None or type(name) in (str, int)):
        raise ValueError(f'"{image}" must be a string or a whole number')
    return [(None if name is None else str(name), text.strip()) for text in texts]
