"""Makes and removes a checkpoint's directory so that a kill at any moment leaves it whole or marked.

While files come or go, a marker in the directory lists them. Only listed files are ever deleted, so
whatever else is in there stays. A directory with both a marker and a manifest is a complete checkpoint.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from raywake.checkpoint.manifest import MANIFEST, PLAIN_NAME, Checkpoint
from raywake.errors import DamageError, RaywakeError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import DAMAGED

FORMAT, VERSION = "raywake.marker", 1
SAVING, REMOVING = ".saving", ".removing"


def unused(parent: StoragePath, name: str) -> StoragePath:
    """`name` in `parent`, with a number added if something has that name."""
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return parent / next(item for item in itertools.chain([name], numbered) if not parent.has(item))


@contextmanager
def saving(folder: StoragePath, names: Sequence[str]) -> Iterator[None]:
    """Mark `folder` as unfinished while the block writes these files and then the manifest."""
    try:
        folder.write_record(SAVING, FORMAT, VERSION, {"files": names})
        yield
    except BaseException:
        with suppress(RaywakeError, OSError):  # gives a full disk its space back
            clear_leftovers(folder)
        raise
    folder.delete(SAVING)


def remove(checkpoint: Checkpoint) -> None:
    _remove(checkpoint.folder, list(checkpoint.files))


def _remove(folder: StoragePath, names: Sequence[str]) -> None:
    if folder.is_local:
        folder.rename(MANIFEST, REMOVING)  # it lists the files too, and this works on a full disk
    else:
        folder.write_record(REMOVING, FORMAT, VERSION, {"files": names})
        folder.delete(MANIFEST)
    clear_leftovers(folder)


def clear_leftovers(folder: StoragePath) -> None:
    """Finish a removal, or undo a save, that was cut short. Nothing may be writing there."""
    entries = folder.entries()
    markers = [name for name in (SAVING, REMOVING) if name in entries]
    partial = folder.clear_partial_files(entries)
    for marker in markers:
        if MANIFEST not in entries:
            for name in _listed(folder, marker):
                if PLAIN_NAME.fullmatch(name) and name in entries and entries[name].is_file:
                    folder.delete(name)
        folder.delete(marker)
    if markers or partial:
        folder.delete_if_empty()


def _listed(folder: StoragePath, marker: str) -> list[str]:
    """The names of the files that a marker lists."""
    try:
        return [str(name) for name in folder.read_json(marker)["files"]]
    except (DamageError, KeyError, TypeError):
        return []  # without its marker, what is left is quarantined


def quarantine(run: StoragePath, folder: StoragePath) -> StoragePath:
    """Move a damaged checkpoint, with all that is in its directory, to where nothing deletes it."""
    target = unused(run / DAMAGED, folder.name)
    if run.is_local:
        run.rename(folder.path, target.path)
        return target
    entries = folder.entries(recursive=True)
    names = [name for name, info in entries.items() if info.is_file]
    for name in names:  # all are copied before any is deleted
        with folder.reading(name) as path:
            target.upload(path, name)
    _remove(folder, names)
    for name in names:  # those with odd names, which a marker does not cover
        folder.delete(name)
    for name in reversed([name for name, info in entries.items() if not info.is_file]):
        (folder / name).delete_if_empty()
    folder.delete_if_empty()
    return target
