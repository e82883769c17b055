"""The service's errors, and the HTTP status of each kind."""

from raywake.errors import InputError, RaywakeError


class Forbidden(InputError):
    """The operator's policy does not allow the request."""


class Unknown(InputError):
    """There is no such run, job or checkpoint."""


class Conflict(InputError):
    """The run or the job is not in a state that allows the request."""


class Unavailable(RaywakeError):
    """The cluster does not answer, or does not let the service in."""


STATUS = {Forbidden: 403, Unknown: 404, Conflict: 409, InputError: 422, Unavailable: 503}
OTHER_STATUS = 502  # the cluster or the storage has failed
