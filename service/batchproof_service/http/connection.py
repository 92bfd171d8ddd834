"""uvicorn's HTTP protocol, with a shorter way to and from the app for small predictions.

uvicorn is built to stream: it has flow control for each request, checks each header that is sent,
and writes an answer's head and body apart. A prediction that arrives in one read needs none of
that. The parser, the app, and the handling of every other request are uvicorn's own.
"""

import asyncio
import math
import re
import time
from typing import Any

import httptools
from starlette.types import Message
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from batchproof_service.http.body import ARRIVED

_PREDICTION = re.compile(rb"/v[12]/models/[\w./-]+(?::predict|/infer)")


class Connection(HttpToolsProtocol):
    cycle: Any
    _body: bytes | None = None  # of a prediction that has not been handed on yet
    idle_since: float  # The server closes idle connections in one sweep, not by a timer each.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.idle_since = time.monotonic()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        if self._body is not None and not self.transport.is_closing():
            self._stream()
        busy = self.cycle is not None and not self.cycle.response_complete
        self.idle_since = math.inf if busy else time.monotonic()

    def _parse(self, data: bytes) -> bytes:
        """Returns what has to be parsed again.

        Java's client and `curl --http2` offer an upgrade to HTTP/2, at which the parser skips the
        body. The offer is declined by reading the request again without it.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            fields = [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
            if len(fields) == len(self.headers):  # CONNECT, which no header withdraws
                raise httptools.HttpParserError from None
            version = self.parser.get_http_version().encode()
            line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([line, *fields, b"", data[offer.args[0] :]])
        return b""

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        if (
            (self.cycle is None or self.cycle.response_complete)
            and not (self.expect_100_continue or self.flow.write_paused)
            and _PREDICTION.fullmatch(self.url)
            and self.parser.get_method() == b"POST"
            and self.parser.get_http_version() == "1.1"
        ):
            self._body = b""
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._body == b"":
            self._body = body
            return
        if self._body is not None:
            self._stream()
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._body is None:
            if not self.parser.should_upgrade():
                super().on_message_complete()
            return
        self.scope["method"], self.scope["path"] = "POST", self.url.decode()
        keep_alive = self.parser.should_keep_alive() and time.monotonic() < self.deadline
        self.cycle, self._body = _Exchange(self, self._body, keep_alive), None
        self.cycle.task = self.loop.create_task(self.cycle.run(self.scope))
        self.tasks.add(self.cycle.task)

    def _stream(self) -> None:
        """The body comes in pieces, which the app must time and count: hand it to uvicorn."""
        part, self._body = self._body, None
        super().on_headers_complete()
        if part:
            super().on_body(part)


class _Exchange:
    """One whole request and its whole answer, with the attributes of uvicorn's own cycle."""

    disconnected = response_started = response_complete = False
    task: asyncio.Task[None]

    def __init__(self, connection: Connection, body: bytes, keep_alive: bool) -> None:
        self.keep_alive = keep_alive
        self.message_event = asyncio.Event()  # set when the connection is lost
        self._connection = connection
        self._body: bytes | None = body

    async def run(self, scope: Any) -> None:
        connection, scope[ARRIVED] = self._connection, True
        try:
            await connection.app(scope, self._receive, self._send)
        finally:
            connection.tasks.discard(self.task)
            if not (self.keep_alive and self.response_complete):
                connection.transport.close()
            elif connection.pipeline:
                connection.on_response_complete()
            else:
                connection.idle_since = time.monotonic()

    async def _receive(self) -> Message:
        body, self._body = self._body, None
        if body is not None:
            return {"type": "http.request", "body": body}
        await self.message_event.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if "status" in message:
            self._start = message
        elif not self.disconnected:
            pieces = [STATUS_LINE[self._start["status"]]]
            for name, value in (
                self._connection.server_state.default_headers + self._start["headers"]
            ):
                pieces += (name, b": ", value, b"\r\n")
            pieces += (
                b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n",
                message["body"],
            )
            self.response_started = self.response_complete = True
            self._connection.transport.write(b"".join(pieces))
