"""One row that is typical of many: from the rows themselves, or from their statistics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchproof.bundle.basis import Basis
from batchproof.bundle.manifest import Column
from batchproof.bundle.stats import ColumnStats
from batchproof.schema import TableInput
from batchproof.schema.cells import UNSEEN
from batchproof.tensors import Array, Tensors


def typical_row(schema: TableInput, rows: Tensors) -> Tensors:
    values = [
        _typical_value(column, schema.columns.values(rows, index))
        for index, column in enumerate(schema.table.columns)
    ]
    return _row(schema, values)


def basis_from_stats(schema: TableInput, stats: Sequence[ColumnStats]) -> Basis:
    """For a bundle that holds no reference rows."""
    dtypes = [np.dtype(spec.dtype) for spec, _ in schema.columns.positions]
    values = [
        _value_from_stats(column, seen, dtype)
        for column, seen, dtype in zip(schema.table.columns, stats, dtypes, strict=True)
    ]
    row = _row(schema, values)
    data = "calibration" if schema.table.imported else "training"
    return Basis(f"each number at its mean and each category at its commonest, in {data}", row, row)


def _row(schema: TableInput, values: list[Any]) -> Tensors:
    return {
        spec.name: np.array(values[schema.columns.span(spec)], spec.dtype).reshape(1, *spec.shape)
        for spec in schema.inputs
    }


def _typical_value(column: Column, values: Array) -> Any:
    present = np.sort(values[~np.isnan(values)])
    if not present.size:
        return math.nan
    if column.kind != "number" or column.whole or column.index_into:
        distinct, counts = np.unique(present, return_counts=True)
        return distinct[counts.argmax()]
    # Whole numbers may be codes that the model does not declare, and their mean would be no code.
    if present.dtype.kind != "f" or (present == np.floor(present)).all():
        return present[(len(present) - 1) // 2]
    return mean(present)


def mean(values: Array) -> float:
    """The same on every machine, and of equal values exactly that value."""
    first = float(values[0])
    return first + math.fsum((values.astype(np.float64) - first).tolist()) / len(values)


def _value_from_stats(column: Column, seen: ColumnStats, dtype: np.dtype[Any]) -> float:
    floating = dtype.kind == "f"
    if seen.missing == 1 and column.missing and floating:
        return math.nan
    if column.kind == "number":
        if floating and not (column.index_into or column.whole):
            return seen.mean
        # The largest int64 rounds up in float64, to a number that does not fit.
        return min(round(seen.mean), np.iinfo(dtype).max if dtype.kind in "iu" else math.inf)
    if not seen.shares:
        return UNSEEN
    commonest = seen.shares.index(max(seen.shares))
    if column.kind == "code":
        code = column.categories[commonest]
        return float(code) if floating else int(code)
    return commonest
