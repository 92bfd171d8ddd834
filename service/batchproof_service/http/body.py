"""Reading and decompressing a request's body, so that no body keeps a smaller one waiting."""

import asyncio
import threading
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import Message, Receive

from batchproof.serving import Settings
from batchproof_service.errors import ClientGoneError, HttpError

T = TypeVar("T")
Headers = Mapping[bytes, bytes]

_SILENCE_SECONDS = 30
# All the bodies that are being read or decoded may hold this many times the limit for one.
_BODIES_AT_ONCE = 4
# Bodies under this size have a thread of their own, and a reserve that larger ones cannot touch.
_MODEST = 2**20
_RESERVE = 64 * _MODEST
_WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}


class BodyReader:
    """It belongs to no event loop, and several threads may use it at once."""

    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_body_bytes
        self._held, self._lock = 0, threading.Lock()
        # One large body at a time, so that only one is ever held decompressed.
        self._large = ThreadPoolExecutor(1, thread_name_prefix="large-bodies")
        self._modest = ThreadPoolExecutor(1, thread_name_prefix="modest-bodies")

    async def read(self, headers: Headers, receive: Receive) -> bytes:
        declared = content_length(headers) or 0
        if declared > self._limit:
            raise self._too_large()
        pieces, size = [], 0
        try:
            while True:
                message = await _next(receive)
                piece = message.get("body", b"")
                if size + len(piece) > self._limit:
                    raise self._too_large()
                pieces.append(piece)
                if not message.get("more_body"):
                    return b"".join(pieces)
                self._hold(len(piece), of=max(declared, size + len(piece)))
                size += len(piece)
        finally:
            self._release(size)

    async def work_on(
        self, headers: Headers, body: bytes, work: Callable[[bytes], T], *, small: int
    ) -> T:
        """`work` on the plain body: at once if that is under `small` bytes, or else in a thread."""
        plain = self._plain(headers, body, _MODEST) if len(body) < _MODEST else None
        if plain is not None and len(plain) < small:
            return work(plain)
        thread = self._large if plain is None else self._modest
        del plain  # A body waits as it was sent, which is what the budget counts.

        def whole() -> T:
            return work(self._plain(headers, body, self._limit) or b"")

        self._hold(len(body), of=len(body))
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, whole)
        finally:
            self._release(len(body))

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._large, function, *arguments)

    def _plain(self, headers: Headers, body: bytes, most: int) -> bytes | None:
        """The body decompressed, or None if that makes over `most` bytes but not over the limit."""
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return body
        if encoding not in _WINDOW_BITS:
            raise HttpError(415, "The body's encoding must be gzip or deflate.")
        stream = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            plain = stream.decompress(body, min(most, self._limit) + 1)
        except zlib.error:
            raise HttpError(400, f"The body is not valid {encoding.decode()}.") from None
        if len(plain) > self._limit:
            raise self._too_large()
        if len(plain) > most:
            return None
        if not stream.eof or stream.unused_data:
            raise HttpError(400, f"The body is not one whole {encoding.decode()} stream.")
        return plain

    def _hold(self, size: int, *, of: int) -> None:
        """Count `size` bytes, of a body that has `of`, against the budget that all bodies share."""
        budget = _BODIES_AT_ONCE * self._limit + (_RESERVE if of < _MODEST else 0)
        with self._lock:
            if self._held + size > budget:
                raise HttpError(
                    503, "Too many large requests are arriving at once. Try again shortly."
                )
            self._held += size

    def _release(self, size: int) -> None:
        with self._lock:
            self._held -= size

    def _too_large(self) -> HttpError:
        return HttpError(
            413, f"The body is over the limit of {self._limit} bytes. Send fewer rows."
        )


def content_length(headers: Headers) -> int | None:
    text = headers.get(b"content-length")
    if text is None:
        return None
    length = as_length(text)
    if length is None:
        raise HttpError(400, "Content-Length must be a number of bytes.")
    return length


def as_length(text: bytes) -> int | None:
    """A header's digits as a number. Only 19 are read, which is already more than any limit."""
    digits = text.strip()
    return int(digits.lstrip(b"0")[:19] or b"0") if digits.isdigit() else None


async def _next(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            message = await receive()
    except TimeoutError:
        raise HttpError(408, "The rest of the body did not arrive.") from None
    if message["type"] != "http.request":
        raise ClientGoneError
    return message
