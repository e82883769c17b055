"""Jobs through the HTTP API of `raywake serve`."""

import os
from typing import Any

import requests
from pydantic import TypeAdapter

from raywake.config.schema import Config
from raywake.errors import InputError, RaywakeError
from raywake_service.config.redaction import redact, register_secret
from raywake_service.jobs.api import CONNECT_SECONDS, NotFound, RequestRefused, Unreachable
from raywake_service.jobs.info import JobInfo

TOKEN_VARIABLE = "RAYWAKE_TOKEN"
ANSWER_SECONDS = 300  # a submit waits for a check on the cluster, and for other submits
_info = TypeAdapter(JobInfo).validate_python


class ServiceJobs:
    def __init__(self, url: str, token: str | None) -> None:
        self._url, self.address = url, redact(url)
        register_secret(token := (token or os.environ.get(TOKEN_VARIABLE, "")).strip())
        if not (token.isascii() and token.isprintable()):
            raise InputError(f"The token for {self.address} is not one line of plain text.")
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._ask("GET", "service")

    def jobs(self) -> list[JobInfo]:
        return list(map(_info, self._ask("GET", "jobs")))

    def job(self, job: str) -> JobInfo:
        return _info(self._ask("GET", f"jobs/{job}"))

    def logs(self, job: str) -> str:
        return self._ask("GET", f"jobs/{job}/logs")["text"]

    def stop(self, job: str) -> None:
        self._ask("POST", f"jobs/{job}/stop")

    def start(self, config: Config, name: str | None) -> JobInfo:
        keys = config.model_dump(mode="json", exclude_unset=True)
        return _info(self._ask("POST", "runs", {"config": keys, "job": name})["job"])

    def _ask(self, method: str, route: str, body: Any = None) -> Any:
        url, timeout = f"{self._url}/v1/{route}", (CONNECT_SECONDS, ANSWER_SECONDS)
        try:
            response = requests.request(method, url, json=body, headers=self._headers, timeout=timeout)
            answer = response.json()
        except requests.RequestException:
            raise Unreachable(f"--address: the service at {self.address} does not answer.") from None
        if response.ok:
            return answer
        if response.status_code == 401:
            what = "refuses the token" if self._headers else "needs a token"
            raise RequestRefused(
                f"The service at {self.address} {what}. Set {TOKEN_VARIABLE} to its operator's."
            )
        other = InputError if response.status_code < 500 else RaywakeError
        kind = {404: NotFound, 503: Unreachable}.get(response.status_code, other)
        raise kind(f"The service at {self.address} says: {answer.get('detail')}")
