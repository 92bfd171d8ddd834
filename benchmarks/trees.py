"""Trees and linear models: the rows that change with the batch, and what exactness costs."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxmltools
import onnxruntime as ort
import skl2onnx
from lightgbm import LGBMClassifier, LGBMModel, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import make_regression
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from xgboost import XGBClassifier, XGBModel

from batchproof.compiler.pipeline import compile_model
from batchproof.compiler.publish import pack, publish
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import open_session, run_session
from batchproof.tensors import Array, Tensors, changed_rows, join, split, take
from benchmarks.engine import median_seconds
from benchmarks.tables import print_table

ROWS = 256
SIZES = (1, 16, ROWS)
TREES = {"n_estimators": 500, "random_state": 0}
MODELS = {
    "LightGBM regressor": LGBMRegressor(**TREES, verbose=-1, n_jobs=1),
    "LightGBM classifier": LGBMClassifier(**TREES, verbose=-1, n_jobs=1),
    "XGBoost classifier": XGBClassifier(**TREES, n_jobs=1),
    "Random forest regressor": RandomForestRegressor(**TREES, max_depth=8, max_features=0.3),
    "Ridge regression": Ridge(),
}


def as_onnx(estimator: Any, x: Array, *, zipmap: bool = True) -> onnx.ModelProto:
    """A fitted model, as its usual converter writes it."""
    types = [("x", FloatTensorType([None, x.shape[1]]))]
    if isinstance(estimator, LGBMModel):
        return onnxmltools.convert_lightgbm(estimator, initial_types=types, zipmap=zipmap)
    if isinstance(estimator, XGBModel):
        return onnxmltools.convert_xgboost(estimator, initial_types=types)
    return skl2onnx.to_onnx(estimator, x[:1])


def changed(run: Callable[[Tensors], Tensors], rows: Tensors) -> int:
    """How many rows get other bytes than alone, at either of the larger sizes."""
    alone, *batched = (join([run(part) for part in split(rows, size)]) for size in SIZES)
    return int(np.any([changed_rows(alone, answers) for answers in batched], axis=0).sum())


def compare(name: str, folder: Path) -> list[object]:
    x, y = make_regression(5000 + ROWS, 30, n_informative=20, noise=100, random_state=0)
    x, y = x.astype(np.float32), (y > 0).astype(int) if "classifier" in name else y
    model = as_onnx(MODELS[name].fit(x[ROWS:], y[ROWS:]), x, zipmap=False)
    bundle = publish(pack(compile_model(model, arithmetic="exact"), {}), folder)
    rows = {model.graph.input[0].name: x[:ROWS]}
    plain, exact = (
        [make(threads=threads) for threads in (1, 2)]
        for make in (
            partial(open_session, model.SerializeToString(), optimise=True),
            partial(Engine, bundle, device="cpu"),
        )
    )
    line: list[object] = [name]
    line.append(", ".join(str(changed(partial(run_session, s), rows)) for s in plain))
    line.append(", ".join(str(changed(engine.run, rows)) for engine in exact))
    for size in SIZES:
        part = take(rows, slice(size))
        times = median_seconds([partial(plain[0].run, None, part), partial(exact[0].run, part)], 1)
        line.append(f"{times[1] / times[0]:.2f} ({1e3 * times[0]:.2g})")
    return line


if __name__ == "__main__":
    ort.set_default_logger_severity(3)  # The converters declare a label's shape wrongly.
    with tempfile.TemporaryDirectory() as folder:
        lines = [compare(name, Path(folder, str(place))) for place, name in enumerate(MODELS)]
    print_table(
        ["Model", "Changed, plain", "Changed, exact", *(f"{n} a run" for n in SIZES)], lines
    )
