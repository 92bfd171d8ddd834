"""Asking a fitted object for its own answers. Nothing here knows how export reads it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchproof.compiler.frontend.imported import RawColumns
from batchproof.tensors import Array


def own_scores(model: Any, rows: Any) -> Array:
    from sklearn.base import is_regressor

    methods = ["predict_proba", "decision_function", "transform", "predict"]
    method = "predict" if is_regressor(model) else next(x for x in methods if hasattr(model, x))
    scores = getattr(model, method)(rows)
    if isinstance(scores, list):  # It has one array for each label.
        return np.stack(scores, axis=1)
    return np.asarray(scores.toarray() if hasattr(scores, "toarray") else scores)


def blanks_of(model: Any, rows: Any) -> list[Any]:
    """For each column, whether its user writes a missing value as NaN or as None.

    scikit-learn tells them apart. Where the rows have no blank, an encoder may have learned one.
    """
    usual = None if _has_learned_none(model, set()) else np.nan
    blanks: list[Any] = []
    for index in range(rows.shape[1]):
        cells = rows.iloc[:, index] if hasattr(rows, "iloc") else rows[:, index]
        if cells.dtype != object:
            blanks.append(np.nan)
        else:
            blanks.append(next((cell for cell in cells if is_blank(cell)), usual))
    return blanks


def is_blank(cell: Any) -> bool:
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>")


def _has_learned_none(part: Any, seen: set[int]) -> bool:
    if id(part) in seen:
        return False
    seen.add(id(part))
    if isinstance(part, list | tuple):
        return any(_has_learned_none(each, seen) for each in part)
    if not type(part).__module__.startswith("sklearn.") or not hasattr(part, "__dict__"):
        return False
    if any(category is None for own in vars(part).get("categories_", ()) for category in own):
        return True
    return any(_has_learned_none(each, seen) for each in vars(part).values())


def as_fitted(columns: RawColumns, like: Any, blanks: Sequence[Any], *, by_name: bool) -> Any:
    """The columns as a DataFrame or an array with the types of `like`, as far as they fit them.

    A column that is not given is filled from `like`.
    """
    if not hasattr(like, "columns"):
        cells = np.array(list(map(_with_blank, columns.values(), blanks)), object).T
        return cells if like.dtype.kind in "OUS" else _as_numbers(cells, like.dtype)
    import pandas as pd

    count = len(next(iter(columns.values())))
    given = columns if by_name else dict(zip(like.columns, columns.values(), strict=True))
    frame = {}
    for name, blank in zip(like.columns, blanks, strict=True):
        if name in given:
            frame[name] = _as_series(given[name], like[name].dtype, blank)
        else:
            frame[name] = like[name].iloc[np.arange(count) % len(like)].reset_index(drop=True)
    return pd.DataFrame(frame)


def _with_blank(given: Any, blank: Any) -> Array:
    """If the cells have both None and NaN, they stay as they are."""
    cells = np.array(given)
    if cells.dtype.kind != "O":
        return cells
    absent = np.array([is_blank(cell) for cell in cells], bool)
    if len({str(cell) for cell in cells[absent]}) == 1:
        cells[absent] = blank
    return cells


def as_categories(cells: Any, known: list[Any], *, ordered: bool = False) -> Any:
    """A pandas category with the known values first. A value may be given as its text."""
    import pandas as pd

    by_text = {str(value): value for value in known}
    values = [by_text.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]
    index = pd.Index(known)
    new = pd.Index(pd.unique(pd.Series(values, dtype=object).dropna())).difference(index, False)
    if index.dtype.kind in "iuf":
        values = [float(x) if isinstance(x, str) else x for x in values]
        new = pd.Index([float(x) for x in new]).astype(index.dtype)
    return pd.Series(pd.Categorical(values, index.append(new) if len(new) else index, ordered))


def _as_series(cells: Any, dtype: Any, blank: Any) -> Any:
    import pandas as pd

    if isinstance(dtype, pd.CategoricalDtype):
        return as_categories(cells, list(dtype.categories.to_numpy()), ordered=dtype.ordered)
    if dtype.kind in "biuf":
        numbers = _with_blank(cells, np.nan)
        return pd.Series(_as_numbers(numbers, getattr(dtype, "numpy_dtype", dtype)))
    return pd.Series(_with_blank(cells, blank), dtype=dtype)


def _as_numbers(cells: Array, dtype: Any) -> Array:
    """In `dtype`, unless that holds only whole numbers and these are not."""
    floats = cells.astype(np.float64)
    if dtype.kind == "f":
        return floats.astype(dtype)
    with np.errstate(invalid="ignore"):
        fits = (floats.astype(dtype) == floats).all()
    if not fits:
        return floats
    return floats.astype(dtype) if dtype.kind == "b" else cells.astype(dtype)
