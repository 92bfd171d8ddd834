"""Fitted models in memory. Each library is imported only once one of its objects is in hand."""

import hashlib
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import treelite

from batchproof.bundle.stats import Input
from batchproof.compiler.frontend.boosters import read_lightgbm, read_xgboost
from batchproof.compiler.frontend.imported import Imported, Library, RawColumns, plain_labels
from batchproof.compiler.frontend.opsets import opsets_of, upgraded
from batchproof.compiler.frontend.pytorch import import_module
from batchproof.compiler.frontend.treelite_model import Trees, import_trees
from batchproof.compiler.ir.forest import ML, ML_OPSET
from batchproof.compiler.ir.graph import IR_VERSION, OPSET, onnx_type
from batchproof.errors import BatchproofError, first_line
from batchproof.tensors import Array

_FORESTS = ("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting")
_TRIED_ROWS = 200


def import_fitted(model: Any, rows: Any) -> Imported:
    """`rows` is what the user gave to calibrate with. It shows the columns' types and shapes."""
    libraries = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
    if "torch" in libraries:
        imported = import_module(model, rows)
    elif "catboost" in libraries:
        imported = _catboost(model)
    elif trees := _trees(model, rows):
        imported = import_trees(trees, [])
    elif "sklearn" in libraries:
        imported = _scikit_learn(model, rows)
    else:
        raise BatchproofError(
            f"Cannot export a {type(model).__name__}. Give a path, a hub name, a PyTorch module, "
            "or a fitted model of LightGBM, XGBoost, CatBoost or scikit-learn."
        )
    assert isinstance(imported.file, onnx.ModelProto)
    digest = hashlib.sha256(imported.file.SerializeToString()).hexdigest()
    name = f"a {type(model).__name__} in memory"
    return replace(imported, inputs=[Input("source", name, digest)])


def _trees(model: Any, rows: Any, *, sparse: bool = False) -> Trees | None:
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "sklearn" in libraries:
        _check_fitted(model)
    if "lightgbm" in libraries:
        booster = getattr(model, "booster_", model)
        types = {
            str(n).replace(" ", "_"): str(t) for n, t in dict(getattr(rows, "dtypes", {})).items()
        }
        known = [
            i for i, name in enumerate(booster.feature_name()) if types.get(name) == "category"
        ]
        whole = len(known) == len(booster.pandas_categorical or ())
        trees = read_lightgbm(booster.model_to_string(), known if whole else ())
    elif "xgboost" in libraries:
        booster = model.get_booster() if hasattr(model, "get_booster") else model
        # What a sparse matrix leaves out is missing to XGBoost, and not zero.
        missing = 0.0 if sparse else getattr(model, "missing", None)
        kinds = dict(getattr(rows, "dtypes", {})).values()
        values = [kind.categories.tolist() for kind in kinds if str(kind) == "category"]
        trees = read_xgboost(
            bytes(booster.save_raw("json")), np.nan if missing is None else missing, values
        )
    elif (
        type(model).__name__.startswith(_FORESTS)
        and np.ndim(getattr(model, "classes_", [0])[0]) == 0
    ):
        trees = _forest(model)
    else:
        return None
    return replace(trees, classes=plain_labels(getattr(model, "classes_", ())))


def _forest(model: Any) -> Trees:
    binned = type(model).__name__.startswith("Hist")
    if binned and np.any(model.is_categorical_):
        raise BatchproofError(
            "Cannot export a HistGradientBoosting model with categorical columns of its own. Put "
            "an OrdinalEncoder or a OneHotEncoder before it in a Pipeline, or use LightGBM."
        )
    try:
        converted = treelite.sklearn.import_model(model)
    except (treelite.TreeliteError, NotImplementedError) as error:
        raise BatchproofError(f"Cannot read the model's trees: {first_line(error)}.") from error

    return Trees(
        model=converted,
        dtype="float64" if binned else "float32",
        names=list(getattr(model, "feature_names_in_", ())),
        takes_missing=model.__sklearn_tags__().input_tags.allow_nan,
        library=(_version("sklearn"), lambda rows: _scores(model, rows)),
    )


def _scikit_learn(model: Any, rows: Any) -> Imported:
    """skl2onnx converts it, in float64. It would narrow the thresholds of a last step of trees."""
    names = list(getattr(model, "feature_names_in_", ()))
    steps = [step for _, step in getattr(model, "steps", [("", model)])]
    if len(steps) > 1 and not (hasattr(rows, "shape") and (hasattr(rows, "dtypes") or not names)):
        raise BatchproofError(
            "A pipeline does not say what its columns hold. Pass some of its rows as `calibrate`, "
            "in the DataFrame or array that it was fitted on."
        )
    sample = rows[names].head(_TRIED_ROWS) if names and hasattr(rows, "dtypes") else None
    by_column = sample is not None and hasattr(steps[0], "transformers_")
    trees = None
    if len(steps) > 1:
        prepared = model[:-1].transform(rows[:_TRIED_ROWS] if sample is None else sample)
        trees = _trees(steps[-1], None, sparse=hasattr(prepared, "nnz"))
    narrow = not trees and any(hasattr(steps[-1], part) for part in ("tree_", "estimators_"))
    file = _convert(model[:-1] if trees else model, sample, by_column, narrow=narrow)
    classes: Any = getattr(model, "classes_", ())
    if trees:
        file = _joined(file, import_trees(trees, []).file, trees.dtype)
    elif len(classes) and np.ndim(classes[0]):  # It has several labels for a row.
        classes = ()
    alone = hasattr(model, "predict_proba") if len(classes) else len(file.graph.output) == 1
    if alone:
        del file.graph.output[:-1]

    def scores(columns: RawColumns) -> Array:
        if not names:
            return _scores(model, np.array(list(columns.values()), float).T)
        import pandas as pd

        frame = pd.DataFrame(dict(zip(names, columns.values(), strict=True)))
        return _scores(model, frame.where(frame.notna(), np.nan))

    library = Library(
        _version("sklearn"),
        scores,
        None if len(steps) > 1 or rows is not None else _normal_rows(names, model.n_features_in_),
    )
    return Imported(
        file=file,
        inputs=[],
        names=names,
        classes=plain_labels(classes),
        answers_alone=alone,
        library=library,
    )


