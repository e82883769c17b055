"""Finds the samples of a tar: the members whose paths agree up to the first dot of the file's name.

The rest of the name, in lower case, is the member's column. The body of a tar's index is a table of
64-bit starts and stops, [samples, 1 + columns, 2], and then the samples' keys. A key's place is in that
text; a member's is in the tar, or -1 if the sample lacks it.
"""

import io
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from raywake.errors import InputError
from raywake.streaming.cache.download import file_chunks
from raywake.streaming.cache.indexes import FileIndex

KEY = "__key__"
HASH = "xxh3_64"
MOST_COLUMNS = 256
_NOT_A_SAMPLE = re.compile(r"(^|/)(\.[^./]|__MACOSX/)|^__[^/]*__($|/)")  # hidden files, and WebDataset's own
Place = tuple[int, int]


def index_tar(path: str, where: str) -> FileIndex:
    """Index a local tar that is not compressed. Raises ValueError if it is damaged."""
    samples = _samples(_files(path, where), where)
    columns = list(dict.fromkeys(column for _, members in samples for column in members))
    if len(columns) > MOST_COLUMNS:
        raise InputError(
            f"{where} has {len(columns)} kinds of member, such as {columns[0]} and {columns[-1]}. In "
            "WebDataset, a file's name is a sample's key up to its first dot. Rename the files."
        )
    keys = bytearray()
    table = np.empty((len(samples), 1 + len(columns), 2), "<i8")
    for row, (key, members) in enumerate(samples):
        start = len(keys)
        keys += key.encode(errors="surrogateescape")
        table[row] = [(start, len(keys)), *(members.get(column, (-1, -1)) for column in columns)]
    state, size = xxhash.xxh3_64(), 0
    for chunk in file_chunks(path):
        state.update(chunk)
        size += len(chunk)
    summary: dict[str, Any] = {"samples": len(samples), "size": size, "columns": columns}
    return FileIndex(summary | {"digest": f"{HASH}:{state.hexdigest()}"}, table.tobytes() + keys)


def _samples(files: Iterator[tuple[str, Place]], where: str) -> list[tuple[str, dict[str, Place]]]:
    """A sample's members need not be neighbours, since `tar` stores a folder in any order."""
    samples: list[tuple[str, dict[str, Place]]] = []
    latest: dict[str, dict[str, Place]] = {}
    previous_key = None
    for name, place in files:
        stem, _, column = posixpath.basename(name).partition(".")
        if not column or _NOT_A_SAMPLE.search(name):
            continue
        key, column = posixpath.join(posixpath.dirname(name), stem), column.lower()
        if key == previous_key and column in latest[key]:
            raise InputError(f"{where} has {name} twice in one sample. Give each sample a key of its own.")
        if key not in latest or column in latest[key]:  # in tars that were joined, keys may start again
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][column] = place
        previous_key = key
    return samples


def _files(path: str, where: str) -> Iterator[tuple[str, Place]]:
    """Each file's name and place. `tarfile` ends in silence at a bad header, so each end is checked here."""
    with open(path, "rb") as file:
        while True:
            try:
                with tarfile.open(fileobj=file, mode="r:") as tar:
                    for member in tar:
                        if not member.isdir():
                            yield member.name, _place(tar, member, where)
                    end = tar.offset
            except tarfile.TarError as error:
                raise ValueError(f"it is not a whole tar ({error})") from None
            file.seek(end)
            if file.read(tarfile.BLOCKSIZE) != tarfile.NUL * tarfile.BLOCKSIZE:
                raise ValueError(f"it is cut off, or has a bad header, at byte {end}")
            if not _skip_zeros(file):
                return


def _skip_zeros(file: io.BufferedReader) -> bool:
    """Go to the start of a tar that follows this one, as after `cat`, and return whether there is one."""
    while block := file.read(tarfile.BLOCKSIZE):
        if any(block):
            file.seek(-len(block), io.SEEK_CUR)
            return True
    return False


def _place(tar: tarfile.TarFile, member: tarfile.TarInfo, where: str) -> Place:
    """Where a member's bytes lie. Those of a link are the bytes of the member that it names."""
    try:
        data: Any = tar.extractfile(member) if member.islnk() or member.issym() else None
    except (KeyError, RecursionError):
        raise InputError(
            f"{where}: {member.name} is a link to {member.linkname}, which is not in the tar. "
            "Make it with `tar --dereference`."
        ) from None
    if data is not None:
        return data.raw.offset, data.raw.offset + data.raw.size
    if not member.isreg() or member.issparse():
        raise InputError(
            f"{where}: {member.name} is not a plain file. Make the tar without it or `--sparse`."
        )
    return member.offset_data, member.offset_data + member.size


class MappedTar:
    """The `OpenShard` of a tar. A record has the bytes of each of a sample's members, and of its key."""

    def __init__(self, path: str, data: memoryview, index: FileIndex) -> None:
        self.path = path
        self._data = data
        self._columns = index.summary["columns"]
        shape = index.summary["samples"], 1 + len(self._columns), 2
        self._table = np.ndarray(shape, "<i8", index.body)
        self._keys = memoryview(index.body)[self._table.nbytes :]

    def record(self, row: int) -> dict[str, memoryview]:
        key, *places = self._table[row].tolist()
        record = {KEY: self._keys[key[0] : key[1]]}
        for column, (start, stop) in zip(self._columns, places, strict=True):
            if start >= 0:
                record[column] = self._data[start:stop]
        return record
