"""The quick door: HTTP/1.1 on httptools, for uvicorn to run in place of its own protocol.

A connection works on one request at a time. It stops reading while others wait behind that one, or
while the client is not reading, so what it holds is bounded.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from email.utils import formatdate
from http import HTTPStatus
from typing import Any

import httptools
import msgspec

from batchproof_service.http.exchange import HELD_BYTES, Exchange
from batchproof_service.http.gateway import Gateway
from batchproof_service.http.protocol.call import JSON, Header

MOST_HEAD_BYTES = 2**16
# Longer than the 60 s for which nginx and most load balancers reuse an idle connection.
IDLE_SECONDS = 75
# How long a client may read nothing of its answer: as a rule, and once the server is stopping.
STUCK_SECONDS, STUCK_SECONDS_AT_STOP = 30, 2

# How many heads are remembered, and how long one of them may be.
_MOST_HEADS = 1024
_UNUSUAL = {b"expect", b"transfer-encoding", b"x-request-id"}
_STATUS = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}


class Front:
    """All the connections of one process. They are timed in one sweep, not by a timer each."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self.connections: set[Connection] = set()
        self.heads: dict[bytes, tuple[bytes, dict[bytes, bytes], int]] = {}  # URL, headers, length
        self.sweep()

    def __call__(self, **_: Any) -> "Connection":
        return Connection(self)

    def remember(self, head: bytes, exchange: Exchange, length: int) -> None:
        headers = exchange.headers
        plain = exchange.method == b"POST" and exchange.keep_alive and _UNUSUAL.isdisjoint(headers)
        if plain and headers.get(b"content-length") == b"%d" % length and len(head) < _MOST_HEADS:
            if len(self.heads) >= _MOST_HEADS:
                self.heads.clear()
            self.heads[head] = exchange.url, headers, length

    def sweep(self, *, stopping: bool = False) -> None:
        self.date = formatdate(usegmt=True).encode()
        for connection in [*self.connections]:
            connection.inspect(time.monotonic(), stopping=stopping)

    def abort(self) -> None:
        for connection in [*self.connections]:
            connection.transport.abort()


