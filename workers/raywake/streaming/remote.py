"""Where shards are stored: a directory, anything that `pyarrow.fs` opens, or an HTTP server."""

import errno
import gzip
import http.client
import os
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote, urlsplit

from pyarrow import fs

from raywake.errors import InputError
from raywake.files.streams import Location
from raywake.storage.path import StoragePath
from raywake.storage.range_file import ReadAt

USER_AGENT = "raywake"  # Cloudflare, and so R2, refuses urllib's own


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class HttpRefusedError(InputError):
    """The server will not give the file. Some servers also answer so when a file is missing."""


def is_url(location: Location) -> bool:
    return not isinstance(location, StoragePath) and os.fspath(location).lower().startswith(
        ("http://", "https://")
    )


def open_remote(location: Location, timeout: float) -> "Remote":
    if isinstance(location, StoragePath):
        return FolderRemote(location, timeout)
    if is_url(location):
        return HttpRemote(str(location), timeout)
    return FolderRemote(StoragePath.at(location), timeout)


class FolderRemote:
    """The files of a directory or an object store. An error that is worth a retry is an OSError.

    Args:
        timeout: how many seconds a connection may stay silent.

    Attributes:
        address: the location, without any secret that it holds.
        directory: its path if it is on a local disk; else None.
    """

    def __init__(self, folder: StoragePath, timeout: float) -> None:
        self.address = str(folder)
        self.directory = folder.path if folder.is_local else None
        self._path = folder.path
        self._make_filesystem: Callable[[], fs.FileSystem]
        if folder.store:  # a copy of Arrow's client would lose some of the URI's options
            self._make_filesystem = partial(folder.store.reader, timeout)
        else:
            make, arguments = folder.filesystem.__reduce__()
            self._make_filesystem = partial(make, *arguments)
        self._filesystems: dict[int, fs.FileSystem] = {}

    def where(self, name: str) -> str:
        return f"{self.address}/{name}"

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        with self._filesystem().open_input_stream(f"{self._path}/{name}", compression=None) as stream:
            yield stream

    def open_ranges(self, name: str) -> tuple[int, ReadAt]:
        """The file's size, and a function that reads any part of it."""
        file = self._filesystem().open_input_file(f"{self._path}/{name}")
        return file.size(), file.read_at

    def stamp(self, name: str) -> str:
        """Text that changes when the file does."""
        if self.directory:
            status = os.stat(self.where(name))
            return f"{status.st_mtime_ns} {status.st_ctime_ns}"
        with self._filesystem().open_input_file(f"{self._path}/{name}") as file:
            if tags := [value for key, value in file.metadata().items() if key.lower() == "etag"]:
                return repr(tags)
        changed = self._filesystem().get_file_info(f"{self._path}/{name}").mtime_ns
        handler = getattr(self._filesystem(), "handler", None)
        if changed is None and isinstance(handler, fs.FSSpecHandler):
            info = handler.fs.info(f"{self._path}/{name}")  # hf:// gives a hash of the contents, and no time
            return str(info.get("blob_id") or info.get("created"))
        return str(changed)

    def _filesystem(self) -> fs.FileSystem:
        """This process's own file system: a forked child must not use or close its parent's connections."""
        if os.getpid() not in self._filesystems:
            self._filesystems[os.getpid()] = self._make_filesystem()
        return self._filesystems[os.getpid()]


