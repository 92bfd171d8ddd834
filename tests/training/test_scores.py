import numpy as np
import pytest
from sklearn import metrics

from batchproof_training.evaluation.bootstrap import reweighted
from batchproof_training.evaluation.outcomes import Outcomes, score


def scored(outputs, actual, weights, classes, **decision):
    return score("test", Outcomes.of(outputs, actual, weights, range(classes), **decision))


def rows(shares, count=400):
    """Honest probabilities with many ties, classes drawn from them, and weights."""
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(shares, 40)[rng.integers(40, size=count)]
    actual = (rng.random((count, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    return probabilities, actual.astype(float), rng.uniform(0, 2, count)


@pytest.mark.parametrize(
    ("shares", "named", "about"), [((4, 1), None, 1), ((1, 4), None, 0), ((4, 1), 0, 0)]
)
def test_two_classes_are_judged_on_the_positive_or_else_the_rarer(shares, named, about):
    p, y, w = rows(shares)
    found = scored(p, y, w, 2, positive=named)
    assert found.metrics() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, p.argmax(axis=1), sample_weight=w),
            "auc": metrics.roc_auc_score(y, p[:, 1], sample_weight=w),
            "pr_auc": metrics.average_precision_score(y == about, p[:, about], sample_weight=w),
            "log_loss": metrics.log_loss(y, p, sample_weight=w),
        }
    )


def test_more_classes_are_each_judged_against_the_rest():
    p, y, w = rows((1, 2, 3))
    found = scored(p, y, w, 3)
    assert found.auc == pytest.approx(
        metrics.roc_auc_score(y, p, multi_class="ovr", sample_weight=w)
    )
    assert found.log_loss == pytest.approx(metrics.log_loss(y, p, sample_weight=w))


def test_absent_and_unknown_classes_do_not_stop_the_score():
    p, w = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]), np.ones(3)
    found = scored(p, np.array([0.0, 1, -1]), w, 3)
    assert (found.value, found.auc) == (pytest.approx(2 / 3), 1)
    alone = scored(p, np.zeros(3), w, 3)
    assert list(alone.metrics()) == ["accuracy", "log_loss"]


def test_one_answer_for_every_row_is_pointed_out_and_a_threshold_cures_it():
    y, w = np.repeat([0.0, 1], [97, 3]), np.ones(100)
    p = np.where(y[:, None], [0.75, 0.25], [0.99, 0.01])
    plain, cut = (scored(p, y, w, 2, threshold=t) for t in (None, (1, 0.25)))
    assert (plain.value, plain.baseline, cut.value) == (0.97, 0.97, 1)
    assert (plain.same_answer, cut.same_answer) == (1, None)


def test_a_regression_is_weighted_and_set_against_the_mean_of_its_own_rows():
    found = scored(np.zeros((3, 1)), np.array([1.0, 7, 90]), np.array([1, 1, 0]), 0)
    assert (found.metrics(), found.baseline) == ({"rmse": 5}, 3)


@pytest.mark.parametrize("shares", [(4, 1), (1, 2, 3)])
def test_the_bootstrap_measures_what_scikit_learn_does(shares):
    p, y, w = rows(shares)
    y[:3], w[5:200] = -1, 0
    outcomes = Outcomes.of(p, y, w, range(len(shares)))
    assert reweighted(outcomes)(w) == pytest.approx(score("test", outcomes).metrics())
