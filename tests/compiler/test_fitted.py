"""Fitted objects of scikit-learn and CatBoost, against their own answers on unseen rows."""

import pickle

import joblib
import numpy as np
import pytest
from sklearn import ensemble, linear_model, neural_network, svm, tree
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import batchproof
from batchproof import BatchproofError, load
from tests.compiler.test_boosters import own_scores, scores
from tests.estimators import assert_same_answers, exported
from tests.pipelines import people


def numbers(seed):
    """The first column has steps that float32 cannot see."""
    x = np.random.default_rng(seed).normal(size=(300, 4)).round(1)
    return x + np.array([1.7e9, 0, 0, 0]), x[:, 0] + x[:, 1] * x[:, 2]


X, Y = numbers(0)
LABELS = np.array(["a", "b", "c"])[np.digitize(Y, [-0.5, 0.5])]
FEW = {"n_estimators": 5, "random_state": 0}
MODELS = {
    "float64 boosting": (ensemble.HistGradientBoostingRegressor(max_iter=8), Y),
    "binned classes": (ensemble.HistGradientBoostingClassifier(max_iter=5), LABELS),
    "forest": (ensemble.RandomForestClassifier(**FEW), LABELS),
    "forest of two": (ensemble.ExtraTreesClassifier(**FEW), Y > 0),
    "forest of values": (ensemble.RandomForestRegressor(**FEW), Y),
    "boosting": (ensemble.GradientBoostingClassifier(**FEW), Y > 0),
    "tree": (tree.DecisionTreeClassifier(max_depth=4), LABELS),
    "ridge": (linear_model.Ridge(), Y),
    "logistic": (make_pipeline(StandardScaler(), linear_model.LogisticRegression()), LABELS),
    "network": (
        make_pipeline(
            StandardScaler(), neural_network.MLPRegressor(hidden_layer_sizes=(5,), tol=1e9)
        ),
        Y,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_estimator_gives_its_own_answers(name, tmp_path):
    model, (unseen, _) = MODELS[name][0].fit(X, MODELS[name][1]), numbers(1)
    answers = load(batchproof.export(model, out=tmp_path, calibrate=X[:50])).predict(unseen)
    np.testing.assert_allclose(
        scores(answers), own_scores(model, unseen), atol=2e-5 if name == "ridge" else 2e-6
    )
    assert list(answers[0].get("probabilities", ())) == list(
        map(str, getattr(model, "classes_", ()))
    )


def test_scores_that_are_not_probabilities_are_not_called_so(tmp_path):
    model = svm.LinearSVC().fit(X[:, 1:], LABELS)
    (answer,) = load(batchproof.export(model, out=tmp_path)).predict(X[:1, 1:])
    assert answer["prediction"] == model.predict(X[:1, 1:])[0]
    assert list(answer["class_scores"].values()) == pytest.approx(
        model.decision_function(X[:1, 1:])[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", [Y, (Y > 0) * 1, LABELS], ids=["value", "two", "three"])
def test_catboost_gives_its_own_answers_and_its_categories_are_refused(target, tmp_path):
    catboost = pytest.importorskip("catboost")
    kind = catboost.CatBoostRegressor if target is Y else catboost.CatBoostClassifier
    options = {"iterations": 8, "verbose": 0, "allow_writing_files": False}
    model, (unseen, _) = kind(**options).fit(X, target), numbers(1)
    answers = load(batchproof.export(model, out=tmp_path)).predict(unseen)
    np.testing.assert_allclose(scores(answers), own_scores(model, unseen), atol=1e-6)
    with pytest.raises(BatchproofError, match="hashes the categories or texts of 'job'"):
        batchproof.export(
            kind(**options).fit(people(300)[["job"]], target, cat_features=["job"]), out=tmp_path
        )


@pytest.mark.slow
def test_catboost_keeps_its_link_and_its_threshold_and_needs_no_baseline(tmp_path):
    catboost = pytest.importorskip("catboost")
    options = {"iterations": 8, "verbose": 0, "allow_writing_files": False}
    counts = catboost.CatBoostRegressor(loss_function="Poisson", **options).fit(X, np.abs(Y))
    decides = catboost.CatBoostClassifier(**options).fit(X, (Y > 0) * 1)
    decides.set_probability_threshold(0.45)
    for name, model in (("counts", counts), ("decides", decides)):
        assert_same_answers(exported(model, tmp_path / name, X), model, numbers(1)[0])
    with pytest.raises(BatchproofError, match="fitted with a baseline"):
        batchproof.export(
            catboost.CatBoostRegressor(**options).fit(X, Y, baseline=Y / 2), out=tmp_path
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (linear_model.Ridge(), "has not been fitted"),
        ({"weights": 1}, "Cannot export a dict"),
        (make_pipeline(StandardScaler(), linear_model.Ridge()).fit(X, Y), "Pass some of its rows"),
    ],
)
def test_what_cannot_be_exported_says_why(model, message, tmp_path):
    with pytest.raises(BatchproofError, match=message):
        batchproof.export(model, out=tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.onnx", "pickle", "a pickle, which is never opened"),
        ("model.joblib", "joblib", "a pickle, which is never opened"),
        ("weights.bin", b"PK\3\4" + bytes(26) + b"archive/data.pkl", "PyTorch's: a pickle"),
        ("model.cbm", b"CBM1", "a CatBoost model"),
        ("model.keras", b"PK\3\4", "a Keras model"),
        ("model.safetensors", bytes(8) + b'{"a"', "only a model's weights"),
        ("config.json", b'{"model_type": "bert"}', "XGBoost model: it has no 'learner'"),
    ],
)
def test_a_file_of_another_kind_is_named_and_never_run(name, content, message, cli, tmp_path):
    file, trap = tmp_path / name, Touches(tmp_path / "ran")
    if content == "joblib":
        joblib.dump(trap, file, compress=3)
    else:
        file.write_bytes(pickle.dumps(trap) if content == "pickle" else content)
    result = cli("export", file, "--out", tmp_path / "out")
    assert (result.status, trap.path.exists()) == (2, False)
    assert message in result.err
