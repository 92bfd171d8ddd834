"""The front that `batchproof serve` uses: HTTP/1.1 on httptools, as an asyncio protocol.

A connection works on one request at a time. It stops reading while others wait behind that one, or
while the client is not reading, so what it holds is bounded.
"""

import asyncio
import re
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import httptools
import msgspec

from batchproof_service.errors import HttpError
from batchproof_service.http.body import SILENCE_SECONDS, SMALL_BYTES, STALLED
from batchproof_service.http.dispatch import Dispatcher
from batchproof_service.http.exchange import Exchange, Service
from batchproof_service.http.protocol.call import JSON, Header
from batchproof_service.http.request_head import Head

MOST_HEAD_BYTES = 2**16
# Longer than the 60 s for which nginx and most load balancers reuse an idle connection.
IDLE_SECONDS = 75
_SILENCE_SECONDS_AT_STOP = 2

# How many heads are remembered, and how long one of them may be.
_MOST_HEADS, _CACHED_HEAD_BYTES = 1024, 4096
_NOT_CACHED = {b"expect", b"transfer-encoding"}
_OWN_ID = re.compile(rb"\r\n(?i:x-request-id): ([!-~]{1,512})(?=\r\n|\Z)")
_NOT_HTTP = HttpError(400, "This is not a valid HTTP request.")
_HEAD_TOO_LARGE = HttpError(431, f"The URL and headers are over {MOST_HEAD_BYTES} bytes.")
_ONLY_JSON, _JSON_LINE = [JSON], b": ".join(JSON)
_STATUS = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}


class Front:
    """All the connections of one process. They are timed in one sweep, not by a timer each."""

    def __init__(self, service: Service) -> None:
        self.service, self.dispatcher = service, Dispatcher(service)
        self.connections: set[Connection] = set()
        self.heads: dict[object, Head] = {}  # by their text, or the text around their id
        self.sweep()

    def __call__(self) -> "Connection":
        return Connection(self)

    def remember(self, key: object, head: Head) -> None:
        if len(self.heads) >= _MOST_HEADS:
            self.heads.clear()
        self.heads[key] = head

    def sweep(self, *, stopping: bool = False) -> None:
        self.date = formatdate(usegmt=True).encode()
        for connection in [*self.connections]:
            connection.check_timeouts(time.monotonic(), stopping=stopping)

    def abort(self) -> None:
        for connection in [*self.connections]:
            connection.transport.abort()


