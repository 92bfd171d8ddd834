"""The front of the service: the key, request ids, and the prediction routes.

Predictions are handled here, ahead of FastAPI, whose routing and middleware would take more time
than everything else in a request. All other routes go on to it.
"""

import asyncio
import hmac
import itertools
import logging
import re
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchproof.runtime.diagnosis import DeviceLostError
from batchproof.tensors import Tensors, count_rows
from batchproof_service.errors import ClientGoneError, HttpError, as_http_error
from batchproof_service.http.body import ARRIVED, BodyReader, Headers
from batchproof_service.http.protocol import embeddings, inference, instances
from batchproof_service.http.protocol.call import JSON, Call, Header, Reply
from batchproof_service.logs import log, log_failure
from batchproof_service.models.served import ServedModel
from batchproof_service.models.state import State
from batchproof_service.page import PAGE, PAGE_HEADERS

T = TypeVar("T")
Parser = Callable[..., Call]

_MODEL = r"/models/([^/]+)(?:/versions/([^/]+))?"
_FORMATS = [
    (re.compile(f"/v1{_MODEL}:predict"), instances.parse),
    (re.compile(f"/v2{_MODEL}/infer"), inference.parse),
]
_OPEN_PATHS = {"/v2/health/live", "/v2/health/ready"}
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
# A larger body or answer is worked on in a thread, so that other requests get their turn.
_LARGE = 2**20
# The same for a body of texts, which take far longer to tokenise than to decode.
_LARGE_TEXT = 2**14
_CLIENT_GONE = 499  # as nginx logs it


class Gateway:
    def __init__(self, state: State, api: ASGIApp, api_key: str | None) -> None:
        self.state = state
        self._api = api
        self._key = api_key.encode() if api_key else None
        self._settings = state.settings
        self._reader = BodyReader(state.settings)
        self._ids = map(f"{secrets.token_hex(4)}-%d".encode().__mod__, itertools.count(1))
        # One at a time: decoded JSON takes many times the memory of its text.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="large-bodies")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id")
        request_id = given if given and _REQUEST_ID.fullmatch(given) else next(self._ids)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = _route(path) if scope["method"] == "POST" and len(path) < 1024 else None
        allowed = self._key is None or path in _OPEN_PATHS or self._has_key(headers)
        if allowed and route is None:
            await self._api(scope, receive, _with_id(send, request_id))
            return

        began, status = time.monotonic(), 200
        name = route[1] if route else ""
        try:
            if route is None or not allowed:
                raise HttpError(401, "Send the server's key, as Authorization: Bearer KEY.")
            parse, _, version = route
            # Where the path names the model, a wrong name is refused before the body is read.
            served = await self.state.repository.find(name, version) if name else None
            body = await self._reader.read(headers, receive, arrived=ARRIVED in scope)
            if served is None:
                name, version = await self._addressee(body, headers)
                served = await self.state.repository.find(name, version)
            large = _LARGE_TEXT if served.manifest.tokenizer else _LARGE
            if len(body) < large and b"content-encoding" not in headers:
                call = parse(body, headers, served, self._settings)
            else:
                call = await self._parse_large(parse, body, headers, headers, served)
            del body
            body, reply_headers = await self._answer(call, served, receive)
            del call  # A slow reader of the answer must not keep the rows in memory.
        except ClientGoneError:
            status = _CLIENT_GONE
        except Exception as error:
            status, body, reply_headers = self._refusal(error, request_id, path)
            if path == "/" and b"text/html" in headers.get(b"accept", b""):
                # A browser cannot send a key until it has the page, which holds no data.
                body, reply_headers = PAGE, [*PAGE_HEADERS, *reply_headers[1:]]

        model = name if name in self.state.repository.entries else ""
        self.state.metrics.count(model, status)
        if status != 200 or self._settings.access_log:
            level = logging.INFO if status == 200 else logging.WARNING
            seconds = round(time.monotonic() - began, 6)
            log(
                "request",
                level,
                request_id=request_id.decode(),
                model=model,
                status=status,
                seconds=seconds,
            )
        if status != _CLIENT_GONE:
            reply_headers += [(b"content-length", b"%d" % len(body)), (b"x-request-id", request_id)]
            await send({"type": "http.response.start", "status": status, "headers": reply_headers})
            await send({"type": "http.response.body", "body": body})

    async def _addressee(self, body: bytes, headers: Headers) -> tuple[str, str | None]:
        if len(body) < _LARGE and b"content-encoding" not in headers:
            return embeddings.addressee(body, self._settings)
        return await self._parse_large(embeddings.addressee, body, headers)

    async def _answer(self, call: Call, model: ServedModel, receive: Receive) -> Reply:
        answer = model.batcher.submit(call.inputs)
        outputs = await (
            _unless_client_leaves(answer, receive) if model.batcher.backlogged else answer
        )
        if count_rows(outputs) * model.output_size < _LARGE // 32:
            return call.reply(outputs)
        return await self._in_thread(call.reply, outputs)

    async def _parse_large(
        self, parse: Callable[..., T], body: bytes, headers: Headers, *arguments: Any
    ) -> T:
        def work() -> T:
            return parse(self._reader.decompress(headers, body), *arguments, self._settings)

        self._reader.hold(len(body))
        try:
            return await self._in_thread(work)
        finally:
            self._reader.hold(-len(body))

    def _in_thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return hmac.compare_digest(token.strip(), self._key or b"") and scheme.lower() == b"bearer"

    def _refusal(
        self, error: Exception, request_id: bytes, path: str
    ) -> tuple[int, bytes, list[Header]]:
        refusal = as_http_error(error)
        if isinstance(error, DeviceLostError):
            self.state.lose_device(str(error))
        elif refusal.status == 500:
            log_failure("request failed", error, request_id=request_id.decode())
        # The frames that it passed through hold the request's rows, and a cycle would keep them.
        error.__traceback__ = None
        said = embeddings.error_object(refusal) if path == embeddings.PATH else str(refusal)
        return refusal.status, msgspec.json.encode({"error": said}), [JSON, *refusal.headers]


@lru_cache(maxsize=256)
def _route(path: str) -> tuple[Parser, str, str | None] | None:
    if path == embeddings.PATH:
        return embeddings.parse, "", None
    for pattern, parse in _FORMATS:
        if match := pattern.fullmatch(path):
            return parse, match[1], match[2]
    return None


async def _unless_client_leaves(answer: asyncio.Future[Tensors], receive: Receive) -> Tensors:
    """Once the body has been read, `receive` returns only when the client has gone."""

    def withdraw(watcher: asyncio.Future[Message]) -> None:
        if not watcher.cancelled() and not answer.done():
            answer.set_exception(ClientGoneError())

    watcher = asyncio.ensure_future(receive())
    watcher.add_done_callback(withdraw)
    try:
        return await answer
    finally:
        watcher.cancel()


def _with_id(send: Send, request_id: bytes) -> Send:
    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
        await send(message)

    return send_with_id