class HttpRemote:
    """As `FolderRemote`, for files under a URL. Its query, such as a signature, goes with each request."""

    directory = None

    def __init__(self, location: str, timeout: float) -> None:
        try:
            url = urlsplit(location)
            if url.username or not url.hostname or url.port == 0:
                raise ValueError("give it as http[s]://HOST[:PORT]/PATH, with no user name")
        except ValueError as error:
            raise InputError(f"Cannot use the URL ...{location.rpartition('@')[2]}: {error}.") from None
        path = quote(url.path.rstrip("/"), safe="%/:=@+,;!$*()&~")
        self.address = f"{url.scheme}://{url.netloc}{path}"
        self._query = f"?{url.query}" if url.query else ""
        self._timeout = timeout

    def where(self, name: str) -> str:
        return f"{self.address}/{quote(name)}"

    @contextmanager
    def open(self, name: str) -> Iterator[Readable]:
        with self._request("GET", name) as response:
            # Some servers give this encoding for every .gz file, whose reader unpacks it itself.
            unpacks = _is_gzip(response) and not name.lower().endswith((".gz", ".tgz"))
            yield _Unpacked(_Body(response)) if unpacks else _Body(response)

    def open_ranges(self, name: str) -> tuple[int, ReadAt]:
        with self._request_range(name, 1, 0) as response:
            size = int(response.headers["Content-Range"].rpartition("/")[2])
        return size, partial(self._read_at, name)

    def _read_at(self, name: str, size: int, offset: int) -> bytes:
        with self._request_range(name, size, offset) as response:
            return _Body(response).read(size)

    @contextmanager
    def _request_range(self, name: str, size: int, offset: int) -> Iterator[Any]:
        with self._request("GET", name, Range=f"bytes={offset}-{offset + size - 1}") as response:
            if response.status != http.client.PARTIAL_CONTENT:
                problem = "its server does not answer range requests, which Parquet needs"
                raise InputError(f"Cannot read {self.where(name)}: {problem}. Download the file.")
            if _is_gzip(response):
                problem = "it is stored with Content-Encoding: gzip, so its parts cannot be read by range"
                raise InputError(f"Cannot read {self.where(name)}: {problem}. Store it as it is.")
            yield response

    def stamp(self, name: str) -> str:
        headers = self._headers(name)
        if _changed_just_now(headers):
            time.sleep(1)  # dates have whole seconds, so another change now would not show
            headers = self._headers(name)
        return f"{headers['ETag']} {headers['Last-Modified']}"

    def _headers(self, name: str) -> Any:
        try:
            with self._request("HEAD", name) as response:
                return response.headers
        except HttpRefusedError:  # a signed URL may allow GET alone
            with self._request("GET", name) as response:
                return response.headers

    @contextmanager
    def _request(self, method: str, name: str, **headers: str) -> Iterator[Any]:
        # Unlike `requests`, urllib trusts the system's certificates, and keeps the query out of its errors.
        headers["User-Agent"] = USER_AGENT
        request = urllib.request.Request(self.where(name) + self._query, headers=headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in (404, 410):
                raise FileNotFoundError(errno.ENOENT, error.reason, self.where(name)) from None
            if error.code in (408, 429) or (error.code >= 500 and error.code != 501):
                raise ConnectionError(f"HTTP {error.code}") from None
            problem = f"the server answers {error.code}, {error.reason}"
            raise HttpRefusedError(f"Cannot read {self.where(name)}: {problem}. Check the URL.") from None
        except (urllib.error.URLError, http.client.HTTPException) as error:
            raise ConnectionError(str(getattr(error, "reason", repr(error)))) from None


class _Body:
    """A response's body. One that is cut off raises ConnectionError, so that it is fetched again."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self._response = response

    def read(self, size: int) -> bytes:
        try:
            data = self._response.read(size)
        except OSError as error:  # TLS has error numbers of its own, which would be taken for lasting ones
            raise ConnectionError(str(error)) from None
        if len(data) < size and self._response.length:
            raise ConnectionError("the connection ended early")
        return data


class _Unpacked:
    """A body that is stored with `Content-Encoding: gzip`. An object store sends it so, whatever is asked."""

    def __init__(self, body: _Body) -> None:
        self._file = gzip.GzipFile(fileobj=body)  # type: ignore[call-overload]

    def read(self, size: int) -> bytes:
        try:
            return self._file.read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"its gzip encoding does not unpack ({error})") from None


def _is_gzip(response: Any) -> bool:
    return response.headers.get("Content-Encoding", "").lower() == "gzip"


def _changed_just_now(headers: Any) -> bool:
    try:
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    except (ValueError, TypeError):
        return False
    return not age


Remote = FolderRemote | HttpRemote
