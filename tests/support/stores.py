"""Servers for S3, Google Cloud Storage and Azure Blob Storage on loopback, each behind a faulty gateway."""

import base64
import hmac
import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import quote, urlencode

from pyarrow import fs

from gateway import Gateway
from ports import reserved_port

BUCKET = "runs"
S3_GATEWAY_PORT = reserved_port()
NOWHERE = f"127.0.0.1:{reserved_port()}"  # held by this process, and takes no connection
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_GATEWAY_PORT}",
    "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{S3_GATEWAY_PORT}",
    "AWS_EC2_METADATA_DISABLED": "true",
}
AZURE_ACCOUNT, AZURE_KEY = "tests", b"the key of the tests' account"
SAS_VERSION, FAR_OFF = "2019-12-12", "2099-01-01T00:00:00Z"


class Bucket(Gateway):
    """A gateway, with the URIs that lead through it.

    Attributes:
        uri: a place of the present test's own, without the options. Only S3 needs none.
    """

    def __init__(self, server_port, root, options="", port=0):
        super().__init__(server_port, port)
        self.port = self.server_address[1]
        self.root = self.uri = root.format(port=self.port)
        self.options = options.format(port=self.port)

    def at(self, name):
        return f"{self.uri}/{name}?{self.options}".removesuffix("?")


@contextmanager
def _running(command, folder, is_ready, variables=None):
    """`is_ready` raises OSError until the server can store."""
    with (folder / "log").open("w") as log:
        environment = os.environ | (variables or {})
        server = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, cwd=folder, env=environment
        )
    try:
        give_up = time.monotonic() + 120
        while True:
            assert server.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < give_up, (folder / "log").read_text()
            with suppress(OSError):
                is_ready()
                break
            time.sleep(0.2)
        yield
    finally:
        server.kill()
        server.wait()


def _connect(port):
    socket.create_connection(("127.0.0.1", port)).close()


@contextmanager
def _seaweed(folder):
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: reserved_port() for name in names}
    store = fs.S3FileSystem(
        endpoint_override=f"http://127.0.0.1:{ports['s3.port']}", allow_bucket_creation=True
    )

    def write():  # the server answers before it can store anything
        store.create_dir(BUCKET)
        for name in "abc":
            with store.open_output_stream(f"{BUCKET}/{name}") as stream:
                stream.write(bytes(2**16))

    with TemporaryDirectory() as sockets:
        options = ports | {
            **{"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.port.iceberg": 0},
            **{"master.telemetry": "false", "master.peers": "none", "master.volumeSizeLimitMB": 64},
            **{"volume.max": 100, "filer.localSocket": f"{sockets}/f", "s3.localSocket": f"{sockets}/s"},
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        with (
            _running(command, folder, write),
            Bucket(ports["s3.port"], f"s3://{BUCKET}", port=S3_GATEWAY_PORT) as bucket,
        ):
            yield bucket


@contextmanager
def _gcs_emulator(folder):
    port = reserved_port()
    command = "gcp-storage-emulator", "start", "--host", "127.0.0.1", "--port", port, "--quiet", "--in-memory"
    with (
        _running([*command, "--default-bucket", BUCKET], folder, lambda: _connect(port)),
        Bucket(port, f"gs://anonymous@{BUCKET}", "scheme=http&endpoint_override=127.0.0.1:{port}") as bucket,
    ):
        yield bucket


def _signed(fields, lines):
    """A shared access signature, as a URI's options. With one, the client needs no token."""
    signature = base64.b64encode(hmac.digest(AZURE_KEY, "\n".join(lines).encode(), "sha256")).decode()
    return urlencode({"enable_tls": "false", **fields, "sig": signature}, quote_via=quote)


def azure_options(expiry=FAR_OFF):
    """With a signature for the container: Azurite takes a batch of deletes with no other."""
    fields = {"sp": "racwdl", "se": expiry, "sv": SAS_VERSION, "sr": "c"}
    resource = f"/blob/{AZURE_ACCOUNT}/{BUCKET}"
    return _signed(fields, [fields["sp"], "", expiry, resource, "", "", "", SAS_VERSION, "c", *[""] * 6])


def azure_account_options():
    fields = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": FAR_OFF, "sv": SAS_VERSION}
    return _signed(fields, [AZURE_ACCOUNT, fields["sp"], "b", "sco", "", FAR_OFF, "", "", SAS_VERSION, ""])


@contextmanager
def _azurite(folder):
    port = reserved_port()
    command = [
        *("azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port),
        *("--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"),
    ]
    accounts = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{base64.b64encode(AZURE_KEY).decode()}"}
    root = f"abfs://{AZURE_ACCOUNT}@127.0.0.1:{{port}}/{BUCKET}"
    with (
        _running(command, folder, lambda: _connect(port), accounts),
        Bucket(port, root, azure_options()) as bucket,
    ):
        fs.FileSystem.from_uri(f"{bucket.root}?{azure_account_options()}")[0].create_dir(BUCKET)
        yield bucket


class Server(NamedTuple):
    program: str
    source: str
    start: Callable


SERVERS = {
    "s3": Server("weed", "conda-forge's seaweedfs", _seaweed),
    "gcs": Server("gcp-storage-emulator", "PyPI's gcp-storage-emulator", _gcs_emulator),
    "azure": Server("azurite-blob", "npm's azurite", _azurite),
}
