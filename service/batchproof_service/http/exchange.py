"""One request, from its head to its one answer. Both fronts feed it.

A front makes an `Exchange`, adds the body, hands it to the dispatcher, is given the answer, and
closes it.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec
from starlette.types import ASGIApp

from batchproof.runtime.devices import DeviceLostError
from batchproof_service.errors import HttpError, as_http_error
from batchproof_service.http.body import SMALL_BYTES, Budget, Lanes, too_large
from batchproof_service.http.protocol.call import JSON, Call, Header
from batchproof_service.http.request_head import Head
from batchproof_service.logs import log, log_failure
from batchproof_service.models.queue import Job
from batchproof_service.models.state import State
from batchproof_service.page import PAGE, PAGE_HEADERS

Respond = Callable[[int, bytes, list[Header], bytes], None]  # status, body, headers, request id

_CLIENT_GONE = 499  # as nginx logs it


class Service:
    """What all the exchanges of a process share. `api` has the routes that run no model."""

    def __init__(self, state: State, api: ASGIApp, api_key: str | None) -> None:
        self.state, self.settings, self.api = state, state.settings, api
        self.key = api_key.encode() if api_key else None
        self.ids = map(f"{secrets.token_hex(4)}-%d".encode().__mod__, itertools.count(1))
        self.bodies = Budget(4 * self.settings.max_body_bytes, "requests are arriving")
        self.answers = Budget(self.settings.max_answer_bytes, "answers are being sent")
        self.lanes = Lanes()
        self.small_body = min(SMALL_BYTES, self.settings.max_body_bytes)
        self.small_answer = min(SMALL_BYTES, self.settings.max_answer_bytes)

    def exchange(self, head: Head, loop: asyncio.AbstractEventLoop, respond: Respond) -> "Exchange":
        """For a request whose body is still to come."""
        return Exchange(self, head, head.request_id or next(self.ids), loop, respond, head.refusal)

    def count(self, model: str, status: int, exchanges: list["Exchange"]) -> None:
        """Count and log requests that have ended in the same way."""
        try:
            self.state.metrics.count(model, status, len(exchanges))
        except Exception as error:  # With several workers, a first count opens a file.
            log_failure("bookkeeping failed", error)
        if status == 200 and not self.settings.access_log:
            return
        for exchange in exchanges:
            log(
                "request",
                logging.INFO if status == 200 else logging.WARNING,
                request_id=exchange.id.decode(errors="backslashreplace"),
                model=model,
                status=status,
                seconds=round(exchange.seconds, 6),
            )


class Exchange(msgspec.Struct, eq=False):
    service: Service
    head: Head
    id: bytes
    loop: asyncio.AbstractEventLoop
    respond: Respond
    refusal: HttpError | None = None  # With one, it may be started before its body is complete.
    body: bytes = b""  # once it is complete
    complete: bool = False
    pieces: list[bytes] | None = None  # of a body that is still arriving
    size: int = 0  # of those pieces, and of any that were dropped
    started: float = 0.0  # when, if it has been
    ended: bool = False  # whether it has been answered, or its client has gone
    model_name: str = ""
    holds: bool = False  # whether the budgets count any bytes for it
    answer_bytes: int = 0  # that they count for its answer
    job: Job | None = None
    task: asyncio.Task[None] | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started if self.started else 0.0

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        if self.size > self.service.small_body:
            if self.refusal or self.head.target is None:  # No other route reads so much.
                return
            if self.size > self.service.settings.max_body_bytes:
                self.refusal = too_large(self.service.settings)
                return
            try:
                self.hold_body(self.size, of=max(self.size, self.head.length or 0))
            except HttpError as error:
                self.refusal = error.with_traceback(None)
        if self.pieces is None:
            self.pieces = []
        self.pieces.append(piece)

    def end_body(self) -> None:
        self.body, self.pieces, self.complete = b"".join(self.pieces or ()), None, True

    def hold_body(self, size: int, *, of: int) -> None:
        self.holds = True
        self.service.bodies.hold(self, size, of=of)

    def hold_answer(self, call: Call) -> None:
        self.holds, self.answer_bytes = True, call.answer_bytes(self.service.settings)
        self.service.answers.hold(self, self.answer_bytes, of=self.answer_bytes)

    def reserve_answer(self, call: Call) -> None:
        """Hold the answer's bytes, unless it and the body are both too small to count."""
        if self.holds or call.info.rows * call.model.most_row_bytes > self.service.small_answer:
            self.hold_answer(call)

    def spawn(self, steps: Coroutine[Any, Any, None]) -> None:
        """Go on in a task. If that fails, the request is refused."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.refuse(error)

        self.task = self.loop.create_task(steps)
        self.task.add_done_callback(ended)

    def refuse(self, error: Exception) -> None:
        refusal, head = as_http_error(error), self.head
        if isinstance(error, DeviceLostError):
            self.service.state.lose_device(str(error))
        elif refusal.status == 500:
            log_failure("request failed", error, request_id=self.id.decode("latin-1"))
        # The frames that it passed through hold the request's rows, and a cycle would keep them.
        error.__traceback__ = None
        if head.path == "/" and b"text/html" in head.headers.get(b"accept", b""):
            # A browser cannot send a key until it has the page, which holds no data.
            return self.answer(refusal.status, PAGE, [*PAGE_HEADERS, *refusal.headers])
        said = head.target.route.word_error(refusal) if head.target else str(refusal)
        body = msgspec.json.encode({"error": said})
        return self.answer(refusal.status, body, [JSON, *refusal.headers])

    def answer(self, status: int, body: bytes, headers: list[Header]) -> None:
        if not self.ended:
            self._count(status)
            self.send(status, body, headers)

    def send(self, status: int, body: bytes, headers: list[Header]) -> None:
        """Answer a request that has been counted."""
        self.ended = True
        self.job = self.task = None
        if self.holds:
            self.body, self.pieces = b"", None
            self.service.bodies.release(self)
        self.respond(status, body, headers, self.id)

    def close(self) -> None:
        """The answer has been sent, or the client has gone."""
        if not self.ended:
            self.ended = True
            if self.task:
                self.task.cancel()
            if self.job:
                self.job.withdraw_one()
            self.job = None
            self._count(_CLIENT_GONE)
        if self.holds:
            self.service.bodies.release(self)
            self.service.answers.release(self)

    def _count(self, status: int) -> None:
        target, model = self.head.target, self.model_name
        if not model and target and target.name in self.service.state.repository.entries:
            model = target.name
        if target or self.refusal:
            self.service.count(model, status, [self])
