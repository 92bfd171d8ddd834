"""Fitted models in memory. Each library is imported only once one of its objects is in hand."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from batchproof.bundle.stats import Input
from batchproof.compiler.frontend.boosters import read_booster
from batchproof.compiler.frontend.estimators.read import read_estimator
from batchproof.compiler.frontend.estimators.rules import library_of
from batchproof.compiler.frontend.imported import Imported, Library, RawColumns, plain_labels
from batchproof.compiler.frontend.original import as_fitted, blanks_of, own_scores
from batchproof.compiler.frontend.pytorch import import_module
from batchproof.compiler.frontend.treelite_model import import_trees
from batchproof.errors import BatchproofError, InputError
from batchproof.schema.names import match_names


def import_fitted(model: Any, rows: Any) -> Imported:
    """`rows` is what the user gave to calibrate with. It shows the columns' types and shapes."""
    library = library_of(model)
    if any(kind.__module__.startswith("torch.") for kind in type(model).__mro__):
        imported = import_module(model, rows)
    elif library in ("lightgbm", "xgboost"):
        _check_fitted(model)
        imported = import_trees(read_booster(model, rows), [])
    elif library:
        _check_fitted(model)
        imported = _estimator(model, library, rows)
    else:
        raise BatchproofError(
            f"Cannot export a {type(model).__name__}. Give a path, a hub name, a PyTorch module, "
            "or a fitted model of LightGBM, XGBoost, CatBoost or scikit-learn."
        )
    assert isinstance(imported.file, onnx.ModelProto)
    digest = hashlib.sha256(imported.file.SerializeToString()).hexdigest()
    name = f"a {type(model).__name__} in memory"
    return replace(imported, inputs=[Input("source", name, digest)])


def _estimator(model: Any, library: str, given: Any) -> Imported:
    names, width = _columns(model)
    rows = _rows(model, names, width, given)
    names = [str(name) for name in rows.columns] if names else []
    blanks = blanks_of(model, rows)
    imported = read_estimator(model, names, rows, blanks)

    has_scores = hasattr(model, "predict_proba") or hasattr(model, "decision_function")
    only_labels = bool(imported.classes) and not has_scores

    def labels(columns: RawColumns) -> Any:
        return np.ravel(model.predict(as_fitted(columns, rows, blanks, by_name=bool(names))))

    def scores(columns: RawColumns) -> Any:
        if only_labels:
            return np.searchsorted(model.classes_, labels(columns))
        return own_scores(model, as_fitted(columns, rows, blanks, by_name=bool(names)))

    original = Library(
        f"{library} {sys.modules[library].__version__}",
        scores,
        takes_table=True,
        classes=plain_labels(model.classes_) if imported.classes else (),
        labels=labels if imported.classes else None,
        only_labels=only_labels,
    )
    return replace(imported, library=original)


def _columns(model: Any) -> tuple[list[str], int | None]:
    """The names that a model was fitted on, if it has any, and its number of columns."""
    is_catboost = library_of(model) == "catboost"
    given = getattr(model, "feature_names_" if is_catboost else "feature_names_in_", ())
    names = [str(name) for name in given]
    width = len(names) or getattr(model, "n_features_in_", None)
    # These are what CatBoost and LightGBM call the columns of an array.
    return [] if names[:1] in (["0"], ["Column_0"]) else names, width


def _rows(model: Any, names: Sequence[str], width: int | None, given: Any) -> Any:
    """Some rows in the form that the model was fitted on: the user's, or else ones."""
    if hasattr(given, "columns") and not hasattr(given, "iloc"):
        given = given.to_pandas()
    if hasattr(given, "shape") and not given.shape[0]:
        raise BatchproofError("There are no rows to calibrate with.")
    if names and hasattr(given, "columns"):
        try:
            return given[match_names(names, given.columns)]
        except InputError as error:
            raise BatchproofError(f"Cannot use the rows to calibrate with. {error}") from None
    if not names and np.ndim(given) == 2 and hasattr(given, "shape"):
        if width not in (None, given.shape[1]):
            raise BatchproofError(
                f"The rows to calibrate with have {given.shape[1]} columns, and the model takes "
                f"{width}. Leave out a target or an ID with `ignore`."
            )
        return given if width is None or 0 in getattr(given, "columns", ()) else np.asarray(given)
    has_steps = any(hasattr(part, "steps") for part in (model, *model.get_params().values()))
    if has_steps or width is None or np.any(getattr(model, "is_categorical_", None)):
        raise BatchproofError(
            "The model does not say what its columns hold. Pass some of its rows as `calibrate`, "
            "in the DataFrame or array that it was fitted on."
        )
    if not names:
        return np.ones((2, width))
    import pandas as pd

    return pd.DataFrame(np.ones((2, width)), columns=names)


def _check_fitted(model: Any) -> None:
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        if library_of(model) == "catboost":
            if not model.is_fitted():
                raise NotFittedError
        elif hasattr(model, "fit"):
            check_is_fitted(model)
    except NotFittedError:
        raise BatchproofError("The model has not been fitted.") from None
