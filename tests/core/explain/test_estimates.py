"""A network with too many columns for every order, against its true Shapley values."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from batchproof import load
from batchproof.explain import control_variate, estimate, shapley
from tests.explaining import assert_explains, by_definition, effects, imported
from tests.graphs import plain, simple

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(42, 12)).astype("f4"))
FRAME = FRAME.rename(columns="c{:02}".format)
ROWS, REFERENCE = FRAME[:40], FRAME[40:]
NETWORK = simple(
    12, "h = Gemm(x, a); r = Relu(h); s = Gemm(r, b); y = Softmax(s)", a=(12, 8), b=(8, 2)
)


@pytest.fixture(scope="module")
def truth():
    return by_definition(lambda x: plain(NETWORK)({"x": x.to_numpy()})["y"][:, 1], ROWS, REFERENCE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m")
    imported(folder, NETWORK, columns=[*FRAME], classes=[0, 1], reference=REFERENCE)
    return folder / "m"


@pytest.fixture(scope="module")
def estimates(folder):
    """With too few made-up rows for every coalition, as a wider model has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimate, "MOST_ROWS", 8000)
        return assert_explains(load(folder), ROWS, explain_class=1)


def misplaced(answers, truth):
    """The rows in which one of the reasons that are called settled is out of place."""
    places = np.argsort(-effects(answers)) != np.argsort(-truth)
    claimed = [answer["explained"].get("settled") for answer in answers]
    return sum(row[:settled].any() for row, settled in zip(places, claimed, strict=True))


def test_the_stated_error_is_the_size_of_the_real_one(estimates, truth):
    ratios = (effects(estimates) - truth) / effects(estimates, "error")
    assert 0.8 < np.sqrt(np.mean(ratios**2)) < 1.25


def test_orders_are_spent_until_the_top_reasons_are_in_their_true_order(estimates, truth):
    about = pd.DataFrame(answer["explained"] for answer in estimates)
    assert about.estimate.all()
    assert misplaced(estimates, truth) == 0
    assert set(about.orders[about.settled < 4]) == {512}
    assert about.orders.min() < 512


def test_control_the_first_orders_alone_misplace_reasons(folder, truth, monkeypatch):
    monkeypatch.setattr(shapley, "MARGIN", 0)
    assert misplaced(load(folder).explain(ROWS, explain_class=1), truth) > 5


def test_the_control_variate_takes_error_off_a_probability(folder, truth, monkeypatch):
    monkeypatch.setattr(estimate, "MOST_ROWS", 0)
    ours = effects(load(folder).explain(ROWS, explain_class=1))
    monkeypatch.setattr(control_variate.ControlVariate, "sampling_error", lambda *_: 0)
    bare = effects(load(folder).explain(ROWS, explain_class=1))
    assert np.linalg.norm(ours - truth) < 0.9 * np.linalg.norm(bare - truth)


def test_a_row_that_does_not_settle_gets_every_order_where_that_is_cheaper(folder, truth):
    model = load(folder)
    answers = assert_explains(model, ROWS[:8], explain_class=1)
    exact = np.array([not answer["explained"]["estimate"] for answer in answers])
    assert 0 < exact.sum() < 8
    np.testing.assert_allclose(effects(answers)[exact], truth[:8][exact], atol=1e-6)
    assert all(answer["explained"].get("settled", 4) >= 4 for answer in answers)

    alone = [model.explain(ROWS[i : i + 1], explain_class=1)[0] for i in range(8)]
    assert json.dumps(alone) == json.dumps(answers)


def test_a_file_has_the_errors_and_warns_of_unsettled_rows(folder, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(estimate, "MOST_ROWS", 0)
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    result = cli("predict", folder, tmp_path / "rows.csv", "--reasons", 2)
    table = pd.read_csv(io.StringIO(result.out))
    errors = [answer["reasons"][1]["error"] for answer in load(folder).explain(ROWS)]
    np.testing.assert_allclose(table.reason_2_error, errors, rtol=1e-12)
    assert f"estimates, and in {(table.explained_settled < 2).sum()} of the rows" in result.err
