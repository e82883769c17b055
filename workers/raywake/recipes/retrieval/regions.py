"""Region features in UNIMO's TSV: one image a line, with its boxes and their features in base64."""

import base64
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raywake import InputError
from raywake.files import read_lines
from raywake.recipes.common.parsing import line_error, unquoted

WHOLE_IMAGE = (0, 0, 1, 1, 1)
_COLUMNS = "image id, width, height, number of boxes, boxes, features and class probabilities"
_SIZES = re.compile(r"[^\t]*(\t *\d+(\.\d*)? *){3}\t", re.ASCII)
_HEADER = re.compile(r"[^\t]*(\t[A-Za-z_ ]+){5,}")


class Regions(NamedTuple):
    """An image's regions. The first is the global one, which stands for the whole image."""

    features: np.ndarray  # [regions, width]
    locations: np.ndarray  # [regions, 5]: corners scaled to [0, 1], and area


def looks_like_features(location: str) -> bool:
    line = next((line for _, line in read_lines(location) if line.strip()), "")
    first = "\t".join(_cells(line))
    return bool(_SIZES.match(first) or _HEADER.fullmatch(first))


def read_regions(location: str, most: int, width: int | None = None) -> Iterator[tuple[str, Regions]]:
    """Each image's id, its global region and its first `most` others. `width` is the one the model takes."""
    seen: dict[str, int] = {}
    wanted = f"the model takes {width}"
    for number, line in read_lines(location):
        if not line.strip() or (not seen and _HEADER.fullmatch("\t".join(_cells(line)))):
            continue
        try:
            name, regions = _parse(line, most)
            found = regions.features.shape[1]
            if width is None:
                width = found
                wanted = f"those of line {number} have {found}"
            if found != width:
                raise ValueError(f"the features have width {found}, and {wanted}. Use one backbone for all")
            if seen.setdefault(name, number) != number:
                raise ValueError(f"the image {name!r:.60} is on line {seen[name]} too. Remove one of them")
        except ValueError as error:
            raise line_error(location, number, str(error)) from None
        yield name, regions
    if not seen:
        raise InputError(f"{location} holds no image.")


def _cells(line: str) -> list[str]:
    return unquoted([cell.strip(" ") for cell in line.rstrip("\t ").split("\t")])


def _parse(line: str, most: int) -> tuple[str, Regions]:
    cells = _cells(line)
    if len(cells) not in (6, 7) or not cells[0]:
        raise ValueError(f"it has {len(cells)} columns. Give {_COLUMNS}, with tabs between them")
    are_numbers = _SIZES.match("\t".join([*cells[:4], ""]))
    if not (are_numbers and all(1 <= float(cell) < 1e9 for cell in cells[1:4])):
        raise ValueError(f"width, height and number of boxes must be numbers above 0, not {cells[1:4]!r:.60}")
    width, height, count = (float(cell) for cell in cells[1:4])
    boxes, features, *_ = (
        _rows(cell, count, what)
        for cell, what in zip(cells[4:], ("boxes", "features", "class probabilities"), strict=False)
    )
    if boxes.shape[1] != 4:
        raise ValueError(
            f"the number of boxes is {count:g}, but the data holds {boxes.size / 4:g}. Correct it"
        )
    corners = (boxes[:most] / [width, height, width, height]).clip(0, 1)
    areas = (corners[:, 2:] - corners[:, :2]).prod(1, keepdims=True)
    locations = np.vstack([WHOLE_IMAGE, np.hstack([corners, areas])])
    features = np.vstack([features.mean(0, np.float64), features[:most]])
    return cells[0], Regions(features.astype(np.float32), locations.astype(np.float32))


def _rows(cell: str, count: float, what: str) -> np.ndarray:
    if cell.startswith("b'"):  # as Python's csv module writes bytes
        cell = cell[2:-1]
    try:
        values = np.frombuffer(base64.b64decode(cell, validate=True), "<f4")
    except ValueError:
        raise ValueError(f"the {what} are not base64 of float32 numbers. Write the line again") from None
    if not values.size or count % 1 or values.size % count:
        found = f"the {what} are {values.size} numbers, which do not divide by that"
        raise ValueError(f"the number of boxes is {count:g}, but {found}. Correct it")
    if not np.isfinite(values).all():
        raise ValueError(f"the {what} hold NaN or infinity. Make them again")
    return values.reshape(int(count), -1)


def as_line(name: str, size: tuple[int, int], boxes: np.ndarray, features: np.ndarray) -> str:
    """An image's line of the TSV file. The regions have no class, so each gets a probability of 1."""
    arrays = boxes, features, np.ones(len(boxes))
    encoded = (base64.b64encode(array.astype("<f4").tobytes()).decode() for array in arrays)
    return "\t".join([name, *map(str, (*size, len(boxes))), *encoded]) + "\n"
