"""A request's line and headers: its route, its body's length, and any reason to refuse it."""

import hmac
import re

from starlette.types import Scope

from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.http.body import WINDOW_BITS, as_length, too_large
from batchproof_service.http.routes.predictions import find_target

_OPEN_PATHS = {"/v2/health/live", "/v2/health/ready"}
_REQUEST_ID = re.compile(rb"[^\x00-\x08\x0a-\x1f\x7f]*")
# The decision log repeats an id for every row.
_LOGGED_ID_BYTES = 512


class Head:
    """Requests that differ only in their body and their `request_id` may share one."""

    def __init__(self, scope: Scope, settings: Settings, key: bytes | None) -> None:
        self.scope, self.version = scope, scope.get("http_version", "1.1")
        self.method: str = scope["method"]
        self.headers = headers = {name: value.strip() for name, value in scope["headers"]}
        path, prefix = scope["path"], scope.get("root_path", "")  # where the app is mounted
        self.path: str = path[len(prefix) :] if prefix and path.startswith(f"{prefix}/") else path
        self.target = find_target(self.path) if self.method == "POST" else None
        self.check = headers.get(b"x-batchproof-check") == b"1"
        self.length = as_length(headers.get(b"content-length", b"0"))
        self.encoding = headers.get(b"content-encoding", b"").lower().removeprefix(b"identity")
        given = headers.get(b"x-request-id", b"")
        # Any byte that is not UTF-8 is sent back as it came, and logged as an escape.
        self.request_id: bytes | None = given if _REQUEST_ID.fullmatch(given) else None
        self.refusal = self._refusal(settings, key)

    def _refusal(self, settings: Settings, key: bytes | None) -> HttpError | None:
        if key and self.path not in _OPEN_PATHS:
            scheme, _, token = self.headers.get(b"authorization", b"").partition(b" ")
            if not (hmac.compare_digest(token.strip(), key) and scheme.lower() == b"bearer"):
                return HttpError(401, "Send the server's key, as Authorization: Bearer KEY.")
        if self.target is None:
            return None
        if self.request_id is None:
            return HttpError(400, "X-Request-Id may have no control character.")
        if settings.decision_log and len(self.request_id) > _LOGGED_ID_BYTES:
            return HttpError(400, f"The log takes an X-Request-Id of {_LOGGED_ID_BYTES} bytes.")
        if self.length is None:
            return HttpError(400, "Content-Length must be a number of bytes.")
        if self.length > settings.max_body_bytes:
            return too_large(settings)
        if self.encoding and self.encoding not in WINDOW_BITS:
            return HttpError(415, "The body's encoding must be gzip or deflate.")
        return None
