"""A model is never judged on rows that it has seen, or on their copies."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchproof import BatchproofError
from batchproof.bundle.folder import open_bundle
from batchproof_training import train
from batchproof_training.fit.recipe import choose_recipe, deal_folds
from tests.loans import OUTCOME, loans

GREEN = 'class="verdict good"'
SMALL = {"hidden": [48], "epochs": 12}


def report(trained):
    return (trained.path / "report.html").read_text(encoding="utf-8")


def noise(rows, seed=0, share=0.5):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 20))).add_prefix("x")
    return frame.assign(y=rng.random(rows) < share)


def jittered(frame):
    return frame.assign(x0=frame.x0 + np.arange(len(frame)) * 1e-5)


@given(
    sizes=st.lists(st.integers(1, 40), min_size=5, max_size=60),
    classes=st.sampled_from([0, 2, 3]),
)
def test_no_fold_splits_a_group(sizes, classes):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    shape = {"hidden": None, "norm": "batch", "freeze": "running", "epochs": None}
    recipe = choose_recipe(len(groups), 1, classes, **shape)
    folds = deal_folds(rng.integers(classes or 9, size=len(groups)), groups, recipe, rng)
    for fold in folds:
        assert 0 < len(fold) < len(groups)
        assert not set(groups[fold]) & set(np.delete(groups, fold))
    assert len(folds) == 1 or sorted(np.concatenate(folds)) == list(range(len(groups)))


def test_oversampled_noise_is_found_to_be_noise(tmp_path):
    frame = noise(400, share=0.15)
    frame = pd.concat([frame, *[frame[frame.y]] * 5])
    trained = train(frame, out=tmp_path, epochs=5)
    assert trained.validation.auc < 0.6
    assert GREEN not in report(trained)
    assert f"inputs: {len(frame) - 400}. Equal rows stay on one side" in report(trained)
    control = train(jittered(frame), out=tmp_path, epochs=5)  # The copies can no longer be told.
    assert control.validation.auc > 0.7


def test_a_patients_visits_stay_on_one_side(cli, tmp_path):
    visits = jittered(pd.concat([noise(150)] * 6).reset_index(names="patient"))
    trained = train(visits, group="Patient", out=tmp_path / "m", **SMALL)
    assert trained.validation.auc < 0.7
    assert "patient" not in [c.name for c in open_bundle(trained.path).manifest.table.columns]
    assert train(visits, ignore=["patient"], out=tmp_path / "m", **SMALL).validation.auc > 0.85

    visits[:600].to_csv(data := tmp_path / "a.csv", index=False)
    visits[600:].to_csv(test := tmp_path / "b.csv", index=False)
    options = ["--group", 0, "--test", test, "--hidden", 4, "--epochs", 1]
    out = cli("train", data, "--target", "y", "--out", tmp_path / "m", *options).out
    assert "Each of the 150 groups of 'patient' stays on one side" in out
    assert "Warning: 300 of the 300 test rows share their 'patient' with a training row" in out


@pytest.mark.parametrize(
    ("group", "message"),
    [("région", "at least 5 groups, and 'région' has 3"), ("outcome", "cannot be the group too")],
)
def test_groups_that_cannot_validate_are_refused(tmp_path, group, message):
    with pytest.raises(BatchproofError, match=message):
        train(loans(), group=group, out=tmp_path, **OUTCOME)


def test_rows_that_recur_by_nature_are_learned_and_validated(tmp_path):
    town = np.arange(600) % 40
    frame = pd.DataFrame({"town": town, "county": town // 2, "y": town % 3 == 0})
    trained = train(frame, category=["town", "county"], out=tmp_path, **SMALL)
    assert trained.validation.auc > 0.99
    assert "recur by nature in this table: 560" in trained.notices[0]


def test_the_verdict_follows_the_test_rows(tmp_path):
    later = loans(seed=1)
    assert GREEN in report(train(loans(), test=later, out=tmp_path, **OUTCOME))
    changed = later.assign(outcome=later.outcome.to_numpy()[::-1])
    assert GREEN not in report(train(loans(), test=changed, out=tmp_path, **OUTCOME))


@pytest.mark.parametrize("new", [0, 100])
def test_test_rows_that_were_trained_on_earn_no_verdict(tmp_path, new):
    test = pd.concat([noise(200), noise(new, seed=1)], ignore_index=True)
    trained = train(noise(200), test=test, out=tmp_path, **SMALL)
    assert trained.test.auc > 0.6
    assert f"Warning: 200 of the {200 + new} test rows equal a training row" in trained.notices[0]
    assert GREEN not in report(trained)
    parts = [(score.part, score.rows) for score in open_bundle(trained.path).stats().scores]
    assert parts[1:] == [("test", 200 + new), *[("unseen test", new)] * bool(new)]
