"""Models as scikit-learn, LightGBM and XGBoost fit them, against their own predictions."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, impute, linear_model, preprocessing, svm, tree
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

from batchproof.runtime.engine import Engine
from benchmarks.trees import as_onnx
from tests.batches import changed
from tests.graphs import error, export, plain

# The converters use what scikit-learn and onnx have deprecated.
pytestmark = pytest.mark.filterwarnings("ignore")

FEW = {"n_estimators": 10, "random_state": 0}
LIGHT = FEW | {"verbose": -1, "n_jobs": 1, "min_data_per_group": 5, "num_leaves": 6}
CLASSIFIERS = {
    "tree": tree.DecisionTreeClassifier(random_state=0),
    "forest": ensemble.RandomForestClassifier(**FEW),
    "extra trees": ensemble.ExtraTreesClassifier(**FEW, max_depth=4),
    "boosting": ensemble.GradientBoostingClassifier(**FEW),
    "histogram boosting": ensemble.HistGradientBoostingClassifier(max_iter=10),
    "LightGBM": LGBMClassifier(**LIGHT),
    "XGBoost": XGBClassifier(**FEW, n_jobs=1),
    "logistic": linear_model.LogisticRegression(),
    "ridge": linear_model.RidgeClassifier(),
    "linear SVC": svm.LinearSVC(random_state=0),
    "SGD": linear_model.SGDClassifier(loss="log_loss", alpha=0.1, random_state=0),
    "pipeline": make_pipeline(
        impute.SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()
    ),
}
REGRESSORS = {
    "tree": tree.DecisionTreeRegressor(random_state=0),
    "forest": ensemble.RandomForestRegressor(**FEW, max_depth=4),
    "boosting": ensemble.GradientBoostingRegressor(**FEW),
    "histogram boosting": ensemble.HistGradientBoostingRegressor(max_iter=10),
    "LightGBM": LGBMRegressor(**LIGHT),
    "XGBoost": XGBRegressor(**FEW, n_jobs=1),
    "ridge": linear_model.Ridge(),
}
TAKE_MISSING = {"histogram boosting", "LightGBM", "XGBoost", "pipeline"}


def fitted(estimator, name, classes, dtype=np.float32):
    """The first column holds the codes of categories."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5)).astype(np.float32).astype(dtype)
    x[:, 0] = rng.integers(0, 9, len(x))
    y = x[:, 1] - x[:, 2] + np.isin(x[:, 0], [0, 3, 7]) * 2 + rng.normal(size=len(x))
    if classes:
        y = np.digitize(y, [0, 1.5][: classes - 1])
        y = y if name == "XGBoost" else np.array(["low", "middle", "top"])[y]
    if name in TAKE_MISSING:
        x[rng.random(x.shape) < 0.1] = np.nan
    options = {"categorical_feature": [0]} if name == "LightGBM" else {}
    return clone(estimator).fit(x[:200], y[:200], **options), x


def check(estimator, x, out):
    bundle = export(as_onnx(estimator, x), out, arithmetic="exact")
    specs, rows = bundle.manifest.outputs, {bundle.manifest.inputs[0].name: x}
    answers = Engine(bundle).run(rows)
    method = next(
        getattr(estimator, name)
        for name in ("predict_proba", "decision_function", "predict")
        if hasattr(estimator, name)
    )
    assert error(answers[specs[-1].name].squeeze(), method(x)) < 1e-6
    if is_classifier(estimator):
        labels = answers[specs[0].name]
        labels = np.array(specs[0].labels)[labels] if specs[0].labels else labels
        assert labels.tolist() == estimator.predict(x).tolist()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_is_exact_and_agrees_with_its_framework(name, classes, tmp_path):
    check(*fitted(CLASSIFIERS[name], name, classes), tmp_path)


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_regressor_is_exact_and_agrees_with_its_framework(name, tmp_path):
    check(*fitted(REGRESSORS[name], name, 0), tmp_path)


@pytest.mark.parametrize("name", ["forest", "boosting", "pipeline"])
def test_a_model_of_float64_columns_is_exact(name, tmp_path):
    check(*fitted(CLASSIFIERS[name], name, 2, np.float64), tmp_path)


@pytest.fixture(scope="module")
def many_trees():
    estimator, x = fitted(LGBMRegressor(**LIGHT | {"n_estimators": 100}), "LightGBM", 0)
    return as_onnx(estimator, x), {"x": x}


def test_no_row_of_a_booster_changes_with_its_batch(many_trees, device, tmp_path):
    model, rows = many_trees
    assert changed(Engine(export(model, tmp_path), device=device, threads=2).run, rows) == 0


def test_control_in_plain_onnxruntime_most_do(many_trees):
    model, rows = many_trees
    assert changed(plain(model, threads=2), rows) > 150
