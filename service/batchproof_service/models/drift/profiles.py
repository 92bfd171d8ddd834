"""What a column holds, in its own units: in training, and in recent traffic."""

import math
from collections.abc import Sequence

import msgspec

from batchproof.bundle.stats import ColumnStats
from batchproof.tensors import Array
from batchproof_service.models.drift.sums import Moments

OTHER = "(rare or unseen)"
# Below this share of what it was subtracted from, a difference is only rounding.
_ROUNDING = 1e-12


class Numbers(msgspec.Struct, frozen=True):
    """The mean and deviation are None if there is no value, or one too large to add up."""

    mean: float | None
    std: float | None
    missing: float


class Categories(msgspec.Struct, frozen=True):
    """The shares are of all rows, so with `missing` they add up to 1."""

    shares: dict[str, float]
    missing: float


def numbers(seen: ColumnStats, moments: Moments, rows: int) -> tuple[Numbers, Numbers]:
    """Then and now. The sums that were not capped are taken back to the column's units."""
    present, (total, squares) = moments.present, moments.whole
    then = (
        Numbers(seen.mean, seen.std, seen.missing) if seen.missing < 1 else Numbers(None, None, 1.0)
    )
    missing, unit = 1 - present / rows, seen.std or 1.0
    if not present or math.isnan(total):
        return then, Numbers(None, None, missing)
    shift = total / present
    mean, variance = seen.mean + unit * shift, squares / present - shift**2
    return then, Numbers(
        mean if abs(mean) > _ROUNDING * abs(seen.mean) else 0.0,
        unit * math.sqrt(variance) if variance > _ROUNDING * shift**2 else 0.0,
        missing,
    )


def categories(names: Sequence[str], shares: Array, missing: float) -> Categories:
    """`shares` has one for each name, and then one for all other values."""
    *known, other = shares.tolist()
    named = dict(zip(names, known, strict=True))
    if other > _ROUNDING:
        named[OTHER] = named.get(OTHER, 0.0) + other
    return Categories(named, missing)
