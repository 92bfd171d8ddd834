"""Deciding what has drifted: a change must exceed both a margin and what chance could do."""

import math

import msgspec
import numpy as np

from batchproof.bundle.stats import ColumnStats, NormStats, Stats
from batchproof.tensors import Array
from batchproof_service.models.drift.sums import Sums

FEWEST_ROWS = 50
SHIFT_MARGIN = 0.2  # standard deviations
SPREAD_MARGIN = 1.25  # times
RATE_MARGIN = 0.05  # of the rows
STANDARD_ERRORS = 4


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    flagged: bool
    shift: float | None = None
    spread_ratio: float | None = None
    missing_rate: float | None = None
    unseen_rate: float | None = None
    distance: float | None = None


class Drift(msgspec.Struct, frozen=True):
    rows: int
    columns: list[Finding]
    norms: list[Finding]


def compare(sums: Sums, stats: Stats) -> Drift:
    rows, trained = int(sums.get("rows", 0)), stats.rows or math.inf
    columns = [
        _column(seen, sums["columns"][:, index], sums.get(f"categories {index}"), rows, trained)
        for index, seen in enumerate(stats.columns if rows else ())
    ]
    norms = [
        _norm(norm, sums[f"norm {index}"], int(sums["norm rows"]))
        for index, norm in enumerate(stats.norms if "norm rows" in sums else ())
    ]
    return Drift(rows, columns, norms)


def _column(
    seen: ColumnStats, moments: Array, counts: Array | None, rows: int, trained: float
) -> Finding:
    present, total, squares = moments.tolist()
    missing = 1 - present / rows
    chance = _chance(rows, trained)
    moved = _rate_moved(missing, seen.missing, chance)
    figures: dict[str, float] = {}
    if counts is not None:
        expected = np.array([*seen.shares, max(0.0, 1 - sum(seen.shares) - seen.missing)])
        # Training's shares end with all that it did not keep, so rare and unseen go together.
        shares = np.append(counts[:-2], counts[-2:].sum()) / rows
        figures = {
            "unseen_rate": float(counts[-1] / rows),
            "distance": float(np.abs(shares - expected).sum() / 2),
        }
        # By chance each share is off by 0.8 standard errors, and their sum varies by at most 0.5.
        usual = 0.4 * np.sqrt(expected * (1 - expected)).sum() / STANDARD_ERRORS
        moved |= figures["distance"] > RATE_MARGIN + chance * (usual + 0.3)
        moved |= _rate_moved(shares[-1], expected[-1], chance)
    elif present and seen.std:
        shift = total / present
        ratio = math.sqrt(max(0.0, squares / present - shift**2))
        figures = {"shift": shift, "spread_ratio": ratio}
        chance = _chance(present, max(1, trained * (1 - seen.missing)))
        # A heavy tail makes a sample's spread vary more, and a small sample may miss it altogether.
        slack = SPREAD_MARGIN - 1 + chance * math.sqrt(max(0.0, seen.kurtosis - 1)) / 2
        moved |= present >= FEWEST_ROWS and (
            abs(shift) > SHIFT_MARGIN + chance or not 1 - slack <= ratio <= 1 + slack
        )
    return Finding(seen.name, bool(moved and rows >= FEWEST_ROWS), missing_rate=missing, **figures)


def _norm(norm: NormStats, moments: Array, rows: int) -> Finding:
    """A layer's shift is the RMS of its channels' shifts, and likewise its spread."""
    count, total, squares = moments
    shifts = total / np.maximum(count, 1)
    variance = np.maximum(squares / np.maximum(count, 1) - shifts**2, 0).mean()
    expected = np.divide(norm.variance, np.add(norm.variance, norm.eps)).mean()
    shift, ratio = (
        float(np.sqrt(np.mean(shifts**2))),
        math.sqrt(variance / expected) if expected else 1.0,
    )
    chance = _chance(rows, norm.count or math.inf) / 2  # Averaged over channels, it varies less.
    moved = shift > SHIFT_MARGIN + chance or abs(ratio - 1) > SPREAD_MARGIN - 1 + chance
    return Finding(norm.name, bool(moved and rows >= FEWEST_ROWS), shift, ratio)


def _chance(rows: float, trained: float) -> float:
    """How far chance could move the mean of a value whose standard deviation is 1."""
    return STANDARD_ERRORS * math.sqrt(1 / rows + 1 / trained)


def _rate_moved(rate: float, expected: float, chance: float) -> bool:
    return bool(abs(rate - expected) > RATE_MARGIN + chance * math.sqrt(expected * (1 - expected)))
