"""S3, Google Cloud Storage and Azure: how Arrow's client for each is set up, and where it differs."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Any
from urllib.parse import parse_qs, unquote

from pyarrow import fs

from raywake.storage.retry import RetryPolicy
from raywake.storage.transfer import COPY_BYTES, Bytes, read_in_order, read_in_parallel, send, unfinished_name
from raywake.storage.uri import Uri

Sender = Callable[[Iterable[Bytes]], None]
CONNECT_SECONDS = 5
SILENT_SECONDS = 15
COMPLETING_SECONDS = 300  # S3 may be silent for minutes while it joins the parts of a large upload
_PART_BYTES = 10 * 2**20  # Arrow's, which is fixed


class ObjectStore:
    """One bucket with the options of its URI. It is pickled as that, since Arrow's clients lose options."""

    LARGEST_FILE: int
    LISTS_A_TREE_AT_ONCE = True

    def __init__(self, uri: Uri, client: fs.FileSystem, path: str) -> None:
        """`client` and `path` are what Arrow makes of `uri`."""
        self._uri = uri._replace(path="")
        self._bucket_is_in_authority = path.strip("/") != unquote(uri.path).strip("/")
        self._settings: dict[str, Any] = client.__reduce__()[1][0]  # the arguments that make such a client

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("client", "_patient")}

    def uri(self, path: str) -> Uri:
        inner = path.partition("/")[2] if self._bucket_is_in_authority else path
        return self._uri._replace(path=inner and "/" + inner.replace("%", "%25").replace("?", "%3F"))

    def name(self, path: str) -> str:
        """For messages: with no options or secrets."""
        return f"{self._uri.scheme}://{path}"

    @cached_property
    def client(self) -> fs.FileSystem:
        """It gives up soon, and leaves the waiting to `RetryPolicy`."""
        return self.connect(None)

    def connect(self, patience: float | None) -> fs.FileSystem:
        """A new client. With `patience`, it retries each request of a transfer for about so many seconds."""
        return fs.FileSystem.from_uri(self._uri.escaped())[0]

    def reader(self, timeout: float) -> fs.FileSystem:
        """A new client, with that limit on the silence of a connection, where Arrow can set one."""
        return self.connect(None)

    def entries(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        return self.client.get_file_info(fs.FileSelector(path, True, recursive))

    def read(self, path: str, retry: RetryPolicy) -> Iterator[bytes]:
        first = next(read_in_order(self.client, path), b"")
        if len(first) < COPY_BYTES:
            yield first
        else:
            yield from self._read_large(path, first, retry)

    def sender(self, path: str, size: int, retry: RetryPolicy) -> Sender:
        """A function that makes one try at writing the file."""
        # Arrow cannot take up a failed upload again, so the client must outlast a fault in a large one.
        return partial(send, self.client if size <= COPY_BYTES else self._patient_client(retry.seconds), path)

    def _read_large(self, path: str, first: bytes, retry: RetryPolicy) -> Iterator[bytes]:
        yield first
        yield from read_in_parallel(self.client, path, len(first), retry, f"read {self.name(path)}")

    @cached_property
    def _patient(self) -> dict[float, fs.FileSystem]:
        return {}

    def _patient_client(self, seconds: float) -> fs.FileSystem:
        if seconds not in self._patient:
            self._patient[seconds] = self.connect(seconds)
        return self._patient[seconds]


class S3(ObjectStore):
    LARGEST_FILE = 10_000 * _PART_BYTES
    # pyarrow's constructor has no argument for these, so a URI with one keeps Arrow's timeouts and retries.
    _ONLY_IN_A_URI = frozenset({"tls_verify_certificates", "tls_ca_dir_path", "smart_defaults"})

    def reader(self, timeout: float) -> fs.FileSystem:
        return self.connect(None, connect_timeout=timeout, request_timeout=timeout)

    def connect(self, patience: float | None, **changes: Any) -> fs.FileSystem:
        options = parse_qs(self._uri.options)
        if not self._ONLY_IN_A_URI.isdisjoint(options):
            return super().connect(patience)
        tries = 3 if patience is None else 2 + round(math.log2(min(max(patience, 2), 1024)))  # pauses double
        settings = self._settings | {
            "connect_timeout": CONNECT_SECONDS,
            "request_timeout": SILENT_SECONDS if patience is None else COMPLETING_SECONDS,
            "retry_strategy": fs.AwsStandardS3RetryStrategy(tries),
        }
        if "allow_delayed_open" not in options:
            settings["allow_delayed_open"] = True  # a small file is then one request, and not three
        return fs.S3FileSystem(**settings | changes)


class GoogleCloudStorage(ObjectStore):
    LARGEST_FILE = 5 * 2**40

    def connect(self, patience: float | None) -> fs.FileSystem:
        """By default, Google's client retries for 15 minutes."""
        limit = self._settings["retry_time_limit"] or timedelta(seconds=max(patience or 0, 1))
        return fs.GcsFileSystem(**self._settings | {"retry_time_limit": limit})

    def entries(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        """Arrow lists only the folders that have a marker object, so they are found from the files' names."""
        found = {info.path: info for info in super().entries(path, recursive=True)}
        for inner in list(found):
            while len(inner := posixpath.dirname(inner)) > len(path) and inner not in found:
                found[inner] = fs.FileInfo(inner, fs.FileType.Directory)
        return [info for inner, info in found.items() if recursive or posixpath.dirname(inner) == path]

    def _read_large(self, path: str, first: bytes, retry: RetryPolicy) -> Iterator[bytes]:
        """One request streams the whole file, and the client takes it up again where it broke."""
        return read_in_order(self._patient_client(retry.seconds), path)


class AzureBlobStorage(ObjectStore):
    LARGEST_FILE = 50_000 * _PART_BYTES
    LISTS_A_TREE_AT_ONCE = False  # Arrow asks for one folder after the other

    def name(self, path: str) -> str:
        """With the account, which is not part of the path."""
        return str(self.uri(path).without_secrets()._replace(options=""))

    def sender(self, path: str, size: int, retry: RetryPolicy) -> Sender:
        """Arrow empties a blob before it writes it. So a small one is written aside, and then copied."""
        if size > COPY_BYTES:
            return partial(send, self.client, path)
        folder, name = posixpath.split(path)
        unfinished = posixpath.join(folder, unfinished_name(name))

        def send_aside(chunks: Iterable[Bytes]) -> None:
            send(self.client, unfinished, chunks)
            self.client.copy_file(unfinished, path)
            self.client.delete_file(unfinished)

        return send_aside


BY_SCHEME: dict[str, type[ObjectStore]] = {
    "s3": S3,
    "gs": GoogleCloudStorage,
    "gcs": GoogleCloudStorage,
    "abfs": AzureBlobStorage,
    "abfss": AzureBlobStorage,
}
