"""Traffic reduced to sums, which can be added across time and workers, and hold no row."""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import ColumnStats, NormStats
from batchproof.schema.categories import RARE
from batchproof.tensors import Array

# By name. "rows" is a count; the rest are described where they are made.
Sums = dict[str, Array]

# One absurd value must not hide, for a whole window, what the other rows are doing.
FARTHEST = 100.0  # standard deviations
# Among the latest rows, which are few, one or two rare values must not look like a change.
_NEAR = 5.0
# Past this a sum of squares could overflow, so the uncapped sums are NaN: not known.
_SQUARABLE = 1e140


def add(parts: Sequence[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total[name] + value if name in total else value
    return total


def column_sums(features: Array, table: Table, stats: Sequence[ColumnStats], kind: str) -> Sums:
    """Under "KIND", each column's moments. Under "KIND N", N's counts, then rare, unseen.

    Under "KIND changed", how many of each column's values are not training's lowest, which for a
    column that was constant is its one value.
    """
    mean, std, low = np.array([(seen.mean, seen.std or 1.0, seen.low) for seen in stats]).T
    with np.errstate(over="ignore"):
        # In float32, since the same number may have been read in either precision.
        changed = (features.astype(np.float32) != low.astype(np.float32)) & ~np.isnan(features)
        sums = {kind: _moments((features - mean) / std), f"{kind} changed": changed.sum(axis=0)}
    places = [index for index, column in enumerate(table.columns) if column.categories]
    if places:
        values = features[:, places]
        known = np.array([len(table.columns[index].categories) for index in places])
        valid = (values >= 0) & (values < known) & (values == np.rint(values))
        rare = (values == RARE) & [bool(table.columns[index].rare) for index in places]
        ends = np.cumsum(known + 2)  # All the columns are counted at once, each in its own range.
        codes = np.where(valid, values, known + ~rare) + (ends - known - 2)
        counts = np.bincount(codes[~np.isnan(values)].astype(int), minlength=ends[-1])
        for index, size, end in zip(places, known.tolist(), ends.tolist(), strict=True):
            sums[f"{kind} {index}"] = counts[end - size - 2 : end]
    return sums


def norm_sums(values: Sequence[Array], norms: Sequence[NormStats]) -> Sums:
    """Under "norm N", the moments of each channel that enters it. Under "norm rows", a count."""
    sums = {"norm rows": np.array(len(values[0]))}
    for index, (value, norm) in enumerate(zip(values, norms, strict=True)):
        channels = np.moveaxis(value, 1, -1).reshape(-1, len(norm.mean))
        sums[f"norm {index}"] = _moments(
            (channels - norm.mean) / np.sqrt(np.add(norm.variance, norm.eps))
        )
    return sums


def _moments(standard: Array) -> Array:
    """Eight sums for each column.

    They are the count, sum and sum of squares of the values present, once capped; then how many
    were capped; then the sum and sum of squares with a far tighter cap, and with none.
    """
    missing = np.isnan(standard)
    standard[missing] = 0
    present = len(standard) - missing.sum(axis=0)
    whole = held = _powers(standard.clip(-FARTHEST, FARTHEST))
    size = np.abs(standard)
    capped = (size > FARTHEST).sum(axis=0)
    if capped.any():
        whole = _powers(np.where(size < _SQUARABLE, standard, np.nan))
    return np.stack([present, *held, capped, *_powers(standard.clip(-_NEAR, _NEAR)), *whole])


def _powers(values: Array) -> tuple[Array, Array]:
    return values.sum(axis=0), np.einsum("ij,ij->j", values, values)
