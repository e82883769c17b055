"""A real `raywake serve` in a process of its own."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from tempfile import TemporaryFile

import requests

TOKEN = "a-token-of-the-tests"


class Service(requests.Session):
    """Its routes are relative to /v1."""

    def __init__(self, url, token):
        super().__init__()
        self.url = url
        self.headers.update({"authorization": f"Bearer {token}"} if token else {})

    def request(self, method, route, **options):
        return super().request(method, f"{self.url}/v1/{route}", **options | {"timeout": 120})

    def read(self, route, **query):
        response = self.get(route, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def await_run(self, name, done):
        while not done(run := self.read(f"runs/{name}")):
            assert run["status"] in ("pending", "running"), self.read(f"runs/{name}/logs")
            time.sleep(0.5)
        return run


@contextmanager
def serving(store, *options, cluster=None, token=TOKEN, env=None):
    """Without a `cluster`, the service is given a port that is held here and takes no connection."""
    with socket.socket() as closed, TemporaryFile("w+") as errors:
        closed.bind(("127.0.0.1", 0))
        address = cluster.url if cluster else f"http://127.0.0.1:{closed.getsockname()[1]}"
        command = "serve", "--port", 0, "--store", store, "--address", address, *options
        variables = {"RAYWAKE_TOKEN": token or "", "RAY_AUTH_TOKEN": cluster.token if cluster else ""}
        process = subprocess.Popen(
            [sys.executable, "-m", "raywake_service", *map(str, command)],
            env=os.environ | variables | (env or {}),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        try:
            if url := process.stdout.readline().strip():
                with Service(url, token) as service:
                    yield service
        finally:
            process.kill()
            process.communicate()
            errors.seek(0)
            print(said := errors.read(), file=sys.stderr)
        assert url
        assert "Traceback" not in said
