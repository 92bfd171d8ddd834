from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from batchproof_training.evaluation.figures import figure, percent
from batchproof_training.evaluation.outcomes import Outcomes
from batchproof_training.evaluation.per_class import by_cutoff, calibration, confusion
from batchproof_training.report.charts import Axis


def two_classes(stated, actual):
    stated, actual = np.array(stated), np.array(actual)
    both = np.stack([1 - stated, stated], axis=1)
    return Outcomes.of(both, actual, np.ones(len(actual)), ("paid", "default"), positive=1)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (40650.3, "40,650"),
        (232000.0, "232,000"),
        (0.00001234, "0.00001234"),
        (-0.0, "0"),
        (2.5, "2.5"),
    ],
)
def test_numbers_read_as_people_write_them(value, text):
    assert figure(value) == text


def test_nearly_all_is_not_rounded_to_all():
    assert [percent(s) for s in (0, 1e-5, 0.99999, 1)] == ["0.0%", "<0.1%", ">99.9%", "100.0%"]


def test_ticks_differ_and_epochs_are_whole():
    years = [label for _, label in Axis.covering([2007.9, 2008.3]).ticks()]
    assert years == ["2007.9", "2008.0", "2008.1", "2008.2", "2008.3"]
    for epochs in ([1], [1, 2]):
        assert [int(label) for _, label in Axis.covering(epochs, whole=True).ticks()] == epochs


def test_a_cutoff_includes_its_own_probability():
    outcomes = two_classes([0.1, 0.1, 0.25, 0.25, 0.6], [0, 0, 0, 1, 1])
    found = by_cutoff(outcomes, 0.25)
    at = found[0.25]
    assert (at.predicted, at.precision.value, at.precision.few, at.recall.value) == (
        3,
        2 / 3,
        True,
        1,
    )
    assert (found[0.9].precision, found[0.9].recall.value) == (None, 0)


@pytest.mark.parametrize(("count", "rows"), [(0, 3), (2, 3), (40, 40), (17, 200)])
def test_a_share_has_wilsons_interval_and_copies_do_not_narrow_it(count, rows):
    expected = binomtest(count, rows).proportion_ci(method="wilson")
    for copies in (1, 7):
        actual = ([1] * count + [0] * (rows - count)) * copies
        outcomes = two_classes([0.2] * len(actual), actual)
        (band,) = calibration(replace(outcomes, groups=np.arange(len(actual)) % rows))
        assert (band.observed.low, band.observed.high) == pytest.approx(tuple(expected))


def test_rows_of_one_probability_are_calibrated_together():
    (band,) = calibration(two_classes([0.2] * 300, [0] * 240 + [1] * 60))
    assert (band.observed.rows, band.stated, band.observed.value) == pytest.approx((300, 0.2, 0.2))


def test_the_confusion_matrix_counts_answers_that_it_does_not_show():
    outcomes = Outcomes(np.array([0, 2, 1]), np.array([0, 0, 1]), np.ones(3))
    assert confusion(outcomes, np.array([0, 1])).tolist() == [[1, 0, 1], [0, 1, 0]]


def test_a_report_names_its_model_and_opens_with_the_verdict(models):
    report = (models / "batch-exact/1/report.html").read_text()
    parts = ["<h1>batch-exact, version 1", "Ranking", "Each class", "Cutoffs", "Calibration"]
    assert sorted(parts, key=report.index) == parts
