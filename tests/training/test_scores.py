import numpy as np
import pytest
from sklearn import metrics

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import Stats
from batchproof.bundle.summary import score_lines
from batchproof_training.evaluation.bootstrap import reweighted
from batchproof_training.evaluation.scores import Outcomes, judge, score


def table(classes, threshold=None):
    return Table((), "y", tuple(range(classes)), (), threshold=threshold)


def rows(shares, count=400):
    """Honest probabilities with many ties, classes drawn from them, and weights."""
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(shares, 40)[rng.integers(40, size=count)]
    actual = (rng.random((count, 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    return probabilities, actual.astype(float), rng.uniform(0, 2, count)


@pytest.mark.parametrize(("shares", "rare"), [((4, 1), 1), ((1, 4), 0)])
def test_two_classes_are_judged_on_the_rarer(shares, rare):
    p, y, w = rows(shares)
    found = score("test", p, y, w, y, table(2))
    assert found.metrics() == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, p.argmax(axis=1), sample_weight=w),
            "auc": metrics.roc_auc_score(y, p[:, 1], sample_weight=w),
            "pr_auc": metrics.average_precision_score(y == rare, p[:, rare], sample_weight=w),
            "log_loss": metrics.log_loss(y, p, sample_weight=w),
        }
    )


def test_more_classes_are_each_judged_against_the_rest():
    p, y, w = rows((1, 2, 3))
    found = score("test", p, y, w, y, table(3))
    assert found.auc == pytest.approx(
        metrics.roc_auc_score(y, p, multi_class="ovr", sample_weight=w)
    )
    assert found.log_loss == pytest.approx(metrics.log_loss(y, p, sample_weight=w))


def test_absent_and_unknown_classes_do_not_stop_the_score():
    p, w = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]), np.ones(3)
    found = score("test", p, np.array([0.0, 1, -1]), w, np.arange(3.0), table(3))
    assert (found.value, found.auc) == (pytest.approx(2 / 3), 1)
    alone = score("test", p, np.zeros(3), w, np.arange(3.0), table(3))
    assert list(alone.metrics()) == ["accuracy", "log_loss"]


def test_one_answer_for_every_row_is_pointed_out_and_a_threshold_cures_it():
    y, w = np.repeat([0.0, 1], [97, 3]), np.ones(100)
    p = np.where(y[:, None], [0.75, 0.25], [0.99, 0.01])
    plain, cut = (score("test", p, y, w, y, table(2, t)) for t in (None, (1, 0.25)))
    assert (plain.value, plain.baseline, cut.value) == (0.97, 0.97, 1)
    assert "--threshold" in score_lines(Stats(scores=(plain,)))[-1]
    assert "--threshold" not in score_lines(Stats(scores=(cut,)))[-1]


def test_a_regression_is_weighted():
    found = score(
        "test", np.zeros((2, 1)), np.array([3.0, 9]), np.array([1, 0]), np.ones(2), table(0)
    )
    assert (found.metrics(), found.baseline) == ({"rmse": 3}, 2)


@pytest.mark.parametrize("shares", [(4, 1), (1, 2, 3)])
def test_the_bootstrap_measures_what_scikit_learn_does(shares):
    p, y, w = rows(shares)
    y[:3], w[5:200] = -1, 0
    outcomes = Outcomes.of(p, y, w, y, table(len(shares)))
    assert reweighted(outcomes)(w) == pytest.approx(judge("test", outcomes, 0).metrics())
