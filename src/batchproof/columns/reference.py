"""The reference row, against which reasons are given: each column at its usual value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Column
from batchproof.bundle.stats import ColumnStats
from batchproof.columns.cells import UNSEEN
from batchproof.columns.codec import Codec
from batchproof.tensors import Array, Tensors


def reference_row(codec: Codec, stats: Sequence[ColumnStats]) -> Tensors:
    by_name, row = {seen.name: seen for seen in stats}, {}
    for spec in codec.inputs:
        dtype = np.dtype(spec.dtype)
        values = [_usual(column, by_name[column.name], dtype) for column in codec.columns_of(spec)]
        row[spec.name] = np.array(values, dtype).reshape(1, *spec.shape)
    return row


def mix(codec: Codec, rows: Tensors, reference: Tensors, kept: Array) -> Tensors:
    """For each row in turn, a copy for each line of `kept`, which is [copies, columns].

    A copy has the row's value in the columns that it keeps, and the reference's in the others.
    """
    mixed = {}
    for spec in codec.inputs:
        own = kept[:, codec.starts[spec.name] :][:, : spec.size]
        values = rows[spec.name].reshape(-1, 1, spec.size)
        copies = np.where(own, values, reference[spec.name].reshape(spec.size))
        mixed[spec.name] = copies.reshape(-1, *spec.shape)
    return mixed


def _usual(column: Column, seen: ColumnStats, dtype: np.dtype[Any]) -> float:
    floating = dtype.kind == "f"
    if seen.missing == 1 and column.missing and floating:
        return math.nan
    if column.kind == "number":
        if floating and not column.index_into:
            return seen.mean
        # The largest int64 rounds up in float64, to a number that does not fit.
        return min(round(seen.mean), np.iinfo(dtype).max if dtype.kind in "iu" else math.inf)
    if not seen.shares:
        return UNSEEN
    commonest = seen.shares.index(max(seen.shares))
    if column.kind == "code":
        return (float if floating else int)(column.categories[commonest])
    return commonest
