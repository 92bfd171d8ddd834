"""Trees and linear models, against the definition applied to their own library's scores."""

import json

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier, VotingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier

from batchproof.explain import tree_shap
from tests.explaining import assert_explains, by_definition, effects, imported
from tests.graphs import simple
from tests.loans import loans
from tests.pipelines import people, pipeline

LOANS = loans(300).rename(columns={"région": "region"})
X = LOANS.drop(columns=["loss", "outcome"]).astype({"region": "category", "children": "category"})
TWO, THREE = (LOANS.loss > 300).astype(int), np.digitize(LOANS.loss, [200, 400])
LIGHT = {"n_estimators": 6, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5}
BOOST = {"n_estimators": 6, "n_jobs": 1, "enable_categorical": True, "max_cat_to_onehot": 1}
ROWS, REFERENCE = pd.concat([X[:5], X[X.income.isna()][:1]]), X[-7:]

NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 10)).astype("f4")).add_prefix("c")
VALUE = NUMBERS.c0 * NUMBERS.c1 * NUMBERS.c2 + NUMBERS.c9


def assert_exact(model, name, score, rows, reference, explain_class=None):
    answers = assert_explains(model, rows, explain_class=explain_class)
    truth, about = by_definition(score, rows, reference), answers[0]["explained"]
    assert (about["score"], about["estimate"]) == (name, False)
    assert "from the" in about["method"]
    assert about["at_reference"] == pytest.approx(np.mean(score(reference)), 1e-5, 1e-6)
    np.testing.assert_allclose(effects(answers), truth, atol=2e-6 * np.abs(truth).max())


@pytest.mark.parametrize(
    ("booster", "target", "name", "explain_class"),
    [
        (LGBMClassifier(**LIGHT), TWO, "log-odds of 1", 1),
        (LGBMRegressor(**LIGHT, objective="poisson"), LOANS.loss.abs(), "log of value", None),
        (XGBClassifier(**BOOST), THREE, "margin of 2", 2),
    ],
)
def test_a_booster_is_exact_in_its_margin(booster, target, name, explain_class, tmp_path):
    raw = {"raw_score" if hasattr(booster.fit(X, target), "booster_") else "output_margin": True}

    def margin(rows):
        return booster.predict(rows, **raw).reshape(len(rows), -1)[:, -1]

    model = imported(tmp_path, booster, calibrate=X, reference=REFERENCE)
    assert_exact(model, name, margin, ROWS, REFERENCE, explain_class)


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    fitted = RandomForestClassifier(4, random_state=0).fit(NUMBERS, VALUE > 0)
    return fitted, imported(tmp_path_factory.mktemp("m"), fitted, reference=NUMBERS[-3:])


def test_a_forest_is_exact_in_its_probability_above_eight_columns(forest):
    def chance(rows):
        return forest[0].predict_proba(rows)[:, 1]

    assert_exact(forest[1], "probability of True", chance, NUMBERS[:2], NUMBERS[-3:], "True")


def test_reasons_from_trees_have_the_same_bits_in_any_batch(forest, tmp_path, monkeypatch):
    monkeypatch.setattr(tree_shap, "MOST_BRANCHES", 2**12)
    model, rows = imported(tmp_path, forest[0], reference=NUMBERS[-3:]), NUMBERS[:20]
    alone = [model.explain(rows[i : i + 1])[0] for i in range(len(rows))]
    assert json.dumps(model.explain(rows)) == json.dumps(alone)


def test_control_the_order_of_the_reference_rows_shows_in_the_bits(forest, tmp_path):
    turned = imported(tmp_path, forest[0], reference=NUMBERS[:-4:-1])
    ours, theirs = (effects(model.explain(NUMBERS[:20])) for model in (forest[1], turned))
    assert 0 < np.abs(ours - theirs).max() < 1e-15


@pytest.mark.parametrize("encoder", [OneHotEncoder, OrdinalEncoder])
def test_a_linear_pipeline_gives_an_encoded_column_one_reason(encoder, tmp_path):
    frame = people().assign(zone=lambda rows: rows.zone % 4)
    fitted, source = pipeline(encoder, frame)
    model = imported(tmp_path, source, reference=frame[-9:])
    assert_exact(model, "log-odds of 1", fitted.decision_function, frame[:9], frame[-9:], 1)


def test_trees_behind_an_encoder_fork_on_the_column_and_not_on_its_parts(tmp_path):
    frame = people()[["job", "town"]]
    fitted = make_pipeline(OneHotEncoder(sparse_output=False), DecisionTreeRegressor())
    model = imported(tmp_path, fitted.fit(frame, VALUE), calibrate=frame, reference=frame[-9:])
    assert_exact(model, "value", fitted.predict, frame[:9], frame[-9:])


def test_a_sum_of_trees_and_coefficients_is_exact(tmp_path):
    frame = NUMBERS.iloc[:, :4]
    parts = Ridge(), DecisionTreeRegressor(max_depth=3), DecisionTreeRegressor(max_depth=5)
    fitted = VotingRegressor([*zip("abc", parts, strict=True)]).fit(frame, VALUE)
    source = to_onnx(fitted, frame.to_numpy())
    model = imported(tmp_path, source, columns=[*frame], reference=frame[-2:])
    assert_exact(model, "variable", fitted.predict, frame[:4], frame[-2:])


def test_a_softmax_of_two_is_explained_in_its_log_odds(tmp_path):
    frame, weights = NUMBERS.iloc[:, :2], np.array([[1.0, 3.0], [2.0, -1.0]])
    source = simple(2, "s = MatMul(x, w); y = Softmax(s)", w=weights)
    model = imported(tmp_path, source, columns=[*frame], classes=["a", "b"], reference=frame[-2:])
    assert_exact(model, "log-odds of b", lambda x: x @ [2.0, -3.0], frame[:4], frame[-2:], "b")


@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(x, w); y = Mul(s, s)",
        "s = MatMul(x, w); p = Sigmoid(s); y = Mul(p, p)",
        "s = MatMul(x, w); r = Max(s, far); y = Sigmoid(r)",  # linear wherever rows lie
        "m = ReduceMax(x, one); y = Neg(m)",
    ],
)
def test_a_model_that_is_no_sum_is_not_taken_for_one(body, tmp_path):
    source = simple(3, body, w=(3, 1), far=-1e6, one=[1])
    (answer,) = imported(tmp_path, source, calibrate=NUMBERS.iloc[:, :3]).explain([[1, 2, 3]])
    assert answer["explained"]["method"] == "Shapley values over every order of the columns"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fitted",
    [
        LGBMClassifier(n_jobs=1, verbose=-1),
        XGBClassifier(n_jobs=1),
        RandomForestClassifier(30, random_state=0),
        LogisticRegression(),
    ],
)
def test_the_values_are_those_of_shap(fitted, tmp_path):
    import shap

    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(900, 30)).astype("f4"))
    frame = frame.rename(columns="c{:02}".format)
    fitted.fit(frame, (frame.c00 * frame.c01 * frame.c02 + frame.c29 > 0).astype(int))
    rows, reference = frame[:40], frame[-100:]
    if isinstance(fitted, LogisticRegression):
        judge = shap.LinearExplainer(fitted, reference)
    else:
        judge = shap.TreeExplainer(fitted, reference, feature_perturbation="interventional")
    truth = judge.shap_values(rows).reshape(*rows.shape, -1)[..., -1]
    ours = effects(imported(tmp_path, fitted, reference=reference).explain(rows, explain_class=1))
    np.testing.assert_allclose(ours, truth, atol=2e-6 * np.abs(truth).max())
