"""Each rule for a step of a pipeline, against scikit-learn's answers for unseen rows.

To test a new rule, add a line to `TRANSFORMERS` or to `MODELS`.
"""

import lightgbm
import numpy as np
import pytest
from category_encoders import BinaryEncoder, CatBoostEncoder
from sklearn import ensemble, linear_model, svm
from sklearn import preprocessing as pre
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline, make_union

import batchproof
from batchproof import BatchproofError, InputError
from tests.estimators import (
    NUMBERS,
    TEXTS,
    assert_same_answers,
    classes_from,
    exported,
    fit,
    patients,
)

(ROWS, RISK), (UNSEEN, _) = patients(300, 0), patients(200, 1)
(GAPS, GAPS_RISK), (UNSEEN_GAPS, _) = patients(300, 0, 0.1), patients(200, 1, 0.1)
TWO, THREE = classes_from(RISK, 2), classes_from(RISK, 3)


def slow(cases):
    return [pytest.param(name, marks=pytest.mark.slow) for name in cases]


TRANSFORMERS = {
    "clipped": pre.MinMaxScaler(clip=True),
    "function": pre.FunctionTransformer(lambda x: np.sin(x / 7).clip(-0.5, 0.9) * np.cbrt(x) ** 2),
    "kernel": make_pipeline(pre.StandardScaler(), Nystroem(n_components=6, random_state=0)),
    "normaliser": pre.Normalizer(),
    "periodic splines": pre.SplineTransformer(extrapolation="periodic", include_bias=False),
    "splines": pre.SplineTransformer(degree=2, extrapolation="linear"),
    "union, with a step of skl2onnx": make_union(PCA(2), SelectKBest(k=1)),
}


@pytest.mark.parametrize("name", slow(TRANSFORMERS))
def test_a_transformer_gives_its_own_values_also_far_outside_its_range(name, tmp_path):
    step = fit(TRANSFORMERS[name], ROWS[NUMBERS], TWO)
    rows = UNSEEN[NUMBERS] * np.linspace(0.1, 5, len(UNSEEN))[:, None]
    ours = [answer["prediction"] for answer in exported(step, tmp_path, ROWS).predict(rows)]
    np.testing.assert_allclose(ours, step.transform(rows), rtol=1e-6, atol=1e-6)


def scaled(model):
    return make_pipeline(pre.StandardScaler(), model)


FOREST = ensemble.RandomForestClassifier(10, random_state=0)
NORMAL = pre.QuantileTransformer(n_quantiles=50, output_distribution="normal")
MODELS = {
    "bagging": (ensemble.BaggingClassifier(max_features=2, random_state=0), THREE),
    "count": (scaled(linear_model.PoissonRegressor()), RISK),
    "exponential": (ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=5), TWO),
    "huber": (scaled(linear_model.SGDClassifier("modified_huber", random_state=0)), THREE),
    "quantile target": (TransformedTargetRegressor(transformer=NORMAL), RISK),
    "stacking": (ensemble.StackingClassifier([("a", FOREST), ("b", svm.SVC())], cv=2), THREE),
    "support vectors": (scaled(svm.SVC()), THREE),
    "support vectors of values": (scaled(svm.SVR(kernel="poly")), RISK),
    "threshold on a margin": (FixedThresholdClassifier(svm.LinearSVC(), threshold=0.3), TWO),
    "threshold that the votes reach": (FixedThresholdClassifier(FOREST, threshold=0.7), TWO),
}  # fmt: skip


@pytest.mark.parametrize("name", slow(MODELS))
def test_a_model_gives_its_own_answers(name, tmp_path):
    model = fit(MODELS[name][0], ROWS[NUMBERS], MODELS[name][1])
    assert_same_answers(exported(model, tmp_path, ROWS), model, UNSEEN[NUMBERS])


WITH_CATEGORIES = {
    "category_encoders": make_pipeline(
        BinaryEncoder(cols=["ward"]),
        CatBoostEncoder(cols=["insurer"]),
        ensemble.HistGradientBoostingClassifier(max_iter=5),
    ),
    "its own": ensemble.HistGradientBoostingClassifier(max_iter=5),
    "LightGBM's own, calibrated": CalibratedClassifierCV(
        lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1), method="isotonic", cv=2
    ),
}


@pytest.mark.parametrize("name", slow(WITH_CATEGORIES))
def test_a_model_reads_pandas_categories(name, tmp_path):
    rows, unseen = (x.astype(dict.fromkeys(TEXTS, "category")) for x in (GAPS, UNSEEN_GAPS))
    model = fit(WITH_CATEGORIES[name], rows, (GAPS_RISK > 5) * 1)
    assert_same_answers(exported(model, tmp_path, rows.dropna()), model, unseen)


