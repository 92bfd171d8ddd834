"""JSON as typed values, or a refusal that says what is wrong with it."""

import re
import time
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar

import msgspec

from batchproof.errors import brief
from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol.structure import Text, check_depth, nan_as_null

S = TypeVar("S", bound=msgspec.Struct)

# The most bytes that are decoded without first counting what they hold.
AT_ONCE_BYTES = 2**20
_ROW_IDS_BYTES = 8 * AT_ONCE_BYTES
# Even skimming holds the interpreter, for some 3 ms a megabyte. A pause before each long call lets
# the event loop answer what came during the last, so that no request waits for two of them.
_LONG = 16 * AT_ONCE_BYTES
_PAUSE_SECONDS = 0.05

_LONE_SURROGATE = re.compile(rb'\\ud[89ab][0-9a-f]{2}[^\\]*"', re.IGNORECASE)
_UNKNOWN = re.compile(r"Object contains unknown field `(.*?)`(?: - at `([^`]*)`)?", re.DOTALL)
_PLACE = re.compile(r"\(byte (\d+)\)")


class StrictStruct(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A part of a request. A field that it does not define is refused, and never ignored."""


class _ModelField(msgspec.Struct, gc=False):
    model: str


def requested_model(body: bytes, settings: Settings) -> tuple[str, str | None]:
    """The name and version that a body's `model` gives, as NAME or NAME/versions/V."""
    name, _, version = decode(body, _ModelField, None, settings)[0].model.partition("/versions/")
    return name, version or None


def decode(
    text: bytes, kind: type[S], rows_field: str | None, settings: Settings
) -> tuple[S, memoryview | None]:
    """A request. If it is large, its `rows_field` is left empty, and returned apart as text."""
    if len(text) > AT_ONCE_BYTES:
        check_depth(text, settings)
        return decode_all_but(text, kind, rows_field)
    # `replace` finds a rare byte ten times as quickly as `count` does.
    if len(text) - len(text.replace(b"[", b"").replace(b"{", b"")) > settings.max_depth:
        check_depth(text, settings)
    return decode_as(text, kind), None


def decode_all_but(text: Text, kind: type[S], rows_field: str | None) -> tuple[S, memoryview]:
    """The struct with an empty list for one field, and that field's text."""
    raw_values = msgspec.structs.astuple(decode_as(text, _with_raw_fields(kind)))
    named = zip(kind.__struct_encode_fields__, raw_values, strict=True)
    fields = {name: raw for name, raw in named if len(raw)}
    rows_text = memoryview(b"")
    if rows_field in fields:
        rows_text = memoryview(fields[rows_field])
        fields[rows_field] = []
    for name, raw in fields.items():
        most = _ROW_IDS_BYTES if name == "row_ids" else AT_ONCE_BYTES
        if len(raw) > most:
            raise HttpError(413, f"The field {name!r} is over the limit of {most} bytes.")
    return decode_as(msgspec.json.encode(fields), kind), rows_text


def decode_as(text: Text, kind: Any) -> Any:
    if len(text) > _LONG:
        time.sleep(_PAUSE_SECONDS)
    try:
        return _decoder(kind).decode(text)
    except msgspec.ValidationError as error:
        raise HttpError(400, _unexpected(str(error), kind)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        reason = str(error)[:200]
    place = _PLACE.search(reason)
    found = bytes(text[int(place[1]) : int(place[1]) + 3]) if place else b""
    # Python writes a missing value as NaN, which is not JSON.
    if found == b"NaN" and len(mended := nan_as_null(text)) > len(text):
        return decode_as(mended, kind)
    if found == b"Inf":
        reason = "Infinity is not a number that a model can take"
    # msgspec takes half a surrogate pair near the end for a body that was cut off.
    elif "truncated" in reason and _LONE_SURROGATE.search(text[-32:]):
        reason = "A text has a lone surrogate"
    raise HttpError(400, f"The body is not valid JSON: {reason}.")


def _unexpected(error: str, kind: Any) -> str:
    if not (unknown := _UNKNOWN.fullmatch(error)):
        return f"The request is not as expected: {error[:200]}."
    name, place = unknown[1][:200], unknown[2]
    if place:  # It may be meant for any of the objects inside.
        schemas = msgspec.json.schema_components([kind])[1].values()
        known = sorted({field for schema in schemas for field in schema["properties"]} - {name})
    else:
        known = list(kind.__struct_encode_fields__)
    close = get_close_matches(name.lower(), known, n=1)
    hint = f"Is it {close[0]!r}?" if close else "The fields are described at /docs."
    return (
        f"The request has an unknown field, {brief(name)}{f', in {place}' if place else ''}. {hint}"
    )


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind)


@cache
def _with_raw_fields(kind: type[msgspec.Struct]) -> type[msgspec.Struct]:
    """A struct with the same fields, each left as a view of its text."""
    fields = [(name, msgspec.Raw, msgspec.Raw()) for name in kind.__struct_fields__]
    names = dict(zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True))
    closed = kind.__struct_config__.forbid_unknown_fields
    return msgspec.defstruct(kind.__name__, fields, rename=names, forbid_unknown_fields=closed)
