"""An HTTP proxy on loopback that counts requests, and can delay, refuse or drop chosen ones."""

import re
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import unquote

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1\.1\r\n")
_NO_BODY = re.compile(rb"(?i)\r\ncontent-length: 0\r\n")
_EXPECT = re.compile(rb"(?i)\r\nexpect: 100-continue")
DROP = "drop the connection"


def never(method, path):
    return False


class Gateway(socketserver.ThreadingTCPServer):
    """Passes requests on to a port, except those for which `fails(method, path)` is true.

    Such a request gets status 503, or what `fails` has returned: a status with an error code, or `DROP`.

    Attributes:
        requests: the method and the path of each request so far.
    """

    daemon_threads = allow_reuse_address = True
    block_on_close = False
    request_queue_size = 128

    def __init__(self, server_port, port=0):
        super().__init__(("127.0.0.1", port), _Connection)
        self.server_port, self.fails, self.requests = server_port, never, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.server_port)) as upstream:
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.pass_back, args=(upstream,), daemon=True).start()
            while data := self.request.recv(2**20):
                if found := _REQUEST.match(data):
                    method, path = found[1].decode(), unquote(found[2].decode())
                    self.server.requests.append((method, path))
                    if fault := self.server.fails(method, path):
                        self.fail(method, data, (503, "SlowDown") if fault is True else fault)
                        break
                    if _NO_BODY.search(data):
                        # Azurite would send its two answers together, and Azure's client miss the second.
                        data = _EXPECT.sub(b"", data, count=1)
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def fail(self, method, start, fault):
        if fault == DROP:
            return
        head, _, body = start.partition(b"\r\n\r\n")
        if (length := re.search(rb"(?i)content-length: (\d+)", head)) and b"100-continue" not in head:
            self.request.makefile("rb").read(int(length[1]) - len(body))  # or the client would get a reset
        status, code = fault
        lines = [f"HTTP/1.1 {status} Error", f"x-ms-error-code: {code}", "Connection: close"]
        text = "" if method == "HEAD" else f"<Error><Code>{code}</Code><Message>Refused.</Message></Error>"
        lines += [f"Content-Length: {len(text)}", *(["Content-Type: application/xml"] if text else [])]
        self.request.sendall("\r\n".join([*lines, "", text]).encode())

    def pass_back(self, upstream):
        with suppress(OSError):
            while data := upstream.recv(2**20):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
