"""Generated rows, for checks that have no real ones and for probes that must not hold any."""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.bundle.stats import ColumnStats
from batchproof.columns.table_codec import FEATURES, UNSEEN
from batchproof.tensors import Array, Tensors


def tensor_rows(specs: Sequence[TensorSpec], count: int, seed: int = 0) -> Tensors:
    """Normal floats. Integers are 0 or 1, the values most likely to be a valid index or mask."""
    rng = np.random.default_rng(seed)

    def draw(spec: TensorSpec) -> Array:
        shape = (count, *spec.shape)
        floating = np.dtype(spec.dtype).kind == "f"
        return rng.standard_normal(shape) if floating else rng.integers(0, 2, shape)

    return {spec.name: draw(spec).astype(spec.dtype) for spec in specs}


def table_rows(table: Table, stats: Sequence[ColumnStats], count: int, seed: int = 0) -> Tensors:
    """Rows like those that training saw, with some values missing and some unseen."""
    rng = np.random.default_rng(seed)
    features = np.empty((count, len(table.columns)), np.float32)
    for index, (column, seen) in enumerate(zip(table.columns, stats, strict=True)):
        if column.kind == "category":
            features[:, index] = rng.integers(int(UNSEEN), len(column.categories), count)
        else:
            features[:, index] = rng.normal(seen.mean, seen.std, count).clip(seen.low, seen.high)
    features[rng.random(features.shape) < 0.03] = np.nan
    return {FEATURES: features}