def test_a_value_on_a_bins_edge_falls_as_in_the_library_after_a_logarithm(tmp_path):
    bins = make_pipeline(
        pre.FunctionTransformer(np.log1p), pre.KBinsDiscretizer(9, encode="ordinal")
    )
    fit(bins, ROWS[["visits"]], None)
    visits = np.arange(1.0, 12)
    assert np.isin(np.log1p(visits), bins[-1].bin_edges_[0]).sum() > 3
    rows = ROWS[["visits"]][:33].assign(
        visits=np.nextafter(visits, np.add.outer([-1, 0, 1], visits)).ravel()
    )
    ours = [answer["prediction"] for answer in exported(bins, tmp_path, ROWS).predict(rows)]
    assert ours == bins.transform(rows).ravel().tolist()


def test_the_columns_take_what_the_pipeline_takes(tmp_path):
    """Its blanks are None, which an imputer leaves alone. `visits` and `floor` are dropped."""
    ward = make_pipeline(
        SimpleImputer(strategy="most_frequent"), pre.OneHotEncoder(handle_unknown="ignore")
    )
    columns = make_column_transformer(
        (SimpleImputer(), ["weight"]),
        ("passthrough", ["dose"]),
        (ward, ["ward"]),
        (pre.OneHotEncoder(), ["insurer"]),
    )
    wards = GAPS.ward.astype(object).where(GAPS.ward.notna(), None)
    rows = ROWS.assign(ward=wards, weight=GAPS.weight)
    model = fit(make_pipeline(columns, linear_model.Ridge()), rows, GAPS_RISK + wards.isna())
    ours = exported(model, tmp_path, rows.dropna().assign(y=1), ignore="y")
    assert_same_answers(ours, model, rows)
    row = {"weight": None, "dose": 1, "ward": "north", "insurer": "NA"}
    assert ours.predict(row)[0]["unseen"] == ["ward"]
    texts = {"ward": [[""]], "insurer": [["NA"]]}
    (value,) = ours.run({"weight": [[np.nan]], "dose": [[1.0]], **texts})["value"]
    assert value == ours.predict(row | {"ward": None})[0]["prediction"]
    with pytest.raises(InputError, match="'other' is not a category"):
        ours.predict(row | {"insurer": "other"})
    for name in ("dose", "insurer"):  # The second has a category that is called None.
        with pytest.raises(InputError, match=f"column '{name}': The value is missing"):
            ours.predict(row | {name: None})


def test_a_column_may_have_more_categories_than_are_encoded_at_once(tmp_path):
    rows = ROWS[["dose"]].assign(street=[f"rue n° {number}" for number in range(len(ROWS))])
    columns = make_column_transformer((pre.OneHotEncoder(), ["street"]), remainder="passthrough")
    model = fit(make_pipeline(columns, linear_model.Ridge()), rows, RISK)
    assert_same_answers(exported(model, tmp_path, rows[:5]), model, rows)


class Doubled(pre.StandardScaler):
    def transform(self, rows):
        return 2 * super().transform(rows)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (pre.QuantileTransformer(ignore_implicit_zeros=True), "with ignore_implicit_zeros=True"),
        (pre.SplineTransformer(extrapolation="error"), "with extrapolation='error'"),
        (pre.FunctionTransformer(lambda x: x - x.mean()), r"no rule for \.mean"),
        (pre.FunctionTransformer(np.arctan), "no rule for this use of arctan"),
        (Doubled(), "Cannot export a Doubled"),
        (KNNImputer(), "Cannot export a KNNImputer"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(step, message, tmp_path):
    model = fit(make_pipeline(step, linear_model.Ridge()), ROWS[NUMBERS], RISK)
    with pytest.raises(BatchproofError, match=message):
        batchproof.export(model, out=tmp_path, calibrate=ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "mean"}, "--pooling does not apply"),
        ({"shapes": {"features": (3,)}}, "--shape does not apply"),
        ({"columns": NUMBERS[::-1]}, "--columns does not apply"),
        ({"positive": "high"}, "threshold of its own, 0.7, for the class 'low'"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(options, message, tmp_path):
    model = FixedThresholdClassifier(linear_model.LogisticRegression(), threshold=0.7)
    with pytest.raises(BatchproofError, match=message):
        batchproof.export(fit(model, ROWS[NUMBERS], TWO), out=tmp_path, **options)
