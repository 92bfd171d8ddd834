"""Errors that know their HTTP status."""

from batchproof.errors import BatchproofError, DeviceError, InputError

_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


class HttpError(BatchproofError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.headers = _HEADERS.get(status, [])


class QueueFullError(BatchproofError):
    """A model has as many rows waiting as it may."""


class UnavailableError(BatchproofError):
    """The rows are fine, and cannot be answered now."""


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InputError):
        return HttpError(400, str(error))
    if isinstance(error, QueueFullError):
        return HttpError(429, str(error))
    if isinstance(error, DeviceError | UnavailableError):
        return HttpError(503, str(error))
    return HttpError(500, "The server failed on this request. Its log has the request's id.")
