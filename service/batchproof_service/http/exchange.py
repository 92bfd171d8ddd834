"""One request on a connection, and the two ways in which it gets its answer."""

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol
from urllib.parse import unquote

import httptools
from starlette.types import Message

from batchproof_service.http.gateway import CLIENT_GONE, LARGE_ANSWER, Gateway, is_check, small_body
from batchproof_service.http.protocol.call import Header
from batchproof_service.http.routes.predictions import Target, find_target
from batchproof_service.logs import log_failure
from batchproof_service.models.queue import Job, Outcome
from batchproof_service.models.served import ServedModel

# A request with a body of up to this size is held until it is whole.
HELD_BYTES = 2**16
# The headers that the connection writes itself.
_OURS = (b"content-length", b"x-request-id")


class Line(Protocol):
    """What an exchange needs of its connection."""

    gateway: Gateway
    loop: asyncio.AbstractEventLoop

    def respond(
        self, status: int, headers: Sequence[Header], body: bytes, request_id: bytes
    ) -> None: ...
    def want_body(self) -> None: ...


class Exchange:
    __slots__ = (
        "_began",
        "_call",
        "_id",
        "_job",
        "_line",
        "_model",
        "_news",
        "_target",
        "_task",
        "buffered",
        "complete",
        "gone",
        "headers",
        "keep_alive",
        "method",
        "pieces",
        "started",
        "url",
    )

    def __init__(
        self, line: Line, method: bytes, url: bytes, headers: dict[bytes, bytes], keep_alive: bool
    ) -> None:
        self._line, self.method, self.url, self.headers = line, method, url, headers
        self.keep_alive = keep_alive
        self.pieces: list[bytes] = []  # of the body, not yet handed on
        self.buffered = 0
        self.started = self.complete = self.gone = False
        self._job: Job | None = None
        self._news: asyncio.Event | None = None

    def start(self) -> None:
        self.started = True
        if not (self.complete and self._start_quickly()):
            self._news = asyncio.Event()
            self._task = self._line.loop.create_task(self._run_app())

    def notify(self) -> None:
        """More of the body has come, or the client has gone."""
        if self._news:
            self._news.set()
        elif self.gone and self._job and self._job.open:
            self._job.open = False
            self._line.gateway.account(self._model.name, CLIENT_GONE, self._id, self._began)

    # The quick way: a small prediction for a loaded model, with no task and no future.

    def _start_quickly(self) -> bool:
        gateway, headers = self._line.gateway, self.headers
        target = find_target(self.url.decode("latin-1")) if self.method == b"POST" else None
        if target is None or target.route.grows or b"content-encoding" in headers:
            return False
        if not gateway.admits(headers):
            return False
        model, settings = (
            gateway.state.repository.serving(target.name, target.version),
            gateway.state.settings,
        )
        if model is None or self.buffered > min(small_body(model), settings.max_body_bytes):
            return False
        self._target: Target = target
        self._model: ServedModel = model
        self._id, self._began = gateway.request_id(headers), time.monotonic()
        try:
            self._call = call = target.route.parse(b"".join(self.pieces), headers, model, settings)
            job = Job(
                call.inputs, self._id, self._line.loop, self._finish, call.real, is_check(headers)
            )
            if job.rows * model.output_size >= LARGE_ANSWER:
                return False
            model.batcher.submit(job)
            self._job = job
        except Exception as error:
            self._line.loop.call_soon(self._finish, error)
        return True

    def _finish(self, outcome: Outcome) -> None:
        gateway, self._job, status = self._line.gateway, None, 200
        try:
            if isinstance(outcome, Exception):
                raise outcome
            body, headers = self._call.reply(outcome)
        except Exception as error:
            status, body, headers = gateway.refusal(error, self._target, self._id)
        gateway.account(self._model.name, status, self._id, self._began)
        self._line.respond(status, headers, body, self._id)

    # The other way: ASGI.

    async def _run_app(self) -> None:
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            url = httptools.parse_url(self.url)
            path = url.path or b"/"
            scope = {
                "type": "http",
                "asgi": {"version": "3.0"},
                "http_version": "1.1",
                "scheme": "http",
                "method": self.method.decode(),
                "path": unquote(path.decode("latin-1")),
                "raw_path": path,
                "query_string": url.query or b"",
                "headers": list(self.headers.items()),
            }
            await self._line.gateway(scope, self._receive, send)
        except httptools.HttpParserError:
            sent = [{"status": 400, "headers": []}]
        except Exception as error:
            log_failure("request failed", error)
            sent = [{"status": 500, "headers": []}]
        if sent and not self.gone:
            start, *rest = sent
            headers = [header for header in start["headers"] if header[0] not in _OURS]
            request_id = dict(start["headers"]).get(b"x-request-id", b"-")
            body = b"".join(message.get("body", b"") for message in rest)
            self._line.respond(start["status"], headers, body, request_id)

    async def _receive(self) -> Message:
        assert self._news
        while True:
            self._news.clear()
            if self.pieces or (self.complete and self.buffered >= 0):
                body, self.pieces = b"".join(self.pieces), []
                self.buffered = -1 if self.complete else 0  # -1 says that all has been handed on.
                return {"type": "http.request", "body": body, "more_body": not self.complete}
            if self.gone:
                return {"type": "http.disconnect"}
            if not self.complete:
                self._line.want_body()
            await self._news.wait()
