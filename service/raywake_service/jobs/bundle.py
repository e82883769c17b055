"""Chooses the files that go to a cluster with a job, and packs them."""

import glob
import os
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from raywake.config.schema import Config
from raywake.errors import InputError
from raywake.storage.run_layout import RECORD
from raywake_service.jobs.probe import PACKAGES

MOST_BYTES = 100 * 10**6  # Ray's dashboard takes no larger upload
IGNORE_FILES = ".gitignore", ".rayignore"
_NEVER = GitIgnoreSpec.from_lines(
    [".git", "__pycache__", ".*_cache", ".env", ".env.*", ".envrc", ".netrc", ".aws", ".ssh", ".ray", "*.pem"]
)

Files = dict[str, Path | bytes]  # by path in the archive
Rules = list[tuple[str, GitIgnoreSpec]]  # each with the folder of its file, outermost first


def users_files(directory: Path, config: Config | None) -> Files:
    """What is under `directory` and not ignored; and, ignored or not, what the config names there."""
    found = dict(_walk(directory, "", [], frozenset()))
    for path in _named(directory, config) if config else ():
        name = path.relative_to(directory).as_posix()
        found |= _walk(path, f"{name}/", None, frozenset()) if path.is_dir() else {name: path}
    sizes = Counter[str]()
    for name, path in found.items():
        sizes[name.partition("/")[0]] += path.stat().st_size
    if sizes.total() > MOST_BYTES:
        largest = ", ".join(f"{name} ({size / 1e6:,.0f} MB)" for name, size in sizes.most_common(3))
        raise InputError(
            f"{directory} holds {sizes.total() / 1e6:,.0f} MB to send, and Ray takes {MOST_BYTES // 10**6}. "
            f"The largest: {largest}. List what the job does not need in .rayignore, and put data in "
            "storage that the nodes share."
        )
    return dict(found)


def own_files(with_native: bool) -> Files:
    """Raywake itself. Its compiled parts are of use only on the same kind of machine."""
    found: Files = {}
    for package in (*PACKAGES, "raywake_service.configs"):
        folder = Path(str(resources.files(package)))
        for name, path in _walk(folder, package.replace(".", "/") + "/", None, frozenset()):
            if with_native or path.suffix != ".so":
                found[name] = path
    return found


def pack(files: Files, target: Path) -> None:
    """Without dates, so that the cluster knows files that it has had before."""
    with zipfile.ZipFile(target, "w") as archive:
        for name, item in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (item.stat().st_mode if isinstance(item, Path) else 0o100600) << 16
            archive.writestr(
                entry, item.read_bytes() if isinstance(item, Path) else item, zipfile.ZIP_DEFLATED
            )


def _walk(
    folder: Path, prefix: str, rules: Rules | None, above: frozenset[Path]
) -> Iterator[tuple[str, Path]]:
    """With no rules, ignore files are not read. Links are followed, but not in a circle."""
    if (
        (real := folder.resolve()) in above
        or (folder / "pyvenv.cfg").exists()
        or (folder / "conda-meta").exists()
    ):
        return
    if rules is not None:
        if prefix and (folder / RECORD).exists() and (folder / "logs").exists():  # a run
            return
        texts = [
            (folder / name).read_text(errors="replace") for name in IGNORE_FILES if (folder / name).is_file()
        ]
        rules = [*rules, (prefix, GitIgnoreSpec.from_lines("\n".join(texts).splitlines()))]
    for path in sorted(folder.iterdir()):
        name = prefix + path.name + ("/" if path.is_dir() else "")
        if _NEVER.match_file(path.name) or _is_ignored(name, rules or []):
            continue
        if path.is_dir():
            yield from _walk(path, name, rules, above | {real})
        elif path.is_file():
            yield name, path


def _is_ignored(name: str, rules: Rules) -> bool:
    verdicts = (spec.check_file(name.removeprefix(prefix)).include for prefix, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _named(directory: Path, config: Config) -> Iterator[Path]:
    names = config.task.name, *config.optim.optimizer_names().values()
    modules = [name.partition(":")[0].split(".")[0] for name in names if ":" in name]
    texts = [("", f"{module}{suffix}") for module in modules for suffix in ("", ".py")]
    texts += _texts(
        {"task": config.task.model_extra, "init": [config.init.checkpoint, config.init.weights]}, ""
    )
    for key, text in texts:
        if os.path.isabs(text) or len(text) > 1024 or "\0" in text or not any(map(str.isalnum, text)):
            continue
        for match in (
            [text]
            if os.path.exists(directory / text)
            else glob.glob(text, root_dir=directory, recursive=True)
        ):
            if not (path := Path(os.path.normpath(directory / match))).is_relative_to(directory):
                raise InputError(
                    f"{key}: {text} is outside {directory}, which is all that the cluster gets. "
                    "Move it inside, or give a URI or an absolute path that the nodes have."
                )
            yield path


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str):
        yield key, value
