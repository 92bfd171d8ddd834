"""Measured changes with their standard errors, and the one rule that makes a verdict of them.

A change is *shown* if it is as large as its margin and far larger than chance. It is *ruled out*
if a change of the margin's size would, nine times in ten, have measured larger than it did. With
few rows on either side, it is often neither.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from batchproof.bundle.stats import ColumnStats
from batchproof.tensors import Array
from batchproof_service.models.drift.sums import NEAR, Moments

MEAN_MARGIN = 0.2  # standard deviations
SPREAD_MARGIN = 0.25  # of the spread
SHARE_MARGIN = 0.05  # of the rows
FAR_MARGIN = 0.02  # of the values

# Hundreds of figures are looked at every few seconds, so an alarm needs many standard errors.
_ERRORS_TO_SHOW = 5
_ERRORS_TO_RULE_OUT = 1.28  # the normal distribution's 90th percentile
# Above this kurtosis, a few far values decide a sample's standard deviation.
_HEAVY_TAILS = 6
# A nearly constant column has almost no spread, and a quarter of that is no change to speak of.
_LEAST_MEAN_DEVIATION = 0.4  # standard deviations
# Training counts a category of fewer rows as rare.
_FEWEST_TO_NAME = 5

Verdict = Literal["ok", "drifted", "not judged"]
Figure = Literal["mean", "spread", "share", "missing rate", "far values"]


@dataclass(frozen=True)
class Change:
    figure: Figure
    size: float
    error: float
    margin: float

    @property
    def shown(self) -> bool:
        return self.size >= max(self.margin, _ERRORS_TO_SHOW * self.error)

    @property
    def detectable(self) -> float:
        """The smallest change that is ruled out."""
        return self.size + _ERRORS_TO_RULE_OUT * self.error


def weigh(changes: Sequence[Change]) -> tuple[Verdict, Change]:
    """The verdict, and the change that is furthest from being ruled out."""
    worst = max(changes, key=lambda change: change.detectable / change.margin)
    if any(change.shown for change in changes):
        return "drifted", worst
    return "ok" if worst.detectable <= worst.margin else "not judged", worst


def unit_error(rows: float, reference_rows: float) -> float:
    """The standard error of a difference of two means, for a standard deviation of 1."""
    return math.sqrt(1 / rows + 1 / reference_rows)


def of_share(
    figure: Figure, then: float, now: float, unit: float, margin: float = SHARE_MARGIN
) -> Change:
    """A share of 0 has no variance, so the error is at least that of a share at the margin."""
    variance = max(share * (1 - share) for share in (then, now, margin))
    return Change(figure, abs(now - then), unit * math.sqrt(variance), margin)


def distance(then: Array, now: Array) -> float:
    """The share of rows that would have to change category."""
    return float(np.abs(now - then).sum() / 2)


def of_categories(
    then: Array, now: Array, unit: float, reference_rows: float, *, decisions: bool
) -> list[Change]:
    """The shares end with one for all rare and unseen values together."""
    named, each = then[:-1], []
    for before, after in zip(named.tolist(), now[:-1].tolist(), strict=True):
        # A rare class of the model's `decisions` must not be able to vanish within the margin.
        margin = before if decisions and 0 < before < SHARE_MARGIN else SHARE_MARGIN
        each.append(of_share("share", before, after, unit, margin))
    other = of_share("share", float(then[-1]), float(now[-1]), unit)

    # By chance a share is off by 0.8 standard errors, and half their sum varies by about 0.3.
    by_chance = 0.4 * unit * float(np.sqrt(np.abs(then * (1 - then))).sum())
    summed = Change("share", max(0.0, distance(then, now) - by_chance), 0.3 * unit, SHARE_MARGIN)

    # Categories that were seen just often enough to be named were lucky. In fresh rows, about
    # their share goes to rare and unseen ones (Good and Turing), so an alarm needs that much more.
    lucky = float(named[named < (_FEWEST_TO_NAME + 0.5) / reference_rows].sum())
    widened = [replace(x, error=x.error + lucky / _ERRORS_TO_SHOW) for x in (other, summed)]
    return [*each, *widened]


def of_far_values(share: float, unit: float, margin: float) -> Change:
    """Values unlike any in the reference, which may be too small to have met a rare kind."""
    # The reference's share is 0, so the mean of the two sides' variances is half of this one's.
    variance = max(share * (1 - share) / 2, margin * (1 - margin))
    return Change("far values", share, unit * math.sqrt(variance), margin)


def of_values(seen: ColumnStats, moments: Moments, reference_rows: float) -> list[Change]:
    """The mean and the spread of a column that varied. Each error grows with the wider side."""
    unit = unit_error(moments.present, reference_rows)
    shift, ratio = moments.capped.mean_and_std(moments.present)
    near_shift, near_ratio = moments.near.mean_and_std(moments.present)
    if seen.kurtosis > _HEAVY_TAILS and seen.mean_deviation:
        then, now = seen.mean_deviation / seen.std, moments.near_distance / moments.present
        variance = max(1 - then**2, moments.near.squares / moments.present - now**2)
        scale = max(then, _LEAST_MEAN_DEVIATION)
        size, error = abs(now - then) / scale, unit * math.sqrt(variance) / scale
    else:
        size = abs(near_ratio - 1)
        error = unit * max(1.0, near_ratio) * math.sqrt(max(0.0, seen.kurtosis - 1)) / 2
        if near_ratio > 1:  # A small reference may have missed a tail. This is one value of it.
            error = math.hypot(error, NEAR**2 / 2 / reference_rows)
    return [
        Change("mean", abs(shift), unit * max(1.0, ratio), MEAN_MARGIN),
        # A few far values widen the error above, and must not hide what all the others do.
        Change("mean", abs(near_shift), unit * max(1.0, near_ratio), MEAN_MARGIN),
        Change("spread", size, error, SPREAD_MARGIN),
    ]


def of_layer(shift: float, ratio: float, unit: float, *, measured: bool) -> list[Change]:
    """A layer's channels may all move together, so averaging over them is given no credit."""
    error = unit * max(1.0, ratio)
    # Unless its usual spread was `measured`, dropout in training may be why it is narrower now.
    margin = 2 * SPREAD_MARGIN if ratio < 1 and not measured else SPREAD_MARGIN
    return [
        Change("mean", shift, error, MEAN_MARGIN),
        Change("spread", abs(ratio - 1), error, margin),
    ]
