"""A model's input tensors, back as the values that people know."""

import math
from typing import Any

from batchproof.bundle.manifest import Column
from batchproof.schema.categories import RARE, UNSEEN, stand_in
from batchproof.schema.codec import Codec
from batchproof.tensors import Array, Tensors


def in_words(codec: Codec, inputs: Tensors) -> list[dict[str, Any]]:
    """Each row by column name. Encoding it again gives the same tensors."""
    columns = [_cells(column, codec.values(inputs, i)) for i, column in enumerate(codec.columns)]
    return [dict(zip(codec.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _cells(column: Column, values: Array) -> list[Any]:
    if column.kind in ("category", "text"):
        known = dict(enumerate(column.categories))
        known |= {index: stand_in(index, column) for index in (UNSEEN, RARE)}
        return [None if math.isnan(v) else known.get(v, known[UNSEEN]) for v in values.tolist()]
    if values.dtype.kind != "f":
        return list(values.tolist())
    # numpy prints the fewest digits that give back a float of its size.
    return [None if math.isnan(value) else float(str(value)) for value in values]
