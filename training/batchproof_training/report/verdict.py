"""Whether a model is good, in the sentences that open its report."""

import math
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import Score
from batchproof.tensors import Array
from batchproof_training.evaluation.scores import Outcomes
from batchproof_training.report.charts import figure, percent

_STANDARD_ERRORS = 2  # A gain below this many may be chance.
_FEWEST_ROWS = 5  # Fewer say too little of their own spread.
_UNPROVEN = "These rows do not show that the model is better than guessing."


@dataclass(frozen=True)
class Verdict:
    good: bool
    headline: str
    evidence: str


def verdict(score: Score, outcomes: Outcomes, table: Table) -> Verdict:
    return _of_classes(score, outcomes, table) if table.classes else _of_values(score, outcomes)


def _of_values(score: Score, outcomes: Outcomes) -> Verdict:
    evidence = (
        f"On {score.rows:,} {score.part} rows its typical error (RMSE) is {figure(score.value)}, "
        f"against {figure(score.baseline)} for always answering with the mean."
    )
    actual, weights = outcomes.actual, outcomes.weights
    if score.value >= score.baseline or outcomes.evidence(weights > 0) < _FEWEST_ROWS:
        return Verdict(False, _UNPROVEN, evidence)
    shares = weights / weights.sum()
    gains = np.square(actual - np.sum(shares * actual)) - np.square(actual - outcomes.predicted)
    gain = np.sum(shares * gains)
    errors = shares * (gains - gain)
    errors = errors if outcomes.groups is None else np.bincount(outcomes.groups, errors)
    if gain <= _STANDARD_ERRORS * math.sqrt(np.sum(np.square(errors))):
        return Verdict(False, _UNPROVEN, evidence)
    less = percent(1 - score.value / score.baseline)
    return Verdict(True, f"The model is better than guessing, with {less} less error.", evidence)


def _of_classes(score: Score, outcomes: Outcomes, table: Table) -> Verdict:
    evidence = (
        f"It is right on {percent(score.value)} of {score.rows:,} {score.part} rows, against "
        f"{percent(score.baseline)} for always answering with the commonest class."
    )
    if score.auc is None:
        return Verdict(False, _UNPROVEN, f"They are all of one class. {evidence}")
    wanted = "a class" if outcomes.positive is None else f"“{table.classes[outcomes.positive]}”"
    evidence = (
        f"It ranks a row of {wanted} above a row of another class {percent(score.auc)} of the "
        f"time (AUC), where guessing gives 50%. {evidence}"
    )
    chance = np.mean([_auc_spread(true, outcomes) for true, _ in outcomes.rankings()])
    if score.auc - 0.5 <= _STANDARD_ERRORS * chance:
        return Verdict(False, _UNPROVEN, evidence)
    if score.same_answer is not None:
        headline = (
            "The model ranks rows better than guessing, but predicts one class for "
            f"{percent(score.same_answer)} of them."
        )
        advice = "" if outcomes.positive is None else " Choose a threshold from the cutoffs below."
        return Verdict(False, headline, evidence + advice)
    return Verdict(
        True, f"The model is better than guessing, with an AUC of {score.auc:.3f}.", evidence
    )


def _auc_spread(true: Array, outcomes: Outcomes) -> float:
    """The standard error of a guesser's AUC (Mann-Whitney)."""
    m, n = outcomes.evidence(true), outcomes.evidence(~true)
    return math.sqrt((m + n + 1) / (12 * m * n))
