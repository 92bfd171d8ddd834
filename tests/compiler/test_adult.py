"""Pipelines fitted to Adult as it is published, with its text columns and its `?`."""

import numpy as np
import onnx
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm
from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
from skl2onnx import to_onnx, update_registered_converter
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier

from batchproof import load

# The converters use what scikit-learn and onnx have deprecated.
pytestmark = pytest.mark.filterwarnings("ignore")

COLUMNS = [
    "age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation",
    "relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week", "country",
]  # fmt: skip
NUMBERS = ["age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week"]
TEXTS = [name for name in COLUMNS if name not in NUMBERS]


def one_hot():
    return OneHotEncoder(handle_unknown="ignore", sparse_output=False)


def pipeline(numbers, texts, model):
    return make_pipeline(make_column_transformer((numbers, NUMBERS), (texts, TEXTS)), model)


PIPELINES = {
    "LightGBM": pipeline("passthrough", OrdinalEncoder(), LGBMClassifier(verbose=-1, n_jobs=1)),
    "XGBoost": pipeline("passthrough", one_hot(), XGBClassifier(n_estimators=50, n_jobs=1)),
    "scikit-learn": pipeline(
        make_pipeline(SimpleImputer(), StandardScaler()),
        make_pipeline(SimpleImputer(missing_values="?", strategy="most_frequent"), one_hot()),
        LogisticRegression(),
    ),
}


def read(path):
    table = pd.read_csv(path, names=[*COLUMNS, "income"], skipinitialspace=True, comment="|")
    rich = table.pop("income").str.startswith(">").astype(int)
    return table.astype(dict.fromkeys(NUMBERS, np.float32) | dict.fromkeys(TEXTS, object)), rich


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_a_pipeline_agrees_with_its_own_probabilities(name, folder_in, cli, tmp_path):
    data = folder_in("BATCHPROOF_DATA")
    (x, y), (rows, _) = read(data / "adult.data"), read(data / "adult.test")
    x.loc[::50, "age"] = rows.loc[::50, "age"] = np.nan
    assert (rows["occupation"] == "?").any()
    codes = list(range(len(NUMBERS), len(COLUMNS)))
    options = {"lgbmclassifier__categorical_feature": codes} if name == "LightGBM" else {}
    fitted = PIPELINES[name].fit(x, y, **options)

    for kind, converter in ((LGBMClassifier, convert_lightgbm), (XGBClassifier, convert_xgboost)):
        shapes = calculate_linear_classifier_output_shapes
        allowed = {"nocl": [True, False], "zipmap": [True, False]}
        update_registered_converter(kind, kind.__name__, shapes, converter, options=allowed)
    model = to_onnx(fitted, x[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    onnx.save(model, file := tmp_path / "adult.onnx")
    x.to_csv(table := tmp_path / "adult.csv", index=False)
    result = cli("export", file, "--out", tmp_path / "adult", "--calibrate", table)
    assert result.status == 0, result.err

    loaded = load(tmp_path / "adult")
    answers = loaded.predict(rows[COLUMNS[::-1]])
    ours = np.array([answer["output_probability"] for answer in answers])
    assert loaded.arithmetic == "exact"
    assert np.abs(ours - fitted.predict_proba(rows)).max() < 2e-6
    assert [loaded.predict(rows[k : k + 1])[0] for k in range(100)] == answers[:100]
