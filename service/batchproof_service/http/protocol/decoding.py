"""JSON as typed values, or a refusal that says what is wrong with it."""

import re
import time
from functools import cache
from typing import Any, TypeVar

import msgspec

from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol.structure import Text, check_depth

S = TypeVar("S", bound=msgspec.Struct)

# The most bytes that are decoded without first counting what they hold.
WHOLE = 2**20
# Even skimming holds the interpreter, for some 3 ms a megabyte. A pause before each long call lets
# the event loop answer what came during the last, so that no request waits for two of them.
_LONG = 16 * WHOLE
_PAUSE_SECONDS = 0.05

_LONE_SURROGATE = re.compile(rb'\\ud[89ab][0-9a-f]{2}[^\\]*"', re.IGNORECASE)
_PLACE = re.compile(r"\(byte (\d+)\)")


def decode(text: bytes, kind: type[S], settings: Settings) -> S:
    if text.count(b"[") + text.count(b"{") > settings.max_depth:
        check_depth(text, settings)
    request: S = decode_as(text, kind)
    return request


def decode_around(text: Text, kind: type[S], bulk: str | None) -> tuple[S, memoryview]:
    """A large object with its field `bulk` emptied, and the text of that field."""
    outline = decode_as(text, _outline(kind))
    fields = {name: raw for name, raw in msgspec.structs.asdict(outline).items() if len(raw)}
    held = memoryview(b"")
    if bulk in fields:
        held, fields[bulk] = memoryview(fields[bulk]), []
    for name, raw in fields.items():
        if len(raw) > WHOLE:
            raise HttpError(413, f"The field {name!r} is over the limit of {WHOLE} bytes.")
    return decode_as(msgspec.json.encode(fields), kind), held


def decode_as(text: Text, kind: Any) -> Any:
    if len(text) > _LONG:
        time.sleep(_PAUSE_SECONDS)
    try:
        return _decoder(kind).decode(text)
    except msgspec.ValidationError as error:
        raise HttpError(400, f"The request is not as expected: {str(error)[:200]}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HttpError(400, f"The body is not valid JSON: {_reason(str(error), text)}.") from None


def _reason(message: str, text: Text) -> str:
    # msgspec takes half a surrogate pair near the end for a body that was cut off.
    if "truncated" in message and _LONE_SURROGATE.search(text[-32:]):
        return "A text has a lone surrogate"
    if (place := _PLACE.search(message)) and text[int(place[1]) :][:3] in (b"NaN", b"Inf"):
        return f"It has no NaN or Infinity {place[0]}. Write a missing value as null"
    return message[:200]


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


@cache
def _outline(kind: type[msgspec.Struct]) -> type[msgspec.Struct]:
    """A struct with the same fields, each left as a view of its text."""
    fields = [(name, msgspec.Raw, msgspec.Raw()) for name in kind.__struct_fields__]
    return msgspec.defstruct(kind.__name__, fields)
