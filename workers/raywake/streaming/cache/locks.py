"""Locks on files. The kernel drops them with their process, so a kill leaves none behind."""

import errno
import fcntl
import os
import weakref
from contextlib import suppress
from typing import Self

_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """A lock on a file, held until `close`. `kind` is as for `flock`, and `flags` as for `os.open`.

    For an exclusive lock the file is opened for writing, without which NFS refuses one.
    """

    descriptor = -1

    def __init__(self, path: str, kind: int = fcntl.LOCK_SH, flags: int = os.O_RDONLY) -> None:
        self.path = path
        flags |= os.O_RDWR if kind & fcntl.LOCK_EX else 0
        self.descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
        _held.add(self)
        try:
            fcntl.flock(self.descriptor, kind)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def is_there(self) -> bool:
        """Whether the path still leads to this file. NFS only renames a file that is deleted while open."""
        try:
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self.path))
        except OSError as error:
            if error.errno not in (
                errno.ENOENT,
                errno.ESTALE,
            ):  # the latter if another machine deleted it
                raise
            return False

    def touch(self) -> None:
        with suppress(OSError):  # it may be another user's
            os.utime(self.descriptor)

    def close(self, unlock: bool = True) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            if unlock:  # a process that is just being forked has the file open too
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    __del__ = close


def is_locked(path: str) -> bool:
    try:
        Lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB).close()
    except BlockingIOError:
        return True
    return False


def delete_unless_locked(path: str) -> bool:
    """Delete the file unless someone holds a lock on it. Returns whether it is gone."""
    try:
        with Lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            os.unlink(path)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


def _close_inherited_locks() -> None:
    """Close a forked child's copies, which would otherwise keep the locks after its parent's death."""
    for lock in list(_held):
        lock.close(unlock=False)


os.register_at_fork(after_in_child=_close_inherited_locks)
