"""A task's assets in a run or an export, with a manifest of their sizes and hashes."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from raywake.checkpoint.manifest import describe
from raywake.errors import DamageError
from raywake.storage.path import StoragePath
from raywake.storage.run_layout import ASSET_MANIFEST, ASSETS
from raywake.storage.transfer import read_chunks

FORMAT, VERSION = "raywake.assets", 1
RESTORE = "Restore it from a copy, or from another export of the same run."


def files_in(directory: Path) -> dict[str, Path]:
    """All files under a directory, by their paths from there."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path for path in paths}


def store_assets(home: StoragePath, source: Path) -> None:
    """Copy the files under `source` into a run or an export, and then write their manifest."""
    files = {}
    for name, path in files_in(source).items():
        files[name] = describe(read_chunks(path))
        (home / ASSETS).upload(path, name)
    if files:
        home.write_record(ASSET_MANIFEST, FORMAT, VERSION, {"files": files, "sha256": _digest(files)})


def fetch_assets(home: StoragePath, target: Path) -> None:
    """Copy the assets of a run or an export to `target`. Raises `DamageError` unless each is as stored.

    Files that the manifest does not list are not copied. Raywake 0.1 wrote no manifest; without one, all
    files are copied unchecked.
    """
    folder = home / ASSETS
    if not home.has(ASSET_MANIFEST):
        folder.download_tree(target)
        return
    target.mkdir(parents=True, exist_ok=True)
    present = {name for name, info in folder.entries(recursive=True).items() if info.is_file}
    for name, entry in _read_manifest(home).items():
        if name not in present:  # which also keeps a name from leading out of the folder
            raise DamageError(f"{folder / name} is missing. {RESTORE}")
        folder.download(name, target / name)
        if describe(read_chunks(target / name)) != entry:
            raise DamageError(f"{folder / name} does not match its hash: it was edited or cut. {RESTORE}")


def remove_assets(home: StoragePath) -> None:
    """Delete the files that the manifest lists, and then the manifest. Other files stay."""
    folder = home / ASSETS
    present = folder.entries(recursive=True)
    with suppress(DamageError):  # the next manifest leaves the files out, so they do no harm
        for name in _read_manifest(home).keys() & present.keys():
            folder.delete(name)
    for name in reversed([name for name, info in present.items() if not info.is_file]):
        (folder / name).delete_if_empty()
    folder.delete_if_empty()
    home.delete(ASSET_MANIFEST)


def _read_manifest(home: StoragePath) -> dict[str, Any]:
    record = home.read_record(ASSET_MANIFEST, FORMAT, VERSION)
    files = record.get("files")
    if not isinstance(files, dict) or record.get("sha256") != _digest(files):
        raise DamageError(f"{home / ASSET_MANIFEST} does not match its hash: it is damaged. {RESTORE}")
    return files


def _digest(files: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
