"""The ASGI door: the key, request ids and the prediction routes. All others go on to FastAPI.

Predictions are handled ahead of FastAPI, whose routing and middleware would take more time than
everything else in a request. `connection.py` is a quicker door for small ones, and shares the
methods that do not wait.
"""

import asyncio
import hmac
import itertools
import logging
import re
import secrets
import time

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchproof.runtime.devices import DeviceLostError
from batchproof.tensors import Tensors, count_rows
from batchproof_service.errors import ClientGoneError, HttpError, as_http_error
from batchproof_service.http.body import BodyReader, Headers
from batchproof_service.http.protocol import embeddings
from batchproof_service.http.protocol.call import JSON, Call, Header, Reply
from batchproof_service.http.routes.predictions import Target, find_target
from batchproof_service.logs import log, log_failure
from batchproof_service.models.queue import Job, Outcome
from batchproof_service.models.served import ServedModel
from batchproof_service.models.state import State
from batchproof_service.page import PAGE, PAGE_HEADERS

CLIENT_GONE = 499  # as nginx logs it
# An answer with more values is written in a thread, so that other requests get their turn.
LARGE_ANSWER = 2**15

_OPEN_PATHS = {"/v2/health/live", "/v2/health/ready"}
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")


def small_body(model: ServedModel | None) -> int:
    """A larger one is parsed in a thread. Texts take far longer to tokenise than to decode."""
    return 2**14 if model and model.manifest.tokenizer else 2**20


def is_check(headers: Headers) -> bool:
    """Whether the request only tests the server, and so is left out of drift."""
    return b"x-batchproof-check" in headers and headers[b"x-batchproof-check"].strip() == b"1"


class Gateway:
    def __init__(self, state: State, api: ASGIApp, api_key: str | None) -> None:
        self.state = state
        self._api = api
        self._key = api_key.encode() if api_key else None
        self._settings = state.settings
        self._reader = BodyReader(state.settings)
        self._ids = map(f"{secrets.token_hex(4)}-%d".encode().__mod__, itertools.count(1))

    def request_id(self, headers: Headers) -> bytes:
        given = headers.get(b"x-request-id")
        return given if given and _REQUEST_ID.fullmatch(given) else next(self._ids)

    def admits(self, headers: Headers) -> bool:
        if self._key is None:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return hmac.compare_digest(token.strip(), self._key) and scheme.lower() == b"bearer"

    def refusal(
        self, error: Exception, target: Target | None, request_id: bytes
    ) -> tuple[int, bytes, list[Header]]:
        refusal = as_http_error(error)
        if isinstance(error, DeviceLostError):
            self.state.lose_device(str(error))
        elif refusal.status == 500:
            log_failure("request failed", error, request_id=request_id.decode())
        # The frames that it passed through hold the request's rows, and a cycle would keep them.
        error.__traceback__ = None
        said = target.route.word_error(refusal) if target else str(refusal)
        return refusal.status, msgspec.json.encode({"error": said}), [JSON, *refusal.headers]

    def account(self, model: str, status: int, request_id: bytes, began: float) -> None:
        """`model` is a name from the repository, or empty."""
        self.state.metrics.count(model, status)
        if status != 200 or self._settings.access_log:
            level = logging.INFO if status == 200 else logging.WARNING
            seconds = round(time.monotonic() - began, 6)
            fields = {"request_id": request_id.decode(), "model": model, "status": status}
            log("request", level, **fields, seconds=seconds)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._api(scope, receive, send)
            return
        self.state.start()  # A host that mounts this app gives it no lifespan.
        headers = dict(scope["headers"])
        request_id, path = self.request_id(headers), _own_path(scope)
        target = find_target(path) if scope["method"] == "POST" else None
        allowed = path in _OPEN_PATHS or self.admits(headers)
        if allowed and target is None:
            await self._api(scope, receive, _with_id(send, request_id))
            return

        began, status, name = time.monotonic(), 200, target.name if target else ""
        try:
            if target is None or not allowed:
                raise HttpError(401, "Send the server's key, as Authorization: Bearer KEY.")
            model, call = await self._read(target, headers, receive)
            name = model.name
            body, reply_headers = await self._answer(
                call, model, request_id, receive, check=is_check(headers)
            )
            del call  # A slow reader of the answer must not keep the rows in memory.
        except ClientGoneError:
            status = CLIENT_GONE
        except Exception as error:
            status, body, reply_headers = self.refusal(error, target, request_id)
            if path == "/" and b"text/html" in headers.get(b"accept", b""):
                # A browser cannot send a key until it has the page, which holds no data.
                body, reply_headers = PAGE, [*PAGE_HEADERS, *reply_headers[1:]]

        self.account(
            name if name in self.state.repository.entries else "", status, request_id, began
        )
        if status != CLIENT_GONE:
            reply_headers = [
                *reply_headers,
                (b"content-length", b"%d" % len(body)),
                (b"x-request-id", request_id),
            ]
            await send({"type": "http.response.start", "status": status, "headers": reply_headers})
            await send({"type": "http.response.body", "body": body})

    async def _read(
        self, target: Target, headers: Headers, receive: Receive
    ) -> tuple[ServedModel, Call]:
        find, reader, settings = self.state.repository.find, self._reader, self._settings
        # Where the path names the model, a wrong name is refused before the body is read.
        named = await find(target.name, target.version) if target.name else None
        body = await reader.read(headers, receive)
        model = named or await find(
            *await reader.work_on(
                headers,
                body,
                lambda plain: embeddings.addressee(plain, settings),
                small=small_body(None),
            )
        )
        return model, await reader.work_on(
            headers,
            body,
            lambda plain: target.route.parse(plain, headers, model, settings),
            small=0 if target.route.grows else small_body(model),
        )

    async def _answer(
        self, call: Call, model: ServedModel, request_id: bytes, receive: Receive, *, check: bool
    ) -> Reply:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Outcome] = loop.create_future()

        def settle(outcome: Outcome) -> None:
            if not answer.done():
                answer.set_result(outcome)

        job = Job(call.inputs, request_id, loop, settle, call.real, check)
        model.batcher.submit(job)
        watcher = loop.create_task(_until_gone(receive))
        watcher.add_done_callback(lambda _: settle(ClientGoneError()))
        try:
            outputs = await answer
        finally:
            job.open = False
            watcher.cancel()
        if isinstance(outputs, Exception):
            raise outputs
        return await self._reply(call, outputs, model)

    async def _reply(self, call: Call, outputs: Tensors, model: ServedModel) -> Reply:
        if count_rows(outputs) * model.output_size < LARGE_ANSWER:
            return call.reply(outputs)
        return await self._reader.in_thread(call.reply, outputs)


def _own_path(scope: Scope) -> str:
    """The path without the prefix that the app is mounted at."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path[len(prefix) :] if prefix and path.startswith(f"{prefix}/") else path


async def _until_gone(receive: Receive) -> None:
    """Once the body has been read, `receive` returns only when the client has gone."""
    if (await receive())["type"] != "http.disconnect":
        await asyncio.Event().wait()


def _with_id(send: Send, request_id: bytes) -> Send:
    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
        await send(message)

    return send_with_id
