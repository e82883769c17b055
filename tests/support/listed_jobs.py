"""A stand-in for Ray's Jobs API on loopback. It lists the jobs that a test gives it, and runs none."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ray


class ListedJobs(ThreadingHTTPServer):
    """Serves as the `cluster` of `serving`.

    Attributes:
        stops: the id of each job that it was told to stop.
        is_down: whether it hangs up on every request.
    """

    token = ""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.jobs, self.stops, self.is_down = {}, [], False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def put(self, job, run, status, age=3600):
        """Adds or replaces a job that began `age` seconds ago. `status` is Ray's, such as RUNNING."""
        details = {
            "type": "SUBMISSION",
            "entrypoint": "",
            "submission_id": job,
            "status": status,
            "start_time": int((time.time() - age) * 1000),
            "driver_exit_code": 1 if status == "FAILED" else None,
            "metadata": {"raywake.run": str(run)},
        }
        self.jobs = self.jobs | {job: details}

    def answer(self, path):
        if path == "/api/version":
            return {"ray_version": ray.__version__}
        job, action = re.fullmatch(r"/api/jobs/([^/]*)/?(\w*)", path).groups()
        if not job:
            return list(self.jobs.values())
        if action == "stop":
            self.stops.append(job)
        return {"": self.jobs[job], "logs": {"logs": ""}, "stop": {"stopped": True}}[action]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_down:
            return
        try:
            status, answer = 200, self.server.answer(self.path)
        except (KeyError, AttributeError):
            status, answer = 404, "unknown"
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
