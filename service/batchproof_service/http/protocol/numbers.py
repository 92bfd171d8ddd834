"""JSON lists of plain numbers as float32 arrays, with no Python float for each number.

Nothing is refused here. Whatever is not plain gets None, and is then decoded in the usual way.
"""

from typing import TypeVar

import msgspec
import numpy as np
import simdjson

from batchproof.serving import Settings
from batchproof.tensors import Array
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol.decoding import AT_ONCE_BYTES, decode

S = TypeVar("S", bound=msgspec.Struct)

# In a shorter body, numbers are converted sooner together with those of other requests.
FEWEST_BYTES = 2**10


def decode_raw(text: bytes, kind: type[S], settings: Settings) -> S | None:
    """A request whose numbers are left as text, if it is valid and not large."""
    if len(text) > AT_ONCE_BYTES:
        return None
    try:
        return decode(text, kind, None, settings)[0]
    except HttpError:
        return None


def read_numbers(text: msgspec.Raw, width: int) -> Array | None:
    """A flat list as a vector, or a list of lists of `width` numbers as a matrix.

    Each number is rounded to float64 and then to float32, as one that Python has read would be.
    """
    data = bytes(text)
    if not data.startswith(b"["):
        return None
    # simdjson flattens any nesting, so the lists are counted apart.
    inner_lists = len(data) - len(data.replace(b"[", b"")) - 1
    try:
        items = simdjson.Parser().parse(data)
        assert isinstance(items, simdjson.Array)
        numbers = np.frombuffer(items.as_buffer(of_type="d"), np.float64)
        if inner_lists:
            if len(items) != inner_lists or any(len(row) != width for row in items):  # type: ignore[arg-type]
                return None
            numbers = numbers.reshape(inner_lists, width)
        with np.errstate(over="raise", under="ignore"):
            return numbers.astype(np.float32) if numbers.size else None
    # Something other than a number, or one that is too large for simdjson or for float32.
    except (TypeError, ValueError, RuntimeError, FloatingPointError):
        return None