class Connection(asyncio.Protocol):
    transport: Any

    def __init__(self, front: Front) -> None:
        self._front, self._service, self._loop = front, front.service, asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url, self._head_bytes = b"", 0
        self._headers: dict[bytes, bytes] = {}
        self._arriving: Exchange | None = None  # whose body is being read
        self._exchanges: deque[Exchange] = deque()  # the first is being answered
        self._unread: Exchange | None = None  # whose answer the client is slow to read
        self._last: Exchange | None = None  # after which the client wants the connection closed
        self._reading = self._writing = True
        self._in_request = False  # whether the parser is inside a request
        self._eof = False  # whether the client has finished sending
        self._discarding = False  # whether no further request is taken, so that bytes are dropped
        self._fault: HttpError | None = None  # sent once the requests before it are answered
        self._sent_early = 0  # how many bytes of the next answer have been sent
        self._answers = 0
        # What the last sweeps saw of the connection's progress, and since when.
        self._progress: object = None
        self._since = time.monotonic()

    def _respond(self, status: int, body: bytes, headers: list[Header], request_id: bytes) -> None:
        """Answer the first request, and start the next."""
        exchange = self._exchanges.popleft()
        keep_alive = not (exchange is self._last or self._service.state.draining)
        if not exchange.complete:  # The rest is read and dropped, or the client might miss this.
            self._arriving = None
            # A client that was never asked for its body may or may not send it.
            keep_alive = (
                keep_alive and b"expect" not in exchange.head.headers and status != STALLED.status
            )
        content = b"" if exchange.head.method == "HEAD" else body
        self._write(status, headers, len(body), request_id, content, keep_alive)
        if exchange is self._last and not self._eof:
            self._stop_sending()
        elif not keep_alive:
            self.transport.close()
        elif self._fault and not self._exchanges:
            self._refuse(self._fault)
        if self._writing:
            exchange.close()
        else:
            self._unread = exchange
        if self._exchanges or not self._reading:
            self._loop.call_soon(self._proceed)

    def _write(
        self,
        status: int,
        headers: list[Header],
        size: int,
        id: bytes,
        body: bytes,
        keep_alive: bool,
    ) -> None:
        if self.transport.is_closing():
            return
        head = b"%b%b\r\ncontent-length: %d\r\nx-request-id: %b\r\ndate: %b\r\n%b\r\n" % (
            _STATUS[status][self._sent_early :],
            _JSON_LINE if headers == _ONLY_JSON else b"\r\n".join(map(b": ".join, headers)),
            size,
            id,
            self._front.date,
            b"" if keep_alive else b"connection: close\r\n",
        )
        if size < SMALL_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.writelines([head, body])
        self._answers, self._sent_early = self._answers + 1, 0

    def _stop_sending(self) -> None:
        """Let the client close. Bytes sent to a closed socket reset it, and its answer is lost."""
        self._discarding = True
        with suppress(OSError):  # The client has gone already.
            if not self.transport.is_closing():
                self.transport.write_eof()

    def check_timeouts(self, now: float, *, stopping: bool) -> None:
        """Each limit counts from the last progress: a request or its body came, or bytes left."""
        unsent, first = self._unsent(), next(iter(self._exchanges), None)
        progress = self._answers, unsent, self._in_request, first.size if first else None
        if progress != self._progress or (first and first.started):
            self._progress, self._since = progress, now
        if unsent:
            if now - self._since > (_SILENCE_SECONDS_AT_STOP if stopping else SILENCE_SECONDS):
                self.transport.abort()
        elif first is None:
            if stopping or now - self._since > IDLE_SECONDS:
                self.transport.close()
        elif now - self._since > SILENCE_SECONDS:
            first.refusal = STALLED
            self._proceed()
        elif self._eof:
            self._check_client_is_there()

    def _unsent(self) -> int:
        """While we hold any bytes for the client, also those that the system holds.

        Linux holds megabytes, and takes more only when a third have gone. By our own buffer alone,
        a slow reader would seem to read nothing for minutes.
        """
        unsent: int = self.transport.get_write_buffer_size()
        if unsent and sys.platform == "linux":
            import fcntl
            import termios

            with suppress(OSError, ValueError):  # The socket has just been closed.
                own = self.transport.get_extra_info("socket")
                queued = fcntl.ioctl(own.fileno(), termios.TIOCOUTQ, bytes(4))
                unsent += int.from_bytes(queued, sys.byteorder)
        return unsent

    def _check_client_is_there(self) -> None:
        """A client that has gone looks like one that only stopped sending, until it is sent a byte.

        Every answer starts with the same one. A client that has gone replies to it with a reset.
        """
        if not self._sent_early:
            self._sent_early = 1
            self.transport.write(b"H")
        own = self.transport.get_extra_info("socket")
        if not self.transport.is_closing() and own.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()

    def _proceed(self) -> None:
        """Start the first request if it can start, and read on if there is room."""
        if self.transport.is_closing():
            return
        if self._exchanges and not (first := self._exchanges[0]).started and self._writing:
            if first.complete or first.refusal:
                self._front.dispatcher.start(first)
            elif first.head.headers.pop(b"expect", None) and first.head.version > "1.0":
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        reading = self._writing and len(self._exchanges) < 2
        if self._reading != reading and not (self._eof or self.transport.is_closing()):
            self._reading = reading
            if reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()

    def _refuse(self, fault: HttpError) -> None:
        """For what is not even a request. The whole requests before it are answered first."""
        self._discarding, self._fault = True, fault
        self._drop_arriving()
        if self._exchanges:
            return self._proceed()
        body = msgspec.json.encode({"error": str(fault)})
        self._write(fault.status, [JSON], len(body), b"-", body, keep_alive=False)
        self.transport.close()
        return None

    def _drop_arriving(self) -> None:
        if self._arriving:
            self._arriving = None
            self._exchanges.pop().close()

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport
        self._front.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._front.connections.discard(self)
        while self._exchanges:
            self._exchanges.pop().close()
        if self._unread:
            self._unread.close()
        del self._parser, self._arriving, self._unread, self._last  # They point back here.

    def eof_received(self) -> bool:
        """The requests that came whole are still answered."""
        self._drop_arriving()
        self._eof = True
        if self._exchanges and self._last is None:
            self._last = self._exchanges[-1]
        return bool(self._exchanges)

    def pause_writing(self) -> None:
        self._writing = False

    def resume_writing(self) -> None:
        if self._unread:
            self._unread.close()
        self._writing, self._unread = True, None
        self._proceed()

    def data_received(self, data: bytes) -> None:
        """A client sends the same few heads again and again, so each is parsed once."""
        if self._discarding:
            return None
        if self._in_request or self._exchanges or not self._writing or len(data) > SMALL_BYTES:
            return self._feed(data)
        text, _, body = data.partition(b"\r\n\r\n")
        key: object = text
        head, own_id = self._front.heads.get(text), b""
        if head is None and (found := _OWN_ID.search(text)):
            key, own_id = (text[: found.start()], text[found.end() :]), found[1]
            head = self._front.heads.get(key)
        if head and head.length == len(body):
            id, front = own_id or next(self._service.ids), self._front
            exchange = Exchange(
                self._service, head, id, self._loop, self._respond, head.refusal, body, True
            )
            self._exchanges.append(exchange)
            return front.dispatcher.start(exchange, alone=len(front.connections) == 1)
        self._feed(data)
        if len(self._exchanges) == 1 and not (self._in_request or self._discarding):
            head = self._exchanges[0].head
            cacheable = _NOT_CACHED.isdisjoint(head.headers) and len(text) < _CACHED_HEAD_BYTES
            if cacheable and body and (head.length, head.request_id) == (len(body), own_id):
                self._front.remember(key, head)
        return None

    def _feed(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError as error:
            if not (self._discarding or isinstance(error.__context__, OverflowError)):
                return self._refuse(_NOT_HTTP)
        if self._head_bytes > MOST_HEAD_BYTES and not self._discarding:
            return self._refuse(_HEAD_TOO_LARGE)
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
        if self._discarding:
            raise httptools.HttpParserError  # Nothing else stops the parser.
        self._in_request = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        parser, headers, service = self._parser, self._headers, self._service
        if self._head_bytes > MOST_HEAD_BYTES:  # That counts what came with the head, too.
            self._head_bytes = len(self._url) + sum(len(k) + len(v) for k, v in headers.items())
            if self._head_bytes > MOST_HEAD_BYTES:
                raise OverflowError
        if parser.should_upgrade():
            return
        url = httptools.parse_url(self._url)
        scope = {
            "type": "http",
            "http_version": parser.get_http_version(),
            "method": parser.get_method().decode(),
            "path": unquote((url.path or b"/").decode("latin-1")),
            "query_string": url.query or b"",
            "headers": list(headers.items()),
        }
        head = Head(scope, service.settings, service.key)
        self._arriving = service.exchange(head, self._loop, self._respond)
        self._exchanges.append(self._arriving)
        if not (parser.should_keep_alive() and scope["http_version"] == "1.1"):
            self._last = self._arriving
        self._url, self._headers, self._head_bytes = b"", {}, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._arriving:
            self._arriving.add(body)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        self._in_request, self._discarding = False, self._last is not None
        self._headers.clear()  # A chunked body may end with more.
        if self._arriving:
            self._arriving.end_body()
            self._arriving = None
