"""Bodies and answers by their size: how many bytes may be in flight, and which thread has them."""

import asyncio
import threading
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from batchproof.serving import Settings
from batchproof_service.errors import HttpError

T = TypeVar("T")

# This much is not counted. A connection has one request in hand, so it is like a socket's buffer.
SMALL_BYTES = 2**16
# Under this size, bodies and answers have a reserve that larger ones cannot touch.
LARGE_BYTES = 2**20
_RESERVE = 64 * LARGE_BYTES
# The sizes at which work moves to the next thread.
_LANE_BYTES = LARGE_BYTES, 8 * LARGE_BYTES
WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
# How long a client may send nothing of its body, or read nothing of its answer.
SILENCE_SECONDS = 30
STALLED = HttpError(408, "The rest of the body did not arrive.")


class Budget:
    """The bytes that all the requests of a process hold. Several threads may use it at once."""

    def __init__(self, most: int, what: str) -> None:
        self._most, self._what = most, what
        self._held, self._total, self._lock = dict[object, int](), 0, threading.Lock()

    def hold(self, holder: object, size: int, *, of: int) -> None:
        """Count `size` bytes for `holder` in place of those before. It will have `of` in all."""
        with self._lock:
            total = self._total + size - self._held.get(holder, 0)
            limit = self._most + _RESERVE if of < LARGE_BYTES else self._most
            if total > self._total and total > limit:
                raise HttpError(503, f"Too many large {self._what} at once. Try again shortly.")
            self._held[holder], self._total = size, total

    def release(self, holder: object) -> None:
        with self._lock:
            self._total -= self._held.pop(holder, 0)


class Lanes:
    """A thread for each kind of work and order of size, so that nothing waits behind much more."""

    def __init__(self) -> None:
        self._threads = defaultdict[tuple[str, int], ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(1, thread_name_prefix="lane")
        )

    async def run(self, kind: str, size: int, work: Callable[..., T], *arguments: Any) -> T:
        thread = self._threads[kind, bisect_right(_LANE_BYTES, size)]
        return await asyncio.get_running_loop().run_in_executor(thread, work, *arguments)


def inflate(body: bytes, encoding: bytes, most: int) -> bytes | None:
    """The body decompressed, or None if that makes over `most` bytes."""
    stream = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, most + 1)
    except zlib.error:
        raise HttpError(400, f"The body is not valid {encoding.decode()}.") from None
    if len(plain) > most:
        return None
    if not stream.eof or stream.unused_data:
        raise HttpError(400, f"The body is not one whole {encoding.decode()} stream.")
    return plain


def too_large(settings: Settings) -> HttpError:
    limit = settings.max_body_bytes
    return HttpError(413, f"The body is over the limit of {limit} bytes. Send fewer rows.")


def as_length(digits: bytes) -> int | None:
    """A header's digits as a number. Only 19 are read, which is already more than any limit."""
    return int(digits.lstrip(b"0")[:19] or b"0") if digits.isdigit() else None
