"""Reading a request's body, within limits."""

import asyncio
import re
import zlib
from collections.abc import Mapping
from typing import TypeVar

import msgspec
import numpy as np
from starlette.types import Message, Receive

from batchproof.serving.settings import Settings
from batchproof_service.errors import ClientGoneError, HttpError

T = TypeVar("T")
Headers = Mapping[bytes, bytes]

# The key of a scope whose whole body is in its first message.
ARRIVED = "batchproof.arrived"

_SILENCE_SECONDS = 30
# All the large bodies that are being read or decoded may hold this many times the limit for one.
_BODIES_AT_ONCE = 4
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}

_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_LONE_SURROGATE = re.compile(rb'\\ud[89ab][0-9a-f]{2}[^\\]*"', re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1


class BodyReader:
    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_body_bytes
        self._held = 0

    async def read(self, headers: Headers, receive: Receive, *, arrived: bool) -> bytes:
        """A body that is known to have `arrived` whole needs no timer."""
        if int(headers.get(b"content-length", 0)) > self._limit:
            raise self._too_large()
        message = await (receive() if arrived else self._next(receive))
        body: bytes = (
            await self._rest(message, receive)
            if message.get("more_body")
            else message.get("body", b"")
        )
        if len(body) > self._limit:
            raise self._too_large()
        return body

    def decompress(self, headers: Headers, body: bytes) -> bytes:
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return body
        if encoding not in _WINDOW_BITS:
            raise HttpError(415, "The body's encoding must be gzip or deflate.")
        stream = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            plain = stream.decompress(body, self._limit + 1)
        except zlib.error:
            raise HttpError(400, f"The body is not valid {encoding.decode()}.") from None
        if len(plain) > self._limit:
            raise self._too_large()
        if not stream.eof or stream.unused_data:
            raise HttpError(400, f"The body is not one whole {encoding.decode()} stream.")
        return plain

    def hold(self, size: int) -> None:
        """Count bytes against the budget that all bodies share. A negative size gives them back."""
        if size > 0 and self._held + size > _BODIES_AT_ONCE * self._limit:
            raise HttpError(503, "Too many large requests are arriving at once. Try again shortly.")
        self._held += size

    async def _rest(self, message: Message, receive: Receive) -> bytes:
        pieces, size = [], 0
        try:
            while True:
                piece = message.get("body", b"")
                if size + len(piece) > self._limit:
                    raise self._too_large()
                self.hold(len(piece))
                size += len(piece)
                pieces.append(piece)
                if not message.get("more_body"):
                    return b"".join(pieces)
                message = await self._next(receive)
        finally:
            self.hold(-size)

    async def _next(self, receive: Receive) -> Message:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise HttpError(408, "The rest of the body did not arrive.") from None
        if message["type"] != "http.request":
            raise ClientGoneError
        return message

    def _too_large(self) -> HttpError:
        return HttpError(
            413, f"The body is over the limit of {self._limit} bytes. Send fewer rows."
        )


def decode_json(text: bytes, decoder: msgspec.json.Decoder[T], settings: Settings) -> T:
    openers = text.count(b"[") + text.count(b"{")
    if openers > settings.max_depth:
        _check_structure(text, settings)
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise HttpError(400, f"The request is not as expected: {str(error)[:200]}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        # msgspec takes half a surrogate pair near the end for a body that was cut off.
        lone = "truncated" in str(error) and _LONE_SURROGATE.search(text[-32:])
        reason = "A text has a lone surrogate" if lone else str(error)[:200]
        raise HttpError(400, f"The body is not valid JSON: {reason}.") from None


def check_row_count(rows: int, settings: Settings) -> None:
    if rows < 1:
        raise HttpError(400, "The request has no rows.")
    if rows > settings.max_rows:
        raise HttpError(413, f"The request has {rows} rows, over the limit of {settings.max_rows}.")


def _check_structure(text: bytes, settings: Settings) -> None:
    """Measure the nesting before anything is built. Brackets inside strings do not count."""
    marks = (_ESCAPE.sub(b"", text) if b"\\" in text else text).translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks.replace(b'""', b""), np.uint8)
    steps = _STEP[codes[~np.logical_xor.accumulate(codes == ord('"'))]]
    # An empty list costs 3 bytes to send and 64 to hold.
    if len(steps) > 2 * (16 * settings.max_rows + 1024):
        raise HttpError(413, "The body has too many lists and objects. Send fewer rows.")
    if steps.cumsum().max(initial=0) > settings.max_depth:
        raise HttpError(400, f"The JSON is nested more than {settings.max_depth} deep.")
