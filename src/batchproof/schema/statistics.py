"""What a table's columns held: the reference for drift, and the mould for generated rows."""

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import ColumnStats
from batchproof.tensors import Array


def column_stats(table: Table, features: Array) -> tuple[ColumnStats, ...]:
    stats = []
    for column, values in zip(table.columns, features.T, strict=True):
        present = values[~np.isnan(values)].astype(np.float64)
        missing = 1 - len(present) / len(values)
        if column.categories:
            counts = np.bincount(
                present[present >= 0].astype(int), minlength=len(column.categories)
            )
            stats.append(
                ColumnStats(column.name, missing, shares=tuple((counts / len(values)).tolist()))
            )
        elif not len(present):
            stats.append(ColumnStats(column.name, missing))
        else:
            low, high = float(present.min()), float(present.max())
            mean, std = float(present.mean()), float(present.std()) if low < high else 0.0
            kurtosis = float(np.mean(np.square(np.square((present - mean) / std)))) if std else 0.0
            stats.append(ColumnStats(column.name, missing, mean, std, low, high, kurtosis))
    return tuple(stats)
