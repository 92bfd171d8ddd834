"""The life of a request, from its head to its answer. Both fronts feed it.

A front makes an `Exchange`, adds the body, starts it, is given one answer, and closes it. A small
prediction for a loaded model takes every step on the event loop, with no task. Anything that would
hold the loop up is awaited in a thread on the way.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from batchproof.runtime.devices import DeviceLostError
from batchproof_service.errors import HttpError, UnavailableError, as_http_error
from batchproof_service.http.body import MODEST, SMALL, Budget, Lanes, inflate, too_large
from batchproof_service.http.head import Head
from batchproof_service.http.protocol.call import JSON, Call, Header
from batchproof_service.http.protocol.decoding import addressee
from batchproof_service.http.protocol.images import decode_images
from batchproof_service.http.protocol.reasons import Explain
from batchproof_service.http.routes.predictions import Target
from batchproof_service.logs import log, log_failure
from batchproof_service.models.queue import Outcome, Run
from batchproof_service.models.served import ServedModel
from batchproof_service.models.state import State
from batchproof_service.page import PAGE, PAGE_HEADERS

Respond = Callable[[int, bytes, list[Header], bytes], None]  # status, body, headers, request id
_Loop = asyncio.AbstractEventLoop

_CLIENT_GONE = 499  # as nginx logs it
# The rows of a larger body are encoded at once: as Python's values they take many times its size.
_PLAIN_BYTES = 2**12
# Texts take far longer to tokenise than to decode, so more than this goes to a thread.
_TEXT_BYTES = 2**14


class Service:
    """What all the exchanges of a process share. `api` has the routes that run no model."""

    def __init__(self, state: State, api: ASGIApp, api_key: str | None) -> None:
        self.state, self.settings, self.api = state, state.settings, api
        self.key = api_key.encode() if api_key else None
        self.ids = map(f"{secrets.token_hex(4)}-%d".encode().__mod__, itertools.count(1))
        self.bodies = Budget(4 * self.settings.max_body_bytes, "requests are arriving")
        self.answers = Budget(self.settings.max_answer_bytes, "answers are being sent")
        self.lanes = Lanes()
        self.small_body = min(SMALL, self.settings.max_body_bytes)
        self.small_answer = min(SMALL, self.settings.max_answer_bytes)


class Exchange:
    size = 0  # of the body so far
    started = complete = False  # `complete` is the front's to set, once it has added the body
    _answered = _holds = False
    _model = ""
    _began = 0.0
    _answer_bytes = 0
    _call: Call | None = None
    _task: asyncio.Task[None] | None = None

    def __init__(
        self, service: Service, head: Head, id: bytes | None, loop: _Loop, respond: Respond
    ) -> None:
        self._service, self.head, self._loop, self._respond = service, head, loop, respond
        self._id = id or next(service.ids)
        self._pieces: list[bytes] = []
        self.refusal = head.refusal  # With one, it may be started before its body is complete.

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        if self.size > self._service.small_body:
            if self.refusal or self.head.target is None:  # No other route reads so much.
                return
            try:
                self._hold_body(self.size, max(self.size, self.head.length or 0))
            except HttpError as error:
                self.refusal = error.with_traceback(None)
        self._pieces.append(piece)

    def start(self) -> None:
        self.started, self._began, target = True, time.monotonic(), self.head.target
        body, self._pieces = b"".join(self._pieces), []
        if self.refusal:
            return self._refuse(self.refusal)
        if target is None:
            return self._spawn(self._ask_api(body))
        model = self._service.state.repository.serving(target.name, target.version)
        if model is None or self.head.encoding or not _is_quick(target, model, body):
            return self._spawn(self._prepare(target, body))
        try:
            return self._submit(self._decode(target, model, target.version, body))
        except Exception as error:
            return self._refuse(error)

    def close(self) -> None:
        """The answer has been sent, or the client has gone."""
        if not self._answered:
            self._answered = True
            if self._task:
                self._task.cancel()
            if self._call:
                self._call.open = False
            self._account(_CLIENT_GONE)
        if self._holds:
            self._service.bodies.release(self)
            self._service.answers.release(self)

    async def _prepare(self, target: Target, body: bytes) -> None:
        """What `start` does, for a request that has to wait for something."""
        service, lanes = self._service, self._service.lanes
        if encoding := self.head.encoding:
            most = service.settings.max_body_bytes
            plain = inflate(body, encoding, min(MODEST, most)) if len(body) < MODEST else None
            if plain is None:
                plain = await lanes.run("inflate", len(body), inflate, body, encoding, most)
            if plain is None:
                raise too_large(service.settings)
            self._hold_body(len(body := plain), len(body))
        name, version = target.name, target.version
        if not name and len(body) < MODEST:
            name, version = addressee(body, service.settings)
        elif not name:
            name, version = await lanes.run("body", len(body), addressee, body, service.settings)
        model = await service.state.repository.find(name, version)
        if _is_quick(target, model, body):
            call = self._decode(target, model, version, body)
        else:
            call = await lanes.run("body", len(body), self._decode, target, model, version, body)
        if call.has_files:
            await self._decode_files(call, len(body))
        if isinstance(call, Explain):
            self._hold_answer(call)
            await lanes.run("reasons", self._answer_bytes, self._explain, call)
        self._submit(call)

    def _decode(self, target: Target, model: ServedModel, pin: str | None, body: bytes) -> Call:
        """`pin` is the version that the request names, if any."""
        self._model = model.name
        call = target.route.parse(body, self.head.headers, model, self._service.settings)
        call.asked.request_id = self._id.decode(errors="backslashreplace")
        call.asked.check = self.head.check
        if pin is not None:
            current = self._service.state.repository.serving(model.name, None)
            call.asked.in_service = current is not None and current.version == model.version
        if (len(body) > _PLAIN_BYTES or model.manifest.length) and not call.has_files:
            call.tensors()
        return call

    async def _decode_files(self, call: Call, body_bytes: int) -> None:
        """Their pixels count as part of the body, from before they exist."""
        size = body_bytes + call.asked.rows * call.model.manifest.inputs[0].row_bytes
        self._holds = True
        self._service.bodies.hold(self, size, of=size)
        in_lane = partial(self._service.lanes.run, "images", body_bytes // call.asked.rows)
        await decode_images(call, in_lane, self._check_wait)

    def _explain(self, call: Explain) -> None:
        self._check_wait()
        call.explain()

    def _check_wait(self) -> None:
        if time.monotonic() - self._began > self._service.settings.max_queue_seconds:
            raise UnavailableError("The request waited too long in the queue.")

    def _submit(self, call: Call) -> None:
        if self._holds or call.asked.rows * call.model.most_row_bytes > self._service.small_answer:
            self._hold_answer(call)
        call.loop, call.done = self._loop, self._scored
        self._call = call
        call.model.batcher.submit(call)

    def _scored(self, outcome: Outcome) -> None:
        if self._answered or not self._call:
            return None
        if isinstance(outcome, Exception):
            return self._refuse(outcome)
        if self._answer_bytes >= MODEST:
            return self._spawn(self._write(self._call, *outcome))
        try:
            body, headers = self._call.reply(*outcome)
        except Exception as error:
            return self._refuse(error)
        return self._answer(200, body, headers)

    async def _write(self, call: Call, run: Run, rows: slice) -> None:
        reply = await self._service.lanes.run("answer", self._answer_bytes, call.reply, run, rows)
        self._answer(200, *reply)

    async def _ask_api(self, body: bytes) -> None:
        sent: list[Message] = []
        incoming = asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            sent.append(message)

        await self._service.api(dict(self.head.scope), incoming.get, send)
        headers = [header for header in sent[0]["headers"] if header[0] != b"content-length"]
        self._answer(sent[0]["status"], b"".join(x.get("body", b"") for x in sent), headers)

    def _spawn(self, steps: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._refuse(error)

        self._task = self._loop.create_task(steps)
        self._task.add_done_callback(ended)

    def _hold_body(self, size: int, of: int) -> None:
        if size > self._service.settings.max_body_bytes:
            raise too_large(self._service.settings)
        self._holds = True
        self._service.bodies.hold(self, size, of=of)

    def _hold_answer(self, call: Call) -> None:
        self._holds, self._answer_bytes = True, call.answer_bytes(self._service.settings)
        self._service.answers.hold(self, self._answer_bytes, of=self._answer_bytes)

    def _refuse(self, error: Exception) -> None:
        refusal, head = as_http_error(error), self.head
        if isinstance(error, DeviceLostError):
            self._service.state.lose_device(str(error))
        elif refusal.status == 500:
            log_failure("request failed", error, request_id=self._id.decode("latin-1"))
        # The frames that it passed through hold the request's rows, and a cycle would keep them.
        error.__traceback__ = None
        if head.path == "/" and b"text/html" in head.headers.get(b"accept", b""):
            # A browser cannot send a key until it has the page, which holds no data.
            return self._answer(refusal.status, PAGE, [*PAGE_HEADERS, *refusal.headers])
        said = head.target.route.word_error(refusal) if head.target else str(refusal)
        body = msgspec.json.encode({"error": said})
        return self._answer(refusal.status, body, [JSON, *refusal.headers])

    def _answer(self, status: int, body: bytes, headers: list[Header]) -> None:
        if self._answered:
            return
        if self._call:
            self._call.done = None
        self._answered, self._call, self._task = True, None, None
        if self._holds:
            self._service.bodies.release(self)
        self._account(status)
        self._respond(status, body, headers, self._id)

    def _account(self, status: int) -> None:
        service, target = self._service, self.head.target
        if not (target or self.refusal):
            return
        model = self._model
        if not model and target and target.name in service.state.repository.entries:
            model = target.name
        try:
            service.state.metrics.count(model, status)
        except Exception as error:  # With several workers, a first count opens a file.
            log_failure("bookkeeping failed", error)
        if status != 200 or service.settings.access_log:
            log(
                "request",
                logging.INFO if status == 200 else logging.WARNING,
                request_id=self._id.decode(errors="backslashreplace"),
                model=model,
                status=status,
                seconds=round(time.monotonic() - self._began, 6) if self.started else 0.0,
            )


def _is_quick(target: Target, model: ServedModel, body: bytes) -> bool:
    """Whether the event loop may decode this body itself."""
    most = _TEXT_BYTES if model.manifest.tokenizer else MODEST
    return len(body) < most and not (target.route.slow or model.manifest.image)
