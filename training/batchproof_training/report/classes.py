"""A classifier's results in detail. Counts are of rows, and shares follow the rows' weights."""

from dataclasses import dataclass

import numpy as np

from batchproof.tensors import Array
from batchproof_training.evaluation.scores import Outcomes

_CUTOFFS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MOST_BANDS = 10
_BAND_ROWS = 30  # Fewer would show chance, and little of the model.


@dataclass(frozen=True)
class Detection:
    """How well the rows that were chosen match those that were wanted."""

    rows: int  # that were wanted
    chosen: float | None
    precision: float | None
    recall: float | None
    false_alarms: float | None  # the share of the other rows that were chosen


@dataclass(frozen=True)
class Band:
    """Rows that were given much the same probability."""

    rows: int
    stated: float
    observed: float


def by_class(outcomes: Outcomes, classes: int) -> list[Detection]:
    return [
        _finding(outcomes.predicted == index, outcomes.actual == index, outcomes.weights)
        for index in range(classes)
    ]


def by_cutoff(outcomes: Outcomes, in_use: float) -> dict[float, Detection]:
    """What each threshold would find of the rarer of two classes."""
    assert outcomes.probabilities is not None
    stated, wanted = outcomes.probabilities[:, outcomes.rare], outcomes.actual == outcomes.rare
    return {
        cutoff: _finding(stated >= cutoff, wanted, outcomes.weights)
        for cutoff in sorted({*_CUTOFFS, in_use})
    }


def calibration(outcomes: Outcomes) -> list[Band]:
    """Bands of equal size, by the probability of the rarer of two classes, else of the answer."""
    assert outcomes.probabilities is not None
    rows = np.flatnonzero(outcomes.weights)
    about = outcomes.predicted[rows] if outcomes.rare is None else outcomes.rare
    stated, weights = outcomes.probabilities[rows, about], outcomes.weights[rows]
    true = outcomes.actual[rows] == about
    count = min(max(len(rows) // _BAND_ROWS, 1), _MOST_BANDS)
    # Rows of one probability share a band, or the file's order would decide how each looks.
    band_of = np.searchsorted(np.sort(stated), stated) * count // max(len(rows), 1)
    return [
        Band(
            int(band.sum()),
            float(np.average(stated[band], weights=weights[band])),
            float(np.average(true[band], weights=weights[band])),
        )
        for band in (band_of == number for number in np.unique(band_of))
    ]


def confusion(outcomes: Outcomes, shown: Array) -> Array:
    """Rows by true and predicted class among the `shown`. A last column counts other answers."""
    counts = np.zeros((len(shown), len(shown) + 1), int)
    for row, index in zip(counts, shown, strict=True):
        answers = outcomes.predicted[outcomes.actual == index]
        row[:-1] = (answers[:, None] == shown).sum(axis=0)
        row[-1] = len(answers) - row.sum()
    return counts


def _finding(chosen: Array, wanted: Array, weights: Array) -> Detection:
    def share(part: Array, whole: Array) -> float | None:
        total = weights[whole].sum()
        return float(weights[part & whole].sum() / total) if total else None

    return Detection(
        rows=int(wanted.sum()),
        chosen=share(chosen, np.ones_like(chosen)),
        precision=share(wanted, chosen),
        recall=share(chosen, wanted),
        false_alarms=share(chosen, ~wanted),
    )
