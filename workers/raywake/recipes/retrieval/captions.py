"""Reads captions: TSV, JSON lines, UNIMO's tokenised lines, or for queries plain text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raywake import InputError
from raywake.files import read_lines
from raywake.recipes.common.parsing import is_json_object, is_text, json_object, line_error, unquoted

# Rows of one length: token ids and, where the file gives them, sentence ids and position ids.
TokenIds = tuple[tuple[int, ...], ...]
_TOKENISED = re.compile(r"(?:[\d ]+;){3}|token_ids;", re.ASCII)
_HEADER = re.compile(
    r"(?i)token_ids;.*|(image|image_?id|image_name|id) *\t *(caption|text|comment|sentence) *"
)
_IMAGE_KEYS, _TEXT_KEYS = ("image", "image_id", "id"), ("text", "caption", "captions")
_Entry = tuple[str | None, str | TokenIds]  # an image, and what is said of it


class Caption(NamedTuple):
    image: str | None  # None for a query
    words: str
    text: TokenIds
    line: int


@dataclass(frozen=True)
class CaptionReader:
    encoder: Any  # its config
    tokenizer: Any
    max_length: int

    def read(self, location: str, needs_images: bool = True) -> list[Caption]:
        lines = [(number, line) for number, line in read_lines(location) if line.strip()]
        if lines and _HEADER.fullmatch(lines[0][1]):
            del lines[0]
        if not lines:
            raise InputError(f"{location} holds no caption.")
        parse = self._parser(location, lines, needs_images)
        entries = []
        for number, line in lines:
            try:
                for image, said in parse(number, line):
                    if not said or (needs_images and not image):
                        raise ValueError(f"it has no {'image id' if said else 'caption'}. Give both")
                    entries.append((image, said, number))
            except InputError:
                raise
            except ValueError as error:
                raise line_error(location, number, str(error)) from None
        words = [said for _, said, _ in entries if isinstance(said, str)]
        options = {"truncation": True, "max_length": self.max_length, "split_special_tokens": True}
        ids = iter(self.tokenizer(words, **options)["input_ids"] if words else ())
        return [
            Caption(image, said, (tuple(next(ids)),), number)
            if isinstance(said, str)
            else Caption(image, self.tokenizer.decode(said[0], skip_special_tokens=True), said, number)
            for image, said, number in entries
        ]

    def _parser(
        self, location: str, lines: Sequence[tuple[int, str]], needs_images: bool
    ) -> Callable[[int, str], Sequence[_Entry]]:
        if is_json_object(lines[0][1]):
            return lambda number, line: _from_json(json_object(location, number, line))
        if _TOKENISED.match(lines[0][1]):
            return lambda _, line: [self._from_ids(line)]
        if needs_images or all("\t" in line.strip() for _, line in lines):
            return lambda _, line: [_from_columns(line)]
        return lambda _, line: [(None, line.strip())]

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


def _from_columns(line: str) -> _Entry:
    image, tab, words = line.strip(" ").partition("\t")
    if not tab or "\t" in words.strip():
        raise ValueError("it does not have two columns. Give an image id, a tab and a caption")
    image, words = unquoted([image.strip(), words.strip()])
    return image, words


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
