"""How good a model is on some rows, beside always giving the same answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from batchproof.bundle.manifest import Label
from batchproof.bundle.stats import Score
from batchproof.schema.answers import predicted_classes
from batchproof.tensors import Array

STANDARD_ERRORS = 2  # A gain or a loss of fewer may be chance.
_FEWEST_ROWS = 5  # Fewer say too little of their own spread.
_NEARLY_ALL = 0.95
# A logarithm's last bit depends on the processor, and `stats.json` must not.
_DIGITS = 10


@dataclass(frozen=True)
class Outcomes:
    """What a model answered for some rows, and what was true. Classes are indices."""

    predicted: Array
    actual: Array  # -1 is a class that the model does not have
    weights: Array
    probabilities: Array | None = None  # [rows, classes]; none if it gives only values or labels
    classes: Sequence[str] = ()
    positive: int | None = None  # of two classes, the one that the model is asked to find
    threshold: float | None = None  # the probability from which that one is predicted
    groups: Array | None = None  # Rows with the same number are not independent.

    @classmethod
    def of(
        cls,
        outputs: Array,
        actual: Array,
        weights: Array,
        classes: Sequence[Label] = (),
        positive: int | None = None,
        threshold: tuple[int, float] | None = None,
    ) -> "Outcomes":
        """From probabilities [rows, classes] and class indices, or values [rows, 1] and values."""
        outputs, weights = outputs.astype(np.float64), weights.astype(np.float64)
        if not weights.any():  # The few rows that are held out of a small table may weigh nothing.
            weights = np.ones(len(weights))
        if not classes:
            return cls(outputs[:, 0], actual, weights)
        return cls(
            predicted_classes(outputs, threshold),
            actual.astype(int),
            weights,
            outputs,
            [str(label) for label in classes],
            positive_class(len(classes), threshold[0] if threshold else positive, actual),
            threshold[1] if threshold else None,
        )

    @property
    def positive_name(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    @property
    def weighted(self) -> bool:
        return bool(np.ptp(self.weights))

    @property
    def grouped(self) -> bool:
        return self.groups is not None and len(np.unique(self.groups)) < len(self.groups)

    @property
    def one_class(self) -> bool:
        return len(np.unique(self.actual[self.weights > 0])) == 1

    def mean(self, values: Array) -> float:
        """Of one value for each row."""
        return float(np.average(values, weights=self.weights))

    def rankings(self) -> list[tuple[Array, Array]]:
        """Which rows are of a class, and its probability, for each class that can be ranked.

        That takes a row of the class and a row of another. Of two classes only the positive counts.
        """
        if self.probabilities is None:
            return []
        present = np.unique(self.actual[self.weights > 0])
        return [
            (self.actual == index, self.probabilities[:, index])
            for index in present
            if len(present) > 1 and index >= 0 and self.positive in (None, index)
        ]

    def effective_rows(self, rows: Array) -> float:
        """How many independent rows the masked ones are worth (Kish). A group counts once."""
        weights = self.weights[rows]
        if self.groups is not None:
            weights = np.bincount(self.groups[rows], weights)
        return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0

    def clear_sign(self, gains: Array) -> int:
        """The sign of the rows' mean gain, or 0 if chance could have given it."""
        if round(self.effective_rows(self.weights > 0)) < _FEWEST_ROWS:
            return 0
        gain = self.mean(gains)
        errors = (gains - gain) * self.weights / self.weights.sum()
        if self.groups is not None:
            errors = np.bincount(self.groups, errors)
        standard_error = np.sqrt(np.sum(np.square(errors)))
        return int(np.sign(gain)) if abs(gain) > STANDARD_ERRORS * standard_error else 0

    def likelihoods(self) -> Array:
        """The probability that each row's true class was given."""
        assert self.probabilities is not None
        given = self.probabilities[np.arange(len(self.actual)), self.actual]
        return np.where(self.actual < 0, 0.0, given)


def positive_class(classes: int, named: int | None, actual: Array) -> int | None:
    """Of two classes, the one that the user named, or else the rarer, or the second if level."""
    if classes != 2:
        return None
    if named is not None:
        return named
    return 1 if np.sum(actual == 1) <= np.sum(actual == 0) else 0


def baseline_answer(outcomes: Outcomes) -> float:
    """The best one answer for all of these rows: their commonest class, or their mean."""
    if not outcomes.classes:
        return outcomes.mean(outcomes.actual)
    known = outcomes.actual >= 0
    return int(np.bincount(outcomes.actual[known], outcomes.weights[known], minlength=1).argmax())


def score(part: str, outcomes: Outcomes) -> Score:
    predicted, actual, weights = outcomes.predicted, outcomes.actual, outcomes.weights
    usual = baseline_answer(outcomes)
    if not outcomes.classes:
        rmse = math.sqrt(outcomes.mean(np.square(predicted - actual)))
        baseline = math.sqrt(outcomes.mean(np.square(usual - actual)))
        return Score(part, "rmse", rmse, baseline, len(actual))

    value, baseline = outcomes.mean(actual == predicted), outcomes.mean(actual == usual)
    labels = Score(
        part, "accuracy", value, baseline, len(actual), same_answer=_same_answer(outcomes)
    )
    if outcomes.probabilities is None:
        return labels

    # It takes a second to import, which export and regressions need not pay.
    from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

    rankings = outcomes.rankings()
    auc = _rounded_mean([roc_auc_score(true, p, sample_weight=weights) for true, p in rankings])
    pr_auc = _rounded_mean(
        [average_precision_score(true, p, sample_weight=weights) for true, p in rankings]
    )
    # Only the true class's probability enters the loss, so any number of classes is as two.
    true = np.ones(len(actual), int)
    loss = log_loss(true, outcomes.likelihoods(), sample_weight=weights, labels=[0, 1])
    return replace(
        labels,
        auc=auc,
        pr_auc=pr_auc,
        log_loss=_rounded_mean([loss]),
        positive=outcomes.positive_name,
    )


def _same_answer(outcomes: Outcomes) -> float | None:
    """The share of rows given one class, if the others get under half of their true share."""
    favourite = np.bincount(outcomes.predicted, outcomes.weights).argmax()
    given = outcomes.mean(outcomes.predicted == favourite)
    true_share = outcomes.mean(outcomes.actual == favourite)
    return given if given >= _NEARLY_ALL and 1 - given < (1 - true_share) / 2 else None


def _rounded_mean(values: list[float]) -> float | None:
    return round(float(np.mean(values)), _DIGITS) if values else None
