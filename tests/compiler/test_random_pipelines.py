"""Pipelines composed at random from the steps that have a rule, against scikit-learn's answers."""

import random

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn import ensemble, linear_model, tree
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline

from tests.estimators import (
    CODES,
    NUMBERS,
    TEXTS,
    assert_same_answers,
    classes_from,
    exported,
    fit,
    patients,
)


def number_steps(pick, imputes):
    def either():
        return pick([False, True])

    imputer = SimpleImputer(strategy=pick(["mean", "median", "most_frequent"]))
    curves = [
        pre.FunctionTransformer(pick([np.log1p, np.sqrt, np.log10, np.tanh, np.square])),
        pre.PowerTransformer(pick(["yeo-johnson", "box-cox"]), standardize=either()),
        pre.QuantileTransformer(n_quantiles=30, output_distribution=pick(["uniform", "normal"])),
    ]
    scalers = [
        pre.StandardScaler(with_mean=either(), with_std=either()),
        pre.MinMaxScaler((-2, 3), clip=either()),
        pre.RobustScaler(with_centering=either(), unit_variance=either()),
        pre.MaxAbsScaler(),
    ]
    steps = [pick([*curves, "passthrough"]), pick([*scalers, "passthrough"])]
    if not imputes:
        return steps
    steps.insert(place := pick([0, 1, 2]), imputer)
    imputer.add_indicator = place > 0 and either()
    last = [
        pre.KBinsDiscretizer(
            pick([3, 6]),
            encode=pick(["onehot", "onehot-dense", "ordinal"]),
            strategy=pick(["quantile", "uniform"]),
        ),
        pre.PolynomialFeatures(2, interaction_only=either(), include_bias=either()),
        pre.Binarizer(threshold=0.5),
    ]
    return [*steps, pick([*last, "passthrough", "passthrough"])]


def category_steps(pick, imputes):
    rare = pick([{}, {"min_frequency": 0.1}, {"max_categories": 3}])
    encoders = [
        pre.OneHotEncoder(
            drop=pick([None, "first"]),
            handle_unknown=pick(["error", "ignore", "infrequent_if_exist"]),
            sparse_output=pick([False, True]),
            **rare,
        ),
        pre.OrdinalEncoder(
            handle_unknown="use_encoded_value",
            unknown_value=-1,
            encoded_missing_value=-2 if imputes else pick([-2, np.nan]),
            **rare,
        ),
        pre.TargetEncoder(cv=2),
    ]
    imputers = [SimpleImputer(strategy=name) for name in ("most_frequent", "constant")]
    return [pick([*imputers, "passthrough"]), pick(encoders)]


def last_step(pick, classes):
    """A model, and whether it needs its missing values filled."""
    kind, few = "Classifier" if classes else "Regressor", {"n_estimators": 6, "random_state": 0}
    linear = linear_model.LogisticRegression() if classes else linear_model.Ridge()
    return pick([
        (linear, True),
        (linear, True),
        (getattr(lightgbm, f"LGBM{kind}")(**few, verbose=-1, n_jobs=1), False),
        (getattr(xgboost, f"XGB{kind}")(**few, n_jobs=1), False),
        (getattr(ensemble, f"HistGradientBoosting{kind}")(max_iter=6), False),
        (getattr(ensemble, f"RandomForest{kind}")(**few, max_depth=5), False),
        (getattr(ensemble, f"GradientBoosting{kind}")(**few), True),
        (getattr(tree, f"DecisionTree{kind}")(max_depth=5, random_state=0), False),
    ])  # fmt: skip


def pipeline(pick, classes):
    model, imputes = last_step(pick, classes)
    imputes = imputes or pick([False, True])
    takes_sparse = imputes and "Hist" not in type(model).__name__
    columns = make_column_transformer(
        (make_pipeline(*number_steps(pick, imputes)), NUMBERS),
        (make_pipeline(*category_steps(pick, imputes)), TEXTS),
        (make_pipeline(*category_steps(pick, imputes)), CODES),
        sparse_threshold=pick([0, 1]) if takes_sparse else 0,
    )
    return make_pipeline(columns, model)


def composed(pick, classes):
    model = pipeline(pick, classes)
    members = [("a", model), ("b", pipeline(pick, classes))]
    wrapped = [model, GridSearchCV(model, {"memory": [None]}, cv=2)]
    if not classes:
        target = pick([pre.StandardScaler(), pre.PowerTransformer(), pre.MinMaxScaler()])
        wrapped += [
            ensemble.VotingRegressor(members, weights=[1, 3]),
            TransformedTargetRegressor(model, transformer=target),
        ]
        return pick(wrapped)
    wrapped += [
        ensemble.VotingClassifier(members, voting=pick(["soft", "hard"]), weights=[2, 1.5]),
        CalibratedClassifierCV(model, method=pick(["sigmoid", "isotonic"]), cv=2),
    ]
    if classes == 2:
        wrapped += [
            FixedThresholdClassifier(model, threshold=0.3, pos_label=pick([0, 1])),
            TunedThresholdClassifierCV(model, cv=2, thresholds=12),
        ]
    return pick(wrapped)


def check_random_pipeline(seed, folder):
    pick = random.Random(seed).choice
    classes = pick([0, 2, 2, 3])
    types = dict.fromkeys(NUMBERS, pick(["float64", "float64", "float32"]))
    types |= dict.fromkeys(TEXTS, pick(["object", "category", "str"]))
    (rows, risk), (unseen, _) = patients(400, seed, 0.08), patients(300, seed + 1, 0.08)
    rows, unseen = rows.astype(types), unseen.astype(types)
    target = np.unique(classes_from(risk, classes), return_inverse=True)[1] if classes else risk
    model = fit(composed(pick, classes), rows, target)
    assert_same_answers(exported(model, folder, rows.dropna().head(30)), model, unseen)


@pytest.mark.parametrize(
    "seed", [6, 7, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4, 8, 25))]
)
def test_a_random_pipeline_gives_its_own_answers(seed, tmp_path):
    check_random_pipeline(seed, tmp_path)
