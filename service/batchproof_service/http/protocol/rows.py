"""A request's rows: how many it may have, and how a large one's are read a few at a time."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from batchproof.errors import InputError
from batchproof.schema.text_input import Tokens
from batchproof.schema.values import name_key
from batchproof.serving import Settings
from batchproof.tensors import Tensors, count_rows
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol.decoding import AT_ONCE_BYTES, decode_as
from batchproof_service.http.protocol.structure import LongList, count_members, count_values
from batchproof_service.models.served import ServedModel

Rows = list[Any] | LongList

# What a row over `AT_ONCE_BYTES` may hold, beyond what the model takes. The bytes are enough for a
# pair of the longest texts with every character escaped.
_SPARE_VALUES = 2**16
_SPARE_BYTES = 4 * 2**20
_BYTES_A_VALUE = 128
_OBJECT = re.compile(rb"\s*+{")


def check_row_count(rows: int, settings: Settings) -> int:
    if rows < 1:
        raise HttpError(400, "The request has no rows.")
    if rows > settings.max_rows:
        raise HttpError(413, f"The request has {rows} rows, over the limit of {settings.max_rows}.")
    return rows


def as_sent(rows: Rows, settings: Settings) -> list[Any] | None:
    """The rows for the decision log. Those of a large body stay text."""
    if isinstance(rows, list):
        return rows
    return decode_as(rows.text, list[msgspec.Raw]) if settings.decision_log else None


def row_batches(rows: Rows, model: ServedModel, kind: Any) -> Iterator[list[Any]]:
    """Each part of a list, decoded as `kind`."""
    if isinstance(rows, list):
        yield rows
        return
    for text, first in rows.parts:
        if len(text) <= AT_ONCE_BYTES:
            yield decode_as(b"".join((b"[", text, b"]")), kind)
        else:
            yield [decode_row(text, model, first, kind.__args__[0])]


def decode_row(text: memoryview, model: ServedModel, index: int, kind: Any) -> Any:
    """One large row. It is built only if it is near the size of a row of this model."""
    values = _most_values(model)
    most_values, most_bytes = values + _SPARE_VALUES, values * _BYTES_A_VALUE + _SPARE_BYTES

    def fits(row: memoryview) -> bool:
        is_short = bool(model.manifest.image) or len(row) <= most_bytes  # A file has any size.
        return is_short and count_values(row) <= most_values

    if fits(text):
        return decode_as(text, kind)
    if model.scorer.schema.names and count_members(text) <= most_values:
        read = _without_ignored_keys(text, model)
        if read is not None and fits(read):
            return decode_as(read, kind)
    raise HttpError(
        413,
        f"Row {index} is far larger than a row of this model: over {most_values:,} values or "
        f"{most_bytes:,} bytes.",
    )


def encode_batches(
    batches: Iterable[list[Any]], rows: int, encode: Callable[[list[Any]], Tensors]
) -> Tensors:
    """The tensors of `rows` rows, filled batch by batch. An error names its row among them all."""
    whole: Tensors = {}
    done, truncated, unpaired = 0, list[int](), list[int]()
    try:
        for batch in batches:
            part = encode(batch)
            count = count_rows(part)
            if count == rows:
                return part
            if not whole:
                whole = {n: np.empty((rows, *a.shape[1:]), a.dtype) for n, a in part.items()}
            for name, array in part.items():
                whole[name][done : done + count] = array
            if isinstance(part, Tokens):
                truncated += (done + row for row in part.truncated)
                unpaired += (done + row for row in part.unpaired)
            done += count
    except InputError as error:
        raise error.shifted(done) from None
    return Tokens(whole, truncated, unpaired) if truncated or unpaired else whole


def _most_values(model: ServedModel) -> int:
    """The values in the model's longest row, and a bound on the lists that nest them."""
    longest = model.manifest.length.longest if model.manifest.length else 1
    return sum(s.at(longest).size * (1 + len(s.shape)) for s in model.manifest.inputs)


def _without_ignored_keys(text: memoryview, model: ServedModel) -> memoryview | None:
    """An object less its large members that name no column, or None if it is no object."""
    if not _OBJECT.match(text):
        return None
    members = decode_as(text, dict[str, msgspec.Raw])
    read = {name_key(name) for name in (*model.scorer.schema.names, *model.inputs)}
    kept = {
        key: raw
        for key, raw in members.items()
        if len(key) <= AT_ONCE_BYTES and (len(raw) <= _SPARE_VALUES or name_key(key) in read)
    }
    return memoryview(msgspec.json.encode(kept))
