"""A real S3 server on loopback, behind a gateway that can fail chosen requests."""

import re
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from pyarrow import fs

from ports import reserved_port

BUCKET = "runs"
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1\.1\r\n")
_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

GATEWAY_PORT, S3_PORT = reserved_port(), reserved_port()
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{GATEWAY_PORT}",
    "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{GATEWAY_PORT}",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def seaweed(folder):
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    ports = {name: reserved_port() for name in [*names, "s3.port.grpc"]} | {"s3.port": S3_PORT}
    with TemporaryDirectory() as sockets, (folder / "log").open("w") as log:
        options = ports | {
            **{"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.port.iceberg": 0},
            **{"master.telemetry": "false", "master.peers": "none", "master.volumeSizeLimitMB": 64},
            **{"volume.max": 100, "filer.localSocket": f"{sockets}/f", "s3.localSocket": f"{sockets}/s"},
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            _await_writes(server, folder / "log")
            yield
        finally:
            server.kill()
            server.wait()


def _await_writes(server, log):
    """The server answers before it can store anything."""
    store = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{S3_PORT}", allow_bucket_creation=True)
    give_up = time.monotonic() + 120
    while True:
        assert server.poll() is None, log.read_text()
        assert time.monotonic() < give_up, log.read_text()
        with suppress(OSError):
            store.create_dir(BUCKET)
            for name in "abc":
                with store.open_output_stream(f"{BUCKET}/{name}") as stream:
                    stream.write(bytes(2**16))
            return
        time.sleep(0.5)


def never(method, path):
    return False


class Gateway(socketserver.ThreadingTCPServer):
    """Answers 503 to the requests for which `fails(method, path)` is true, and passes on the rest."""

    daemon_threads = allow_reuse_address = True
    block_on_close = False

    def __init__(self):
        super().__init__(("127.0.0.1", GATEWAY_PORT), _Connection)
        self.fails = never
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", S3_PORT)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.answer, args=(upstream,), daemon=True).start()
            while data := self.request.recv(2**20):
                if (found := _REQUEST.match(data)) and self.server.fails(
                    found[1].decode(), found[2].decode()
                ):
                    self.request.sendall(_UNAVAILABLE)
                    break
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def answer(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(2**20):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
