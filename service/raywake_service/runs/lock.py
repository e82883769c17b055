"""Keeps a second driver out of a live run, and lets the next one in when the first has died.

The holder keeps renewing a file. That is advisory: it takes a store that shows writes promptly, and clocks
that roughly agree. On a disk the holder also locks that file, which is exact wherever the lock is seen, and
which the kernel drops with its process. Some network file systems show a lock to no other machine.
"""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO

import psutil

from raywake.errors import DamageError, InputError, RaywakeError
from raywake.storage.path import StoragePath
from raywake.storage.retry import RetryPolicy
from raywake.storage.run_layout import LOCK
from raywake_service.processes import process_space

FORMAT, VERSION = "raywake.claim", 1
RENEW_SECONDS = 5.0
LAPSE_SECONDS = 30.0  # without a renewal
SETTLE_SECONDS = 1.0  # for a rival's write to show, and for a reader's look at the lock to end
READS = 4  # of a claim that seems damaged
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP

Holder = dict[str, Any]
_leases_held: set[str] = set()
_locked_files: set[BinaryIO] = set()


def _close_locked_files() -> None:
    """In a forked child, such as a loader worker. If it outlived the driver, it would keep the run locked."""
    while _locked_files:
        _locked_files.pop().close()


os.register_at_fork(after_in_child=_close_locked_files)


class RunLock:
    """Held inside the `with` block."""

    def __init__(self, run: StoragePath) -> None:
        self._run = run
        self._holder: Holder = {
            "path": str(run),  # a copy of the run is not claimed
            "host": socket.gethostname(),
            "space": process_space(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "token": uuid.uuid4().hex,
        }
        self._cleanup = ExitStack()
        self._rival: Holder | None = None
        self._predecessor = ""  # its claim stays on a disk that is too full to take this one

    def __enter__(self) -> "RunLock":
        with ExitStack() as held:
            file = self._lock(held) if self._run.is_local else None
            self._await_lapse(is_locked=file is not None)
            held.enter_context(self._lease() if file is None else self._lease_in(file))
            self._cleanup = held.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def check(self) -> None:
        """Raise if the lease has lapsed and another driver has taken it."""
        if self._rival is not None:
            raise RaywakeError(f"{_who(self._rival)} has taken over {self._run}, so this driver has stopped.")

    def _lock(self, held: ExitStack) -> BinaryIO | None:
        """None if the file system has no locks. The file stays: removing it would be a race."""
        os.makedirs(self._run.path, exist_ok=True)
        descriptor = os.open((self._run / LOCK).path, os.O_RDWR | os.O_CREAT, 0o666)
        file = held.enter_context(open(descriptor, "r+b", buffering=0))  # noqa: SIM115
        give_up = time.monotonic() + SETTLE_SECONDS
        while (free := _try_lock(descriptor, fcntl.LOCK_EX)) is False and time.monotonic() < give_up:
            time.sleep(0.05)
        if free is None:
            file.close()
            return None
        if not free:
            raise self._refusal(_read(self._run))
        held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child may not have closed it yet
        _locked_files.add(file)
        held.callback(_locked_files.discard, file)
        return file

    def _await_lapse(self, is_locked: bool) -> None:
        before = holder = _read(self._run)
        while holder and _is_fresh(holder, is_locked):
            if holder != before or _is_running(holder):
                raise self._refusal(holder)
            time.sleep(SETTLE_SECONDS)  # on another machine: it renews its claim, or that lapses
            holder = _read(self._run)
        if is_locked and holder:
            self._predecessor = holder["token"]

    @contextmanager
    def _lease_in(self, file: BinaryIO) -> Iterator[None]:
        """The locked file is written in place, since a new one would not have the lock."""

        def write(renewed: float) -> None:
            text = json.dumps({"format": FORMAT, "version": VERSION, **self._holder, "renewed": renewed})
            with suppress(OSError):  # a full disk may be what is to be mended
                os.pwrite(file.fileno(), text.encode().ljust(os.fstat(file.fileno()).st_size), 0)
                os.fsync(file.fileno())

        write(time.time())
        released = threading.Event()
        renewer = self._start_renewing(lambda _: write(time.time()), released)
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(RaywakeError, OSError):
                if self._is_ours(self._run):
                    write(0)

    @contextmanager
    def _lease(self) -> Iterator[None]:
        released = threading.Event()
        renewer = self._start_renewing(self._write, released)
        try:
            _leases_held.add(self._holder["token"])
            self._write(self._run)
            time.sleep(SETTLE_SECONDS)
            if not self._is_ours(self._run):
                raise self._refusal(self._rival)
            yield
        finally:
            released.set()
            renewer.join(RENEW_SECONDS)
            _leases_held.discard(self._holder["token"])
            with suppress(RaywakeError, OSError):  # it lapses anyway
                if not renewer.is_alive() and self._is_ours(self._run):
                    self._run.delete(LOCK)

    def _start_renewing(
        self, write: Callable[[StoragePath], None], released: threading.Event
    ) -> threading.Thread:
        run = replace(self._run, retry=RetryPolicy(0))  # the next round is the retry

        def keep_renewing() -> None:
            while not released.wait(RENEW_SECONDS):
                with suppress(RaywakeError, OSError):
                    if self._is_ours(run):
                        write(run)

        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        return renewer

    def _is_ours(self, run: StoragePath) -> bool:
        holder = _read(run)
        if holder and holder["token"] not in (self._holder["token"], self._predecessor):
            self._rival = holder
        return self._rival is None

    def _write(self, run: StoragePath) -> None:
        run.write_record(LOCK, FORMAT, VERSION, self._holder | {"renewed": time.time()})

    def _refusal(self, holder: Holder | None) -> InputError:
        return InputError(f"{_who(holder)} is training {self._run}. Stop it, or choose another run.dir.")


def has_driver(run: StoragePath) -> bool:
    """Whether some process holds the run's lock."""
    free = None
    if run.is_local:
        try:
            with open((run / LOCK).path, "rb") as file:
                free = _try_lock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False
        if free is False:
            return True
    holder = _read(run)
    return holder is not None and _is_fresh(holder, is_locked=bool(free))


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """Whether it was free; None where there are no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return None
    return True


def _read(run: StoragePath) -> Holder | None:
    # An object store is asked for a file's size and then for its bytes. A renewal in between garbles them.
    for _ in range(READS):
        try:
            holder = run.read_record(LOCK, FORMAT, VERSION)
        except DamageError:
            continue
        except FileNotFoundError:
            return None
        whole = holder.keys() >= {"path", "host", "space", "pid", "started", "token"}
        return holder if whole and (run.is_local or holder["path"] == str(run)) else None
    return None


def _is_running(holder: Holder) -> bool | None:
    """None for a process that cannot be seen from here."""
    if holder["space"] != process_space():
        return None
    if holder["pid"] == os.getpid():  # a notebook outlives a claim that it could not release
        return holder["token"] in _leases_held
    try:
        process = psutil.Process(holder["pid"])
        return abs(process.create_time() - holder["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_fresh(holder: Holder, is_locked: bool) -> bool:
    """With `is_locked`, the caller has got the file's lock, which no process on this machine then has."""
    if is_locked and _machine(holder["space"]) == _machine(process_space()):
        return False
    return abs(time.time() - holder.get("renewed", 0)) < LAPSE_SECONDS and _is_running(holder) is not False


def _machine(space: str) -> str:
    """The containers on a machine share its locks."""
    return space.partition("pid:")[0]


def _who(holder: Holder | None) -> str:
    return f"Process {holder['pid']} on {holder['host']}" if holder else "Another process"
