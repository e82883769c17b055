"""The user's own code behind a task: its digests, and whether a file was edited after it was imported.

A notebook keeps the modules that it has imported, while new workers read their files. Without this check,
the driver would run the old version of an edited task, and the workers the new one.
"""

import ast
import hashlib
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from site import getusersitepackages
from types import CodeType, FunctionType, ModuleType
from typing import Any

MAIN = "__main__"
_INSTALLED = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), getusersitepackages())
_CONSTANTS = bool, int, float, str, bytes

# By module name: its spec, which a reload replaces, and its file's time and size when it was first seen.
_stamps: dict[str, tuple[object, tuple[int, int] | None]] = {}


def stamp_imported_files() -> None:
    """Note the state of each file of the user's that has been imported since the last call."""
    for name, module in list(sys.modules.items()):
        path = _users_file(module)
        spec = path and vars(module).get("__spec__")
        if path and (name not in _stamps or _stamps[name][0] is not spec):
            _stamps[name] = spec, _stamp(path)


def edited_modules() -> set[str]:
    """The names of the user's modules whose files have changed since they were imported."""
    stamp_imported_files()
    paths = {name: _users_file(sys.modules.get(name)) for name in _stamps}
    return {name for name, path in paths.items() if path and _stamp(path) not in (_stamps[name][1], None)}


def reload_modules(names: Sequence[str]) -> None:
    """Run these modules' files again, in this order. After an error, all still count as edited."""
    modules = {name: sys.modules[name] for name in names}
    stamps = {name: (module.__spec__, _stamp(str(module.__file__))) for name, module in modules.items()}
    for name, module in modules.items():
        with suppress(OSError, TypeError):  # bytecode counts as current after an edit in the same second
            os.remove(vars(module).get("__cached__"))  # type: ignore[arg-type]
        SourceFileLoader(name, str(module.__file__)).exec_module(module)
    _stamps.update(stamps)


class SourceCode:
    """What some classes or modules refer to in the user's own code, directly or not.

    A module counts as a whole. Of a script or a notebook only the definitions in use count, since the rest
    of it is free to change. Of the modules not yet imported, only those beside their importer are found.

    Attributes:
        modules: the file of each module, by its name. A module comes after those that it imports.
    """

    def __init__(self, *roots: object) -> None:
        self.modules: dict[str, str] = {}
        self._definitions: dict[str, list[str]] = {}  # of the script or notebook, by name
        self._imports: dict[str, set[str]] = {}  # what each module imports
        self._imported_later: dict[str, str] = {}  # the files of modules that a function will import
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root)

    def digests(self) -> dict[str, str]:
        """A digest of each module, and of each definition in the script or notebook, by name."""
        definitions = {name: _digest("\n".join(parts).encode()) for name, parts in self._definitions.items()}
        return dict(sorted((definitions | self.file_digests()).items()))

    def file_digests(self) -> dict[str, str]:
        found = {}
        for name, path in (self._imported_later | self.modules).items():
            with suppress(OSError):
                found[name] = _digest(Path(path).read_bytes())
        return found

    def affected_by(self, edited: set[str]) -> list[str]:
        """The modules that are edited or import an edited one, directly or not. Importers come later."""
        affected = edited & self.modules.keys()
        while True:
            importers = {name for name, imported in self._imports.items() if imported & affected}
            if importers <= affected:
                return [name for name in self.modules if name in affected]
            affected |= importers

    def import_paths(self) -> list[str]:
        """The folders from which the modules were imported."""
        folders = []
        for name, path in self.modules.items():
            depth = name.count(".") + (os.path.basename(path) == "__init__.py")
            folders.append(str(Path(path).absolute().parents[depth]))
        return list(dict.fromkeys(folders))

    def _visit(self, item: Any) -> None:
        if id(item) in self._seen:
            return
        self._seen.add(id(item))
        kind = type(item)  # `isinstance` would wake lazy objects
        if issubclass(kind, ModuleType):
            self._visit_module(item)
        elif not issubclass(kind, type | FunctionType):
            self._visit(kind)
        elif item.__module__ != MAIN:
            self._visit(sys.modules.get(item.__module__))
        elif issubclass(kind, FunctionType):
            self._visit_function(item)
        else:
            self._visit_class(item)

    def _visit_module(self, module: ModuleType) -> None:
        path = _users_file(module)
        if path is None:
            return
        self._imports[module.__name__] = names = _imported_names(path, module.__package__)
        for name in sorted(names):
            self._visit(sys.modules.get(name))
            beside = Path(path).with_name(f"{name}.py")
            if name not in sys.modules and beside.is_file():
                self._imported_later[name] = str(beside)
        self.modules[module.__name__] = path

    def _visit_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._visit(base)
        for name, member in list(vars(kind).items()):
            if isinstance(member, _CONSTANTS) and not name.startswith("_"):
                self._add(kind.__qualname__, f"{name} = {member!r}")
            self._visit(getattr(member, "__func__", None) or getattr(member, "fget", member))

    def _visit_function(self, function: FunctionType) -> None:
        function = inspect.unwrap(function)
        try:
            text = inspect.getsource(function)
        except OSError:  # it was typed at a prompt
            text = repr([_without_addresses(code) for code in _nested_code(function.__code__)])
        self._add(function.__qualname__, text)
        for code in _nested_code(function.__code__):
            for name in filter(function.__globals__.__contains__, code.co_names):
                value = function.__globals__[name]
                if isinstance(value, _CONSTANTS):
                    self._definitions[name] = [repr(value)]
                self._visit(value)

    def _add(self, qualified_name: str, text: str) -> None:
        self._definitions.setdefault(qualified_name.partition(".")[0], []).append(text)


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _imported_names(path: str, package: str | None) -> set[str]:
    """What the import statements of a file may name as modules, those in functions included."""
    names: set[str] = set()
    with suppress(OSError, SyntaxError, ValueError, ImportError):  # importing it anew will say what is wrong
        for node in ast.walk(ast.parse(Path(path).read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                names.update([source], (f"{source}.{alias.name}" for alias in node.names))
    return names


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _without_addresses(code: CodeType) -> tuple[Any, ...]:
    return code.co_code, code.co_names, [item for item in code.co_consts if isinstance(item, _CONSTANTS)]


def _users_file(module: object) -> str | None:
    """The source file of a module that is neither installed, nor Raywake's, nor the running script."""
    members = vars(module) if issubclass(type(module), ModuleType) else {}
    path, package = members.get("__file__"), str(members.get("__name__")).partition(".")[0]
    if not isinstance(path, str) or not path.endswith(".py") or path.startswith(_INSTALLED):
        return None
    is_installed = "site-packages" in path or "dist-packages" in path
    is_excluded = package in ("raywake", "raywake_service", MAIN, "__mp_main__")
    return None if is_installed or is_excluded or not os.path.isabs(path) else path


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