def _convert(model: Any, sample: Any, by_column: bool, *, narrow: bool) -> onnx.ModelProto:
    import skl2onnx
    from skl2onnx.common import data_types

    number = data_types.FloatTensorType if narrow else data_types.DoubleTensorType
    types = [] if sample is None else list(sample.dtypes)
    # A category's own values say whether it is text.
    kinds = [
        getattr(kind, "categories", np.empty(0, "f8")).dtype if str(kind) == "category" else kind
        for kind in types
    ]
    tensors = [number if kind.kind in "biuf" else data_types.StringTensorType for kind in kinds]
    inputs = (
        [(name, tensor([None, 1])) for name, tensor in zip(sample.columns, tensors, strict=True)]
        if by_column
        else [("features", next(iter(tensors), number)([None, model.n_features_in_]))]
    )
    options = {"zipmap": False} if hasattr(model, "classes_") else None
    if options and not hasattr(model, "predict_proba"):
        options = None
    try:
        with warnings.catch_warnings(action="ignore"):
            converted: onnx.ModelProto = skl2onnx.convert_sklearn(
                model, "model", inputs, options=options, target_opset={"": OPSET, ML: ML_OPSET}
            )
        if not narrow:  # Some of its converters mix float32 constants into a float64 graph.
            onnx.shape_inference.infer_shapes(converted, check_type=True)
    except Exception as error:  # Each of its converters has its own.
        if not narrow and "double" in str(error).lower():
            return _convert(model, sample, by_column, narrow=True)
        raise BatchproofError(f"skl2onnx cannot convert the model: {first_line(error)}.") from error
    return converted


def _joined(front: onnx.ModelProto, back: Any, dtype: str) -> onnx.ModelProto:
    front, back = upgraded(front), onnx.compose.add_prefix(back, "last/", rename_outputs=False)
    made, wanted = [front.graph.output[0].name], [back.graph.input[0].name]
    front.graph.node.append(onnx.helper.make_node("Cast", made, wanted, to=onnx_type(dtype)))
    front.graph.node.extend(back.graph.node)
    front.graph.initializer.extend(back.graph.initializer)
    front.graph.output[0].CopyFrom(back.graph.output[0])
    opsets = opsets_of(front) | opsets_of(back)
    return onnx.helper.make_model(
        front.graph,
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets.items()],
        ir_version=IR_VERSION,
    )


def _catboost(model: Any) -> Imported:
    if not model.is_fitted():
        raise BatchproofError("The model has not been fitted.")
    names = list(model.feature_names_)
    if coded := [*model.get_cat_feature_indices(), *model.get_text_feature_indices()]:
        raise BatchproofError(
            f"Cannot export: CatBoost hashes the categories or texts of "
            f"{', '.join(repr(names[i]) for i in coded)}, which has no ONNX form. Encode those "
            "columns as numbers before fitting, or use LightGBM or XGBoost."
        )
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_model(path := str(Path(folder, "model.onnx")), format="onnx")
        except Exception as error:
            raise BatchproofError(f"CatBoost cannot write ONNX: {first_line(error)}.") from error
        file = onnx.load(path)
    del file.graph.output[:-1]

    def scores(columns: RawColumns) -> Array:
        return _scores(model, np.array(list(columns.values()), float).T)

    names = [] if names[0] == "0" else names
    return Imported(
        file=file,
        inputs=[],
        names=names,
        classes=plain_labels(model.classes_),
        answers_alone=True,
        library=Library(
            _version("catboost"), scores, _normal_rows(names, len(model.feature_names_))
        ),
    )


def _check_fitted(model: Any) -> None:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(model)
    except NotFittedError:
        raise BatchproofError("The model has not been fitted.") from None


def _scores(model: Any, rows: Any) -> Array:
    methods = ("predict_proba", "decision_function", "predict", "transform")
    scores = getattr(model, next(name for name in methods if hasattr(model, name)))(rows)
    if isinstance(scores, list):  # It has one array for each label.
        return np.stack(scores, axis=1)
    return np.asarray(scores.toarray() if hasattr(scores, "toarray") else scores)


def _normal_rows(names: Sequence[str], width: int) -> Mapping[str, Array]:
    values = np.random.default_rng(0).normal(size=(width, _TRIED_ROWS))
    return dict(zip(names or [f"features[{i}]" for i in range(width)], values, strict=True))


def _version(library: str) -> str:
    return f"{library} {sys.modules[library].__version__}"