class Connection(asyncio.Protocol):
    transport: Any

    def __init__(self, front: Front) -> None:
        self.gateway, self.loop = front.gateway, asyncio.get_running_loop()
        self._front = front
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._head_bytes = b"", 0
        self._headers: dict[bytes, bytes] = {}
        self._arriving: Exchange | None = None  # whose body is being read
        self._exchanges: deque[Exchange] = deque()  # the first is being answered
        self._reading = self._writing = True
        self._midway = False  # whether the parser is inside a request
        # What the last sweeps saw, and since when: answers sent, and bytes still to be sent.
        self._answers, self._seen, self._since = 0, (0, 0), time.monotonic()

    def respond(
        self, status: int, headers: Sequence[Header], body: bytes, request_id: bytes
    ) -> None:
        """Answer the first request, and start the next."""
        if self.transport.is_closing():
            return
        exchange = self._exchanges.popleft()
        # A client that was never asked for its body may or may not send it.
        unasked = not exchange.complete and b"expect" in exchange.headers
        stay = exchange.keep_alive and not (unasked or self.gateway.state.draining)
        self.transport.write(
            b"%b%b\r\ncontent-length: %d\r\nx-request-id: %b\r\ndate: %b\r\n%b\r\n%b"
            % (
                _STATUS[status],
                b"\r\n".join(map(b": ".join, headers)) or b"content-type: text/plain",
                len(body),
                request_id,
                self._front.date,
                b"" if stay else b"connection: close\r\n",
                b"" if exchange.method == b"HEAD" else body,
            )
        )
        self._answers += 1
        if not exchange.complete:  # The rest is read and dropped, or the client might miss this.
            exchange.pieces, exchange.gone, self._arriving = [], True, None
        if not stay:
            self.transport.close()
        elif self._exchanges or not self._reading:
            self._proceed()

    def want_body(self) -> None:
        if self._exchanges and b"expect" in (headers := self._exchanges[0].headers):
            del headers[b"expect"]
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._proceed()

    def inspect(self, now: float, *, stopping: bool) -> None:
        unsent = self.transport.get_write_buffer_size()
        if self._seen != (self._answers, unsent) or (self._exchanges and not unsent):
            self._seen, self._since = (self._answers, unsent), now
        if unsent:
            if now - self._since > (STUCK_SECONDS_AT_STOP if stopping else STUCK_SECONDS):
                self.transport.abort()
        elif not self._exchanges:
            if stopping or now - self._since > IDLE_SECONDS:
                self.transport.close()
        elif not self._exchanges[0].started:
            self._exchanges[0].start()  # Its body is slow in coming, and the app times that.

    def _proceed(self) -> None:
        """Start the first request if it can start, and read on if there is room."""
        exchanges = self._exchanges
        first = exchanges[0] if exchanges else None
        if first and not first.started and self._writing and not self._is_held(first):
            first.start()
        full = first and (
            len(exchanges) > 1 or (first.buffered > 4 * HELD_BYTES and not first.complete)
        )
        if (
            self._reading != (reading := self._writing and not full)
            and not self.transport.is_closing()
        ):
            self._reading = reading
            self.transport.resume_reading() if reading else self.transport.pause_reading()

    def _is_held(self, exchange: Exchange) -> bool:
        if exchange.complete or b"expect" in exchange.headers:
            return False
        length = exchange.headers.get(b"content-length", b"").strip()
        limit = min(HELD_BYTES, self.gateway.state.settings.max_body_bytes)
        return length.isdigit() and len(length) < 9 and int(length) <= limit

    def _refuse(self, status: int, message: str) -> None:
        """For what is not even a request. Those before it on the connection get no answer."""
        self._abandon()
        self._exchanges.append(Exchange(self, b"GET", b"", {}, keep_alive=False))
        self.respond(status, [JSON], msgspec.json.encode({"error": message}), b"-")

    def _abandon(self) -> None:
        for index, exchange in enumerate(self._exchanges):
            exchange.gone = True
            if not (index or exchange.started or exchange.complete):
                exchange.start()  # so that it is counted
            exchange.notify()
        self._exchanges.clear()

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self._front.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._front.connections.discard(self)
        self._abandon()
        del self._parser, self._arriving  # They point back here.

    def pause_writing(self) -> None:
        self._writing = False

    def resume_writing(self) -> None:
        self._writing = True
        self._proceed()

    def data_received(self, data: bytes) -> None:
        """A client sends the same few heads again and again, so each is parsed once."""
        if self._midway or self._exchanges or not self._writing:
            return self._feed(data)
        head, _, body = data.partition(b"\r\n\r\n")
        known = self._front.heads.get(head)
        if known and known[2] == len(body):
            exchange = Exchange(self, b"POST", known[0], known[1], keep_alive=True)
            exchange.pieces, exchange.buffered, exchange.complete = [body], len(body), True
            self._exchanges.append(exchange)
            return exchange.start()
        self._feed(data)
        if len(self._exchanges) == 1 and not self._midway:
            self._front.remember(head, self._exchanges[0], len(body))
        return None

    def _feed(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserCallbackError:
            self._head_bytes = MOST_HEAD_BYTES + 1
        except httptools.HttpParserError:
            return self._refuse(400, "This is not a valid HTTP request.")
        if self._head_bytes > MOST_HEAD_BYTES:
            return self._refuse(431, f"The URL and headers are over {MOST_HEAD_BYTES} bytes.")
        return self._proceed()

    def _parse(self, data: bytes) -> bytes:
        """Returns what has to be parsed again.

        Java's client and `curl --http2` offer an upgrade to HTTP/2, at which the parser skips the
        body. The offer is declined by reading the request again without it.
        """
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            if self._headers.pop(b"upgrade", None) is None:  # CONNECT, which no header withdraws
                raise httptools.HttpParserError from None
            version = self._parser.get_http_version().encode()
            line = b"%s %s HTTP/%s" % (self._parser.get_method(), self._url, version)
            fields = [b"%s: %s" % field for field in self._headers.items()]
            self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", {}
            return b"\r\n".join([line, *fields, b"", data[offer.args[0] :]])
        return b""

    # What the parser calls.

    def on_message_begin(self) -> None:
        self._midway = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        parser, url, headers = self._parser, self._url, self._headers
        if self._head_bytes > MOST_HEAD_BYTES:  # That counts what came with the head, too.
            self._head_bytes = len(url) + sum(len(k) + len(v) for k, v in headers.items())
            if self._head_bytes > MOST_HEAD_BYTES:
                raise OverflowError
        if not parser.should_upgrade():
            stay = parser.should_keep_alive() and parser.get_http_version() == "1.1"
            self._arriving = Exchange(self, parser.get_method(), url, headers, stay)
            self._exchanges.append(self._arriving)
            self._url, self._headers, self._head_bytes = b"", {}, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if exchange := self._arriving:
            exchange.pieces.append(body)
            exchange.buffered += len(body)
            if exchange.started:
                exchange.notify()

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        self._midway = False
        self._headers.clear()  # A chunked body may end with more.
        if exchange := self._arriving:
            exchange.complete, self._arriving = True, None
            if exchange.started:
                exchange.notify()
