"""Ray's Jobs client, with hooks for what it does not let a caller choose."""

import io
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import requests
from ray.dashboard.modules.dashboard_sdk import SubmissionClient
from ray.job_submission import JobSubmissionClient


class JobsClient(JobSubmissionClient, ABC):
    """It starts without a token, and makes no request until it is used."""

    def __init__(self, url: str) -> None:
        for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
            logging.getLogger(name).setLevel(logging.WARNING)
        # The parent's would let RAY_ADDRESS win over the argument. The header stops Ray's search for a token.
        SubmissionClient.__init__(self, url, headers={"authorization": ""})
        self._headers.clear()

    @abstractmethod
    def send(self, request: Callable[..., requests.Response], is_upload: bool) -> requests.Response:
        """Make a request. `request` takes the options of `requests.request`."""

    @abstractmethod
    def error_for(self, response: requests.Response) -> Exception:
        """What to raise for an answer that is not a success."""

    def use_token(self, token: str) -> None:
        self._headers["authorization"] = f"Bearer {token}"

    def get(self, endpoint: str) -> requests.Response:
        return self._do_request("GET", endpoint)

    def upload_archive(self, archive: Path) -> str:
        """Returns the URI by which a runtime environment names the zip file."""
        return self._upload_package_if_needed(str(archive), include_gitignore=False, is_file=True)

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        if is_upload := isinstance(options.get("data"), bytes):
            # A time limit covers each write: all of a body of bytes, but only one block of a file.
            options["data"] = io.BytesIO(options["data"])
        return self.send(partial(super()._do_request, method, endpoint, **options), is_upload)

    def _raise_error(self, response: requests.Response) -> None:
        raise self.error_for(response)
