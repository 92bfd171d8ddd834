"""Intervals for a model's metrics, or for the difference between two models' on the same rows.

A resample is a count for each group of rows, which multiplies their weights. So rows are sorted
once, where scikit-learn would sort them for every resample.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from batchproof.tensors import Array
from batchproof_training.evaluation.outcomes import Outcomes

Metrics = Callable[[Array], dict[str, float]]

_SEED = 0
_MOST_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_ROWS_DRAWN = 10**8  # in all resamples together, if that leaves enough of them
_EPSILON = float(np.finfo(np.float64).eps)  # where scikit-learn clips a probability


def difference_intervals(
    ours: Outcomes, theirs: Outcomes, names: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """The middle 95% of ours minus theirs. Both are measured on the same resamples."""
    first, second = reweighted(ours), reweighted(theirs)

    def differences(weights: Array) -> dict[str, float]:
        a, b = first(weights), second(weights)
        return {name: a[name] - b[name] for name in names if name in a and name in b}

    count = min(max(_ROWS_DRAWN // len(ours.actual), _FEWEST_RESAMPLES), _MOST_RESAMPLES)
    return _percentile_intervals(differences, ours, count)


def metric_intervals(outcomes: Outcomes) -> dict[str, tuple[float, float]]:
    return _percentile_intervals(reweighted(outcomes), outcomes, _FEWEST_RESAMPLES)


def _percentile_intervals(
    metrics: Metrics, outcomes: Outcomes, count: int
) -> dict[str, tuple[float, float]]:
    groups = np.arange(len(outcomes.actual)) if outcomes.groups is None else outcomes.groups
    distinct, group_of = np.unique(groups, return_inverse=True)
    size, rng = len(distinct), np.random.default_rng(_SEED)
    drawn: dict[str, list[float]] = {}
    for _ in range(count):
        times = np.bincount(rng.integers(size, size=size), minlength=size)
        weights = outcomes.weights * times[group_of]
        if weights.any():
            for name, value in metrics(weights).items():
                drawn.setdefault(name, []).append(value)
    return {
        name: (float(np.quantile(values, 0.025)), float(np.quantile(values, 0.975)))
        for name, values in drawn.items()
    }


def reweighted(outcomes: Outcomes) -> Metrics:
    """The metrics of `outcomes.score`, as a function of the rows' weights."""
    if not outcomes.classes:
        squares = np.square(outcomes.predicted - outcomes.actual)
        return lambda weights: {"rmse": math.sqrt(np.average(squares, weights=weights))}
    right = outcomes.predicted == outcomes.actual
    if outcomes.probabilities is None:
        return lambda weights: {"accuracy": float(np.average(right, weights=weights))}
    losses = -np.log(outcomes.likelihoods().clip(_EPSILON, 1 - _EPSILON))
    ranked = [(true, np.unique(-p, return_inverse=True)[1]) for true, p in outcomes.rankings()]

    def metrics(weights: Array) -> dict[str, float]:
        found = {
            "accuracy": float(np.average(right, weights=weights)),
            "log_loss": float(np.average(losses, weights=weights)),
        }
        areas = [_areas(true, rank, weights) for true, rank in ranked]
        if known := [area for area in areas if area is not None]:
            found["auc"], found["pr_auc"] = np.mean(known, axis=0).tolist()
        return found

    return metrics


def _areas(true: Array, rank: Array, weights: Array) -> tuple[float, float] | None:
    """AUC and average precision. Rank 0 is the most probable, and rows that tie share a rank."""
    positives, negatives = np.bincount(rank, weights * true), np.bincount(rank, weights * ~true)
    tp, fp = positives.cumsum(), negatives.cumsum()  # true and false positives, down to each rank
    if not tp[-1] or not fp[-1]:
        return None
    auc = np.sum(negatives * (tp - positives / 2)) / (tp[-1] * fp[-1])
    at = positives > 0
    return auc, np.sum(positives[at] * tp[at] / (tp[at] + fp[at])) / tp[-1]
