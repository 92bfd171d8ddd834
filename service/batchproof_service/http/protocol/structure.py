"""The shape of a JSON text, measured before anything is built from it.

Decoded JSON takes up to thirty times the memory of its text, in one call that holds the
interpreter. So the text is scanned a block at a time, and a long list is decoded in parts.

A `list[msgspec.Raw]` cannot stand in for this: it makes an object for each item before they can be
counted, and an item may be two bytes long.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchproof.serving import Settings
from batchproof.tensors import Array
from batchproof_service.errors import HttpError

Text = bytes | bytearray | memoryview

_BLOCK = 2**17
_IS_MARK = bytes(code in b'[]{},"' for code in range(256))
_IS_N = bytes(code in b'N"' for code in range(256))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1


class Part(NamedTuple):
    """Neighbouring items of a list, with the commas between them."""

    text: memoryview
    first: int


class LongList:
    """A list in valid JSON, counted and cut into parts. A part over two blocks is a single item."""

    def __init__(self, text: memoryview) -> None:
        if bytes(text[:1]) != b"[":
            raise HttpError(400, "The request is not as expected: its rows are not in an array.")
        self.text, self.parts = text, list[Part]()
        start, first, commas = 1, 0, 0
        for places, steps, depths in _marks(text):
            between = places[(steps == 0) & (depths == 1)]
            # Cutting at a block's first and last comma leaves any item that spans blocks alone.
            for index in sorted({0, len(between) - 1}) if len(between) else ():
                end = int(between[index])
                self.parts.append(Part(text[start:end], first))
                start, first = end + 1, commas + index + 1
            commas += len(between)
        if commas or bytes(text[1:-1]).strip():
            self.parts.append(Part(text[start:-1], first))
        self._count = commas + bool(self.parts)

    def __len__(self) -> int:
        return self._count


def check_depth(text: Text, settings: Settings) -> None:
    if any(depths.max(initial=0) > settings.max_depth for _, _, depths in _marks(text)):
        raise HttpError(400, f"The JSON is nested more than {settings.max_depth} deep.")


def count_values(text: Text) -> int:
    """About how many values the text holds, lists and objects among them."""
    return 1 + sum(int(np.count_nonzero(steps >= 0)) for _, steps, _ in _marks(text))


def count_members(text: Text) -> int:
    return 1 + sum(int(np.count_nonzero((s == 0) & (depths == 1))) for _, s, depths in _marks(text))


def nan_as_null(text: Text) -> bytearray:
    marked = bytearray(text)
    for places, _, _ in _marks(text, _IS_N):
        np.frombuffer(marked, np.uint8)[places] = 0  # No JSON has this byte.
    return marked.replace(b"\0a\0", b"null")


def _marks(text: Text, is_mark: bytes = _IS_MARK) -> Iterator[tuple[Array, Array, Array]]:
    """For each block, its brackets and commas outside strings, or other marks.

    Each has its place in the text, its step (1 opens, -1 closes, 0 is a comma) and the depth after.
    """
    depth, in_string, escaped = 0, False, False
    for start in range(0, len(text), _BLOCK):
        block = bytes(text[start : start + _BLOCK])
        if escaped:
            block = b"_" + block[1:]
        if b"\\" in block:
            block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaped = block.endswith(b"\\")
        places = np.frombuffer(block.translate(is_mark), bool).nonzero()[0]
        codes = np.frombuffer(block, np.uint8)[places]
        if in_string or b'"' in block:
            quotes = codes == ord('"')
            outside = (np.logical_xor.accumulate(quotes) == in_string) & ~quotes
            in_string ^= bool(np.count_nonzero(quotes) % 2)
            places, codes = places[outside], codes[outside]
        steps = _STEP.take(codes)
        depths = steps.cumsum(dtype=np.int32) + depth
        depth = int(depths[-1]) if len(depths) else depth
        yield places + start, steps, depths
