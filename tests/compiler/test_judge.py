"""The comparison with the original finds faults that no calibration row shows.

Each control breaks the importer in one way. The calibration rows are few, complete and tame.
"""

from dataclasses import replace

import pytest
from msgspec import structs
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline

from batchproof import ParityError
from batchproof.bundle.folder import open_bundle
from batchproof.compiler.frontend import fitted
from batchproof.compiler.frontend.estimators import categorical, formulas, read
from batchproof.compiler.frontend.estimators.symbolic import Features
from tests.estimators import classes_from, exported, fit, patients

ROWS, RISK = patients(300, 0)
COLUMNS = make_column_transformer(
    (make_pipeline(SimpleImputer(), pre.MinMaxScaler(clip=True)), ["weight"]),
    (make_pipeline(pre.StandardScaler(), pre.KBinsDiscretizer(3, strategy="uniform")), ["dose"]),
    (pre.OneHotEncoder(), ["insurer"]),
)
MODEL = FixedThresholdClassifier(make_pipeline(COLUMNS, LogisticRegression()), threshold=0.4)
fit(MODEL, ROWS, classes_from(RISK, 2))
TAME = ROWS[ROWS.insurer == "state"].head(12)


def forgets_clip(patch):
    patch.setattr(Features, "clip", lambda self, low, high: self)


def imputes_another_value(patch):
    def reading(model, *others):
        imputer = model.estimator_[0].transformers_[0][1][0]
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(imputer, "statistics_", imputer.statistics_ + 9)
            return read.read_estimator(model, *others)

    patch.setattr(fitted, "read_estimator", reading)


def moves_the_edges(patch):
    count = formulas.count_reached
    patch.setattr(formulas, "count_reached", lambda x, edges: count(x, [e + 1e-4 for e in edges]))


def swaps_two_rare_categories(patch):
    look_up, swap = categorical.look_up, {"None": "abroad", "abroad": "None"}
    patch.setattr(
        categorical,
        "look_up",
        lambda x, known, table: look_up(x, [swap.get(c, c) for c in known], table),
    )


def takes_a_blank_that_the_original_refuses(patch):
    describe = read._describe
    patch.setattr(read, "_describe", lambda *given: structs.replace(describe(*given), missing=True))


def forgets_the_threshold(patch):
    patch.setattr(
        fitted, "read_estimator", lambda *given: replace(read.read_estimator(*given), cutoff=None)
    )


def test_a_sound_export_is_compared_on_both_kinds_of_rows(tmp_path):
    exported(MODEL, tmp_path, TAME)
    *_, real, made_up = open_bundle(tmp_path).stats().parity
    assert (real.rows, made_up.rows > 200, made_up.labels_changed) == (len(TAME), True, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(forgets_clip, "on made-up rows", marks=pytest.mark.slow),
        pytest.param(imputes_another_value, "on made-up rows", marks=pytest.mark.slow),
        (moves_the_edges, "'dose' is"),
        pytest.param(swaps_two_rare_categories, "on made-up rows", marks=pytest.mark.slow),
        (takes_a_blank_that_the_original_refuses, "The exported model answers that row"),
        (forgets_the_threshold, "another class"),
    ],
)
def test_control_a_misread_pipeline_is_not_published(fault, message, monkeypatch, tmp_path):
    fault(monkeypatch)
    with pytest.raises(ParityError, match=message):
        exported(MODEL, tmp_path / "out", TAME)
    assert not (tmp_path / "out").exists()
