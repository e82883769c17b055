"""Which of the store's folders are runs."""

from raywake.storage.path import StoragePath
from raywake.storage.run_layout import RECORD
from raywake_service.runs.listing import Contents, contents_of, identity_of
from raywake_service.server.rolling_cache import RollingCache


class RunIndex:
    def __init__(self, root: StoragePath, threads: int) -> None:
        self._root = root
        self._is_run = RollingCache[bool](lambda name: (root / name / RECORD).info().is_file, threads)
        self._contents = RollingCache[Contents](lambda name: contents_of(root / name), threads)

    def at_the_top(self) -> set[str]:
        """The names of the runs that are not nested. This lists no folder but the store."""
        found = self._is_run.get(self._top_folders(), wait_for_all=True)
        self._is_run.keep_only(found)
        return {name for name, is_run in found.items() if is_run}

    def at_any_depth(self) -> tuple[set[str], bool]:
        """The runs' paths from the store, and whether there was time to search all of it."""
        found: dict[str, Contents] = {}
        level, searched, complete = self._top_folders(), {identity_of(self._root)}, True
        while level:
            read = self._contents.get(level)
            found |= read
            complete = complete and len(read) == len(level)
            level = []
            for name, contents in read.items():
                if contents.identity not in searched:
                    searched.add(contents.identity)
                    level += [f"{name}/{folder}" for folder in contents.folders]
        self._contents.keep_only(found)
        return {name for name, contents in found.items() if contents.is_run}, complete

    def _top_folders(self) -> list[str]:
        return [folder.name for folder in self._root.folders() if not folder.name.startswith(".")]
