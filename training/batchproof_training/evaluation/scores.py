"""How good a model is on some rows, beside always giving the same answer."""

from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import Score
from batchproof.schema.answers import predicted_classes
from batchproof.tensors import Array

_NEARLY_ALL = 0.95
# A logarithm's last bit depends on the processor, and `stats.json` must not.
_DIGITS = 10


@dataclass(frozen=True)
class Outcomes:
    """What a model answered for some rows, and what was true. Classes are indices."""

    predicted: Array
    actual: Array  # -1 is a class that the model does not have
    weights: Array
    probabilities: Array | None = None  # [rows, classes]; a regression has none
    rare: int | None = None  # of two classes, the one that the model is asked to find
    groups: Array | None = None  # Rows with the same number are not independent.

    @classmethod
    def of(
        cls, outputs: Array, actual: Array, weights: Array, trained_on: Array, table: Table
    ) -> "Outcomes":
        outputs, weights = outputs.astype(np.float64), weights.astype(np.float64)
        if not table.classes:
            return cls(outputs[:, 0], actual, weights)
        predicted = predicted_classes(outputs, table.threshold)
        rare = rarer(trained_on) if len(table.classes) == 2 else None
        if table.threshold:
            rare, _ = table.threshold
        return cls(predicted, actual.astype(int), weights, outputs, rare)

    def rankings(self) -> list[tuple[Array, Array]]:
        """Which rows are of a class, and its probability, for each class that can be ranked.

        That takes a row of the class and a row of another. Of two classes only the rarer counts.
        """
        if self.probabilities is None:
            return []
        present = np.unique(self.actual[self.weights > 0])
        return [
            (self.actual == index, self.probabilities[:, index])
            for index in present
            if len(present) > 1 and index >= 0 and self.rare in (None, index)
        ]

    def evidence(self, rows: Array) -> float:
        """How many independent rows the masked ones are worth (Kish). A group counts once."""
        weights = self.weights[rows]
        if self.groups is not None:
            weights = np.bincount(self.groups[rows], weights)
        return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0

    def likelihoods(self) -> Array:
        """The probability that each row's true class was given."""
        assert self.probabilities is not None
        given = self.probabilities[np.arange(len(self.actual)), self.actual]
        return np.where(self.actual < 0, 0.0, given)


def rarer(actual: Array) -> int:
    """The rarer of two classes, or the second if they are level."""
    return int(np.sum(actual == 1) <= np.sum(actual == 0))


def score(
    part: str, outputs: Array, actual: Array, weights: Array, trained_on: Array, table: Table
) -> Score:
    """Score probabilities [rows, classes] or values [rows, 1] against class indices or values."""
    usual = usual_answer(trained_on, np.ones(len(trained_on)), classify=bool(table.classes))
    return judge(part, Outcomes.of(outputs, actual, weights, trained_on, table), usual)


def usual_answer(target: Array, weights: Array, *, classify: bool) -> float:
    """The commonest class, or the mean."""
    if not classify:
        return _mean(target, weights)
    known = target >= 0
    return int(np.bincount(target[known].astype(int), weights[known], minlength=1).argmax())


def judge(part: str, outcomes: Outcomes, usual: float) -> Score:
    """The baseline always answers with `usual`."""
    predicted, actual, weights = outcomes.predicted, outcomes.actual, outcomes.weights
    if outcomes.probabilities is None:
        value, baseline = (
            float(np.sqrt(_mean(np.square(guess - actual), weights)))
            for guess in (predicted, usual)
        )
        return Score(part, "rmse", value, baseline, len(actual))

    # It takes a second to import, which export and regressions need not pay.
    from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

    value, baseline = (_mean(actual == guess, weights) for guess in (predicted, usual))
    weights = weights if weights.any() else np.ones(len(weights))
    rankings = outcomes.rankings()
    auc, pr_auc = (
        _rounded([metric(*ranking, sample_weight=weights) for ranking in rankings])
        for metric in (roc_auc_score, average_precision_score)
    )
    # Only the true class's probability enters the loss, so any number of classes is as two.
    true = np.ones(len(actual), int)
    loss = log_loss(true, outcomes.likelihoods(), sample_weight=weights, labels=[0, 1])
    return Score(
        part,
        "accuracy",
        value,
        baseline,
        len(actual),
        auc=auc,
        pr_auc=pr_auc,
        log_loss=_rounded([loss]),
        same_answer=_same_answer(outcomes),
    )


def _same_answer(outcomes: Outcomes) -> float | None:
    """The share of rows given one class, if the others are given under half as often as is due."""
    favourite = np.bincount(outcomes.predicted).argmax()
    given, due = (
        _mean(classes == favourite, outcomes.weights)
        for classes in (outcomes.predicted, outcomes.actual)
    )
    return given if given >= _NEARLY_ALL and 1 - given < (1 - due) / 2 else None


def _mean(values: Array, weights: Array) -> float:
    """The few rows that are held out of a small table may all weigh nothing."""
    return float(np.average(values, weights=weights if weights.any() else None))


def _rounded(values: list[float]) -> float | None:
    return round(float(np.mean(values)), _DIGITS) if values else None
