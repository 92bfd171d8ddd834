"""Traffic reduced to sums, which can be added across time and workers, and hold no row."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import ColumnStats, NormStats
from batchproof.schema.categories import RARE
from batchproof.schema.columns import usual_range
from batchproof.tensors import Array

# By name. "rows" is a count; the rest are described where they are made.
Sums = dict[str, Array]

# One absurd value must not hide, for a whole window, what the other rows are doing.
FARTHEST = 100.0  # standard deviations
# A spread must not turn on one or two values, so for it they count as at most this far out, or as
# far as the reference went.
NEAR = 5.0
# Past this a sum of squares could overflow, so the uncapped sums are NaN: not known.
_SQUARABLE = 1e140


class Powers(NamedTuple):
    total: float
    squares: float

    def mean_and_std(self, count: float) -> tuple[float, float]:
        mean = self.total / count
        return mean, math.sqrt(max(0.0, self.squares / count - mean**2))


class Moments(NamedTuple):
    """One column's sums, of its values in the reference's standard deviations from its mean."""

    present: float  # how many values are not missing
    beyond_cap: float  # how many lay over `FARTHEST` out
    whole: Powers
    capped: Powers  # with each value at most `FARTHEST` out
    near: Powers  # with each at most `NEAR` out, or within the reference's range
    near_distance: float  # the sum of those values' sizes

    @staticmethod
    def of(sums: Array) -> "Moments":
        present, beyond_cap, *powers, near_distance = sums.tolist()
        whole, capped, near = Powers(*powers[:2]), Powers(*powers[2:4]), Powers(*powers[4:])
        return Moments(present, beyond_cap, whole, capped, near, near_distance)


def add(parts: Sequence[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        for name, value in part.items():
            total[name] = total[name] + value if name in total else value
    return total


def column_sums(features: Array, table: Table, stats: Sequence[ColumnStats], kind: str) -> Sums:
    """Under "KIND", each column's moments. Under "KIND N", N's counts, then rare, unseen.

    Under "KIND far", how many of each column's values are out of range or, if it was constant,
    are any other value.
    """
    mean, std, low, high = np.array([(s.mean, s.std or 1.0, s.low, s.high) for s in stats]).T
    ranges = [
        usual_range(column, seen) if seen.std else (seen.low, seen.high)
        for column, seen in zip(table.columns, stats, strict=True)
    ]
    with np.errstate(over="ignore"):
        # In float32, since the same number may have been read in either precision.
        single, (least, most) = features.astype(np.float32), np.array(ranges, np.float32).T
        near = np.minimum((low - mean) / std, -NEAR), np.maximum((high - mean) / std, NEAR)
        sums = {
            kind: _moments((features - mean) / std, *near),
            f"{kind} far": ((single < least) | (single > most)).sum(axis=0),
        }
    places = [index for index, column in enumerate(table.columns) if column.categorical]
    if places:
        values = features[:, places]
        known = np.array([len(table.columns[index].categories) for index in places])
        valid = (values >= 0) & (values < known) & (values == np.rint(values))
        has_rare = [bool(table.columns[i].rare or table.columns[i].unnamed) for i in places]
        rare = (values <= RARE) & has_rare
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
        sums[f"norm {index}"] = _moments(norm.normalised(value))
    return sums


def _moments(standard: Array, low: Array | float = -NEAR, high: Array | float = NEAR) -> Array:
    """[sums, columns], in the order of `Moments`. `low` and `high` bound the near values."""
    missing = np.isnan(standard)
    standard[missing] = 0
    count = len(standard) - missing.sum(axis=0)
    whole = capped = _powers(standard.clip(-FARTHEST, FARTHEST))
    size = np.abs(standard)
    beyond_cap = (size > FARTHEST).sum(axis=0)
    if beyond_cap.any():
        whole = _powers(np.where(size < _SQUARABLE, standard, np.nan))
    near = standard.clip(low, high)
    return np.stack([count, beyond_cap, *whole, *capped, *_powers(near), np.abs(near).sum(axis=0)])


def _powers(values: Array) -> tuple[Array, Array]:
    return values.sum(axis=0), np.einsum("ij,ij->j", values, values)
