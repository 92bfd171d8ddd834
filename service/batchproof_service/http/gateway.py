"""The ASGI front, for a server other than `batchproof serve`."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.types import Receive, Scope, Send

from batchproof_service.http.body import SILENCE_SECONDS, SMALL_BYTES, STALLED
from batchproof_service.http.dispatch import Dispatcher
from batchproof_service.http.exchange import Exchange, Service
from batchproof_service.http.protocol.call import Header
from batchproof_service.http.request_head import Head


class Gateway:
    def __init__(self, service: Service) -> None:
        self.service, self.state = service, service.state
        self._dispatcher = Dispatcher(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, loop = self.service, asyncio.get_running_loop()
        if scope["type"] != "http":
            return await service.api(scope, receive, send)
        self.state.start()  # A host that mounts this app gives it no lifespan.
        answer = asyncio.Future[tuple[int, bytes, list[Header], bytes]]()
        head = Head(scope, service.settings, service.key)
        exchange = service.exchange(head, loop, lambda *x: answer.set_result(x))
        watcher = loop.create_task(_feed(exchange, receive, self._dispatcher))
        try:
            either: list[asyncio.Future[Any]] = [answer, watcher]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                return watcher.result()
            with suppress(TimeoutError):  # The server closes a connection that is cut short.
                await _send(send, *answer.result())
        finally:
            watcher.cancel()
            exchange.close()


async def _feed(exchange: Exchange, receive: Receive, dispatcher: Dispatcher) -> None:
    """Read the body and start the exchange. This returns only when the client has gone."""
    while not (exchange.complete or exchange.refusal):
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                message = await receive()
        except TimeoutError:
            exchange.refusal = STALLED
            break
        if message["type"] != "http.request":
            return
        exchange.add(message.pop("body", b""))
        if not message.get("more_body"):
            exchange.end_body()
    dispatcher.start(exchange)
    if exchange.refusal or (await receive())["type"] != "http.disconnect":
        await asyncio.Event().wait()


async def _send(send: Send, status: int, body: bytes, headers: list[Header], id: bytes) -> None:
    """In pieces, so that an answer that is not being read stays here, where it is counted."""
    headers = [*headers, (b"content-length", b"%d" % len(body)), (b"x-request-id", id)]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    for end in range(SMALL_BYTES, len(body) + SMALL_BYTES + 1, SMALL_BYTES):
        piece = body[end - SMALL_BYTES : end]
        # ASGI does not show the system's buffer, which takes more only after a megabyte has gone.
        async with asyncio.timeout(4 * SILENCE_SECONDS):
            await send({"type": "http.response.body", "body": piece, "more_body": end <= len(body)})
