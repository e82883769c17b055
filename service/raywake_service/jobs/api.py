"""Ray's Jobs client with time limits, a token from any of Ray's places, and errors that name the fix."""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import requests
from ray.exceptions import AuthenticationError

from raywake.errors import InputError, RaywakeError
from raywake_service.config.redaction import redact, register_secret
from raywake_service.jobs.bundle import Files, pack
from raywake_service.ray_internals.jobs_client import JobsClient

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
SERVICE_HEADER = "raywake-api"  # on each answer of `raywake serve`
CONNECT_SECONDS, ANSWER_SECONDS = 10, 60
_GIVE_URL = "Give the URL of the head node's dashboard, as in http://HOST:8265."


class Unreachable(InputError):
    pass


class RequestRefused(InputError):
    pass


class NotFound(InputError):
    pass


class IsService(InputError):
    def __init__(self, url: str) -> None:
        super().__init__(f"--address: {redact(url)} is a Raywake service, not a cluster. {_GIVE_URL}")
        self.url = url


def configured_address() -> str | None:
    """The address in Ray's own variables. RAY_ADDRESS counts only if it is a URL."""
    other = os.environ.get("RAY_ADDRESS", "")
    return os.environ.get("RAY_API_SERVER_ADDRESS") or (other if other.startswith("http") else None)


def dashboard_url(address: str | None) -> str:
    address = address or configured_address() or DEFAULT_ADDRESS
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and address != "auto":
            return parts.geturl().rstrip("/")
    except ValueError:
        pass
    raise InputError(f"--address: {address} is not the address of a Jobs API. {_GIVE_URL}")


def _find_token() -> tuple[str | None, str]:
    """The token, if there is one, and where it came from."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token, "RAY_AUTH_TOKEN"
    named = os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token"
    path = Path(named).expanduser()
    try:
        return path.read_text(errors="replace"), named
    except OSError as error:
        if os.environ.get("RAY_AUTH_TOKEN_PATH"):
            raise InputError(f"RAY_AUTH_TOKEN_PATH: cannot read {path}: {error.strerror}.") from None
        return None, ""


class JobsApi(JobsClient):
    def __init__(self, address: str | None, token: str | None) -> None:
        self._url = dashboard_url(address)
        super().__init__(self._url)
        self.address = redact(self._url)
        self._token_source: str | None = None  # once a token is in use
        try:
            self.ray_version = self._version()  # first without a token, which an open cluster would refuse
        except RequestRefused:
            token, source = (token, "the token argument") if token else _find_token()
            token = (token or "").strip()
            if not token:
                raise
            register_secret(token)
            if not (token.isascii() and token.isprintable()):
                raise InputError(f"The token from {source} is not one line of plain text.") from None
            self.use_token(token)
            self._token_source = source
            self.ray_version = self._version()

    def upload(self, files: Files) -> str:
        """Returns the URI by which a runtime environment names them."""
        with TemporaryDirectory(prefix="raywake-") as folder:
            archive = Path(folder, "files.zip")
            pack(files, archive)
            return self.upload_archive(archive)

    def _version(self) -> str:
        response = self.get("/api/version")
        if SERVICE_HEADER in response.headers:
            raise IsService(self._url)
        try:
            return str(response.json()["ray_version"])
        except (ValueError, LookupError, TypeError):
            raise InputError(f"--address: {self.address} answers, but is not Ray's. {_GIVE_URL}") from None

    def send(self, request: Callable[..., requests.Response], is_upload: bool) -> requests.Response:
        # The limit for connecting is also the one for sending, and a tunnel may pause in an upload.
        try:
            return request(timeout=(ANSWER_SECONDS if is_upload else CONNECT_SECONDS, ANSWER_SECONDS))
        except AuthenticationError:
            fix = "Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the one that the cluster was started with."
            what = f"refuses the token from {self._token_source}" if self._token_source else "needs a token"
            raise RequestRefused(f"The cluster at {self.address} {what}. {fix}") from None
        except requests.exceptions.SSLError:
            fix = "If its certificate is your own, set REQUESTS_CA_BUNDLE; if it has none, use http://."
            raise InputError(f"--address: no trusted connection to {self.address}. {fix}") from None
        except requests.RequestException:
            if is_upload:
                problem = f"The upload to {self.address} broke off, or stood still for {ANSWER_SECONDS} s"
                fix = "Check the connection and any tunnel, and submit again. .rayignore leaves files out."
                raise Unreachable(f"{problem}. {fix}") from None
            fix = f"{_GIVE_URL} Check that it is running, and any tunnel to it."
            raise Unreachable(f"--address: no Ray dashboard answers at {self.address}. {fix}") from None

    def error_for(self, response: requests.Response) -> Exception:
        reason = (response.text.strip() or response.reason).splitlines()[-1][:300]  # of a traceback
        kind = {404: NotFound, 502: Unreachable, 503: Unreachable, 504: Unreachable}.get(response.status_code)
        return (kind or RaywakeError)(f"The cluster at {self.address} says: {reason}")
