"""A classifier's results in detail. Counts are of rows, and shares follow the rows' weights."""

import math
from dataclasses import dataclass

import numpy as np

from batchproof.tensors import Array
from batchproof_training.evaluation.outcomes import Outcomes

_CUTOFFS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MOST_BANDS = 10
_FEW_ROWS = 30  # Fewer show chance, and little of the model.
_Z = 1.959964  # standard errors in half of a 95% interval


@dataclass(frozen=True)
class Share:
    """`count` of `rows`, and Wilson's 95% interval for the share."""

    count: int
    rows: int
    value: float
    low: float
    high: float
    effective_rows: float  # how many independent rows they are worth

    @property
    def few(self) -> bool:
        return round(self.effective_rows) < _FEW_ROWS


@dataclass(frozen=True)
class Detection:
    """How well the rows predicted to be of a class match its true rows. None is of no rows."""

    actual: int
    predicted: int
    precision: Share | None
    recall: Share | None
    false_alarms: Share | None  # of the other rows, those that were predicted


@dataclass(frozen=True)
class Band:
    """The mean probability that some rows were given, and the share of them that came true."""

    stated: float
    observed: Share


def by_class(outcomes: Outcomes, classes: int) -> list[Detection]:
    return [
        _detection(outcomes.predicted == index, outcomes.actual == index, outcomes)
        for index in range(classes)
    ]


def by_cutoff(outcomes: Outcomes, in_use: float) -> dict[float, Detection]:
    """What each threshold would find of the positive class."""
    assert outcomes.probabilities is not None
    stated = outcomes.probabilities[:, outcomes.positive]
    actual = outcomes.actual == outcomes.positive
    return {
        cutoff: _detection(stated >= cutoff, actual, outcomes)
        for cutoff in sorted({*_CUTOFFS, in_use})
    }


def forecasts(outcomes: Outcomes) -> tuple[Array, Array]:
    """The probability of the positive class, or else of the answer, and whether it came true."""
    assert outcomes.probabilities is not None
    about = outcomes.predicted if outcomes.positive is None else outcomes.positive
    return outcomes.probabilities[np.arange(len(outcomes.actual)), about], outcomes.actual == about


def calibration(outcomes: Outcomes) -> list[Band]:
    """Bands of equal size, from the lowest forecasts to the highest."""
    stated, came_true = forecasts(outcomes)
    count = min(max(len(stated) // _FEW_ROWS, 1), _MOST_BANDS)
    # Rows of one probability share a band, or the file's order would decide how each looks.
    band_of = np.searchsorted(np.sort(stated), stated) * count // len(stated)
    bands = []
    for number in np.unique(band_of):
        rows = band_of == number
        if observed := share_of(came_true, rows, outcomes):
            mean = float(np.average(stated[rows], weights=outcomes.weights[rows]))
            bands.append(Band(mean, observed))
    return bands


def confusion(outcomes: Outcomes, shown: Array) -> Array:
    """Rows by true and predicted class among the `shown`. A last column counts other answers."""
    counts = np.zeros((len(shown), len(shown) + 1), int)
    for row, index in zip(counts, shown, strict=True):
        answers = outcomes.predicted[outcomes.actual == index]
        row[:-1] = (answers[:, None] == shown).sum(axis=0)
        row[-1] = len(answers) - row.sum()
    return counts


def _detection(predicted: Array, actual: Array, outcomes: Outcomes) -> Detection:
    return Detection(
        actual=int(actual.sum()),
        predicted=int(predicted.sum()),
        precision=share_of(actual, predicted, outcomes),
        recall=share_of(predicted, actual, outcomes),
        false_alarms=share_of(predicted, ~actual, outcomes),
    )


def share_of(part: Array, whole: Array, outcomes: Outcomes) -> Share | None:
    """How much of the rows masked by `whole` is in `part`. None if those weigh nothing."""
    if not (n := outcomes.effective_rows(whole)):
        return None
    p = float(np.average(part[whole], weights=outcomes.weights[whole]))
    middle = (n * p + _Z**2 / 2) / (n + _Z**2)
    radius = _Z * math.sqrt(max(n * p * (1 - p), 0) + _Z**2 / 4) / (n + _Z**2)
    low = middle - radius if p > 0 else 0.0
    high = middle + radius if p < 1 else 1.0
    return Share(int((part & whole).sum()), int(whole.sum()), p, low, high, n)
