"""How far a number may lie from those that training saw before its answer is called doubtful."""

import math
from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import Column
from batchproof.bundle.stats import ColumnStats
from batchproof.tensors import Array


def usual_bounds(
    columns: Sequence[Column], stats: Sequence[ColumnStats], dtype: str
) -> tuple[Array, Array]:
    """The least and the most that is in range for each column, each as one row."""
    by_name = {seen.name: seen for seen in stats}
    bounds = np.array([_bounds(column, by_name.get(column.name)) for column in columns])
    if dtype == "float32":  # numpy compares faster in one type.
        with np.errstate(over="ignore"):
            bounds = bounds.astype(dtype)
    return bounds[None, :, 0].copy(), bounds[None, :, 1].copy()


def _bounds(column: Column, seen: ColumnStats | None) -> tuple[float, float]:
    """Training's range, and its whole width again on either side.

    Fresh rows pass the old extremes now and then, but seldom by so much. A change of unit does.
    """
    if seen is None or seen.missing == 1 or column.kind != "number" or column.index_into:
        return -math.inf, math.inf
    width = seen.high - seen.low or max(abs(seen.high), 1.0)
    return seen.low - width, seen.high + width
