"""scikit-learn pipelines with text, codes and missing values, as skl2onnx converts them."""

import numpy as np
import pandas as pd
from skl2onnx import convert_sklearn
from skl2onnx.common import data_types
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

TYPES = {
    "float32": data_types.FloatTensorType,
    "float64": data_types.DoubleTensorType,
    "int64": data_types.Int64TensorType,
}


def people(count=200, seed=0):
    """`age` has gaps. `zone` has codes that float64 cannot tell apart."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "age": np.where(rng.random(count) < 0.1, np.nan, rng.integers(18, 80, count)).astype("f4"),
        "net-pay": rng.normal(30, 5, count).round(1).astype("f4"),
        "job": rng.choice(["clerk", "Clerk", "cook", "?", "élève"], count),
        "town": rng.choice(["007", "7", "Oslo"], count),
        "zone": 2**60 + rng.integers(0, 3, count),
    })  # fmt: skip
    return frame.astype({"job": object, "town": object})


def converted(model, frame, inputs=None):
    """A fitted model and its ONNX form, by default with an input for each column."""
    model.fit(frame, np.random.default_rng(1).integers(0, 2, len(frame)))
    inputs = inputs or [
        (name, TYPES.get(str(kind), data_types.StringTensorType)([None, 1]))
        for name, kind in frame.dtypes.items()
    ]
    return model, convert_sklearn(model, initial_types=inputs)


def pipeline(encoder, frame=None):
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age"]),
        (StandardScaler(), ["net-pay"]),
        (encoder(), ["job", "town"]),
        (encoder(), ["zone"]),
    )
    return converted(
        make_pipeline(columns, LogisticRegression()), people() if frame is None else frame
    )


def chances(answers):
    return np.array([answer["output_probability"] for answer in answers])
