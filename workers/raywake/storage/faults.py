"""Tells what a storage error means. An object store's errors have only their text to go by."""

import errno
import re
from typing import Literal

Kind = Literal["path", "full", "refused", "leased", "transient", "lasting", "other"]

_TRANSIENT = {
    getattr(errno, name)
    for name in (
        *("EAGAIN", "EBUSY", "EINTR", "EIO", "ESTALE", "ETIMEDOUT", "EPIPE", "ENOTCONN", "ECONNABORTED"),
        *("ECONNREFUSED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH"),
    )
}
_ABOUT_THE_PATH = FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError
_OF_A_CLIENT = re.compile(r"AWS Error|google::cloud::Status|Azure")
_REFUSALS = (
    r"access_?denied|no_?such_?bucket|invalid_?access_?key|signature_?does_?not",
    r"expired_?token|invalid_?token|token_?refresh_?required|request_?time_?too_?skewed|permanent_?redirect",
    r"HTTP status 40[13]|HTTP status (400|301)\) during Head",  # the answer to a HEAD has no body to say more
    r"Status\((UNAUTHENTICATED|PERMISSION_DENIED)|create a OAuth2 access token",
    r"Azure Error: \[\w*\] 40[13]|ContainerNotFound|AuthenticationException",
)
_REFUSED = re.compile("|".join(_REFUSALS), re.IGNORECASE)
_GONE = re.compile(r"AWS Error NO_SUCH_KEY|\[BlobNotFound\]")  # deleted after it was opened
_LEASED = re.compile(r"\[Lease(AlreadyPresent|IdMissing)\]")
_NOISE = re.compile(r"(?s)\?\w+=[^\s')]*| error_info=\{.*\}|\n.*")  # a URL's query may hold a signature


def kind_of(error: Exception) -> Kind:
    text = str(error)
    number = getattr(error, "errno", None)
    is_from_a_client = bool(_OF_A_CLIENT.search(text))
    if not (is_from_a_client or isinstance(error, OSError)):
        return "other"
    if (is_from_a_client or number is None) and _REFUSED.search(text):
        return "refused"
    if isinstance(error, _ABOUT_THE_PATH) or _GONE.search(text):
        return "path"
    if _LEASED.search(text):
        return "leased"
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "full"
    return "transient" if number is None or number in _TRANSIENT else "lasting"


def about_the_path(error: Exception) -> Exception:
    """An error of the kind "path", as the exception that a disk would give."""
    return error if isinstance(error, _ABOUT_THE_PATH) else FileNotFoundError(errno.ENOENT, summary(error))


def summary(error: Exception) -> str:
    return _NOISE.sub("", str(error)).rstrip(". ")
