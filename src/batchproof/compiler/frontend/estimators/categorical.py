"""Encoders. They need no formulas: each is run on all of a column's categories, on an unseen one
and on a missing value, and the graph looks up what it answered.
"""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse

from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.frontend.estimators.rules import ANY, TRANSFORMS, rule, run
from batchproof.compiler.frontend.estimators.symbolic import (
    Feature,
    Features,
    columns_of,
    join,
    lacks_text,
)
from batchproof.compiler.frontend.original import is_blank
from batchproof.compiler.ir.builder import Value
from batchproof.errors import BatchproofError
from batchproof.tensors import Array

# The categories that are encoded in one call. A one-hot row is as wide as all of them.
_CHUNK = 256


@rule(TRANSFORMS, "OneHotEncoder OrdinalEncoder TargetEncoder", ANY)
def encode(step: Any, features: Features) -> list[Feature]:
    return _tabulate(step, features, dict(enumerate(step.categories_)))


@rule(TRANSFORMS, "category_encoders", ANY)
def encode_named_columns(step: Any, features: Features) -> list[Feature]:
    """These encoders take a whole table, and pass on the columns that are not among their own."""
    mapping = getattr(getattr(step, "ordinal_encoder", None) or step, "mapping", None)
    if isinstance(mapping, list):
        mapping = {entry["col"]: entry["mapping"] for entry in mapping}
    if mapping is None or type(step).__name__ == "MultiHotEncoder":
        raise BatchproofError(
            f"Cannot export a {type(step).__name__}, since it has no list of its categories."
        )
    given = list(step.feature_names_in_)
    categories = {
        given.index(name): list(getattr(own, "index", own)) for name, own in mapping.items()
    }
    passed = {
        index: features.columns[given.index(name)]
        for index, name in enumerate(step.get_feature_names_out())
        if name in given and name not in mapping
    }
    return _tabulate(step, features, categories, passed)


def look_up(column: Feature, categories: Sequence[Any], table: Array) -> Value:
    """A row of `table`: the first if unseen, the second if missing, and then each category's."""
    x, source = join([column]), column.source
    if not (source and source.is_text):
        if any(isinstance(category, str) for category in categories):
            raise lacks_text(column)
        keys = np.array([source.code(c) if source else c for c in categories], np.float64)
        # The first of the largest is the default, if nothing matches.
        found = x.op("Equal", np.append([np.nan, np.nan], keys)).cast(np.float64)
        row = found.op("ArgMax", axis=1, keepdims=1)
        row = x.op("IsNaN").op("Where", np.ones((), np.int64), row)
        return x.builder.op("Gather", table, row.squeeze(1))
    codes = [int(source.code(category)) for category in categories]
    # Another step may add categories later. They and the unseen index, -1, go to `past`.
    past = len(source.categories)
    rows = np.zeros(past + 2, np.int64)
    rows[codes], rows[past + 1] = 2 + np.arange(len(codes)), 1
    known = x.op("GreaterOrEqual", 0.0).op("And", x.op("Less", float(past)))
    place = known.op("Where", x, x.op("IsNaN").op("Where", past + 1.0, float(past)))
    return x.builder.op("Gather", table[rows], place.cast(np.int64).squeeze(1))


def _tabulate(
    step: Any,
    features: Features,
    categories: Mapping[int, Sequence[Any]],
    passed: Mapping[int, Feature] | None = None,
) -> list[Feature]:
    """An output belongs to the input that it changes with. `passed` are those that are copies."""
    (usual,) = _dense(run(step, "transform", features.sample[:1]))
    outputs = dict(passed or {})
    for index, listed in categories.items():
        column = features.columns[index]
        known = [category for category in listed if not is_blank(category)]
        unseen = unseen_category(known, is_text=column.is_text)
        probes = [unseen, _blank(step, column, listed), *known]
        table, changed = _answers(step, features.sample, index, probes, usual)
        if outputs.keys() & set(changed):
            raise BatchproofError(f"Cannot export: {type(step).__name__} mixes its columns.")
        if changed:
            encoded = _encoded(column, known, table[:, changed])
            outputs.update(zip(changed, columns_of(encoded, len(changed)), strict=True))
        else:
            look_up(column, known, np.zeros((len(probes), 1)))  # It records the categories.
    if constant := [index for index in range(len(usual)) if index not in outputs]:
        anything = join([features.columns[next(iter(categories))]]).op("IsNaN")
        values = anything.op("Where", usual[constant], usual[constant])
        outputs.update(zip(constant, columns_of(values, len(constant)), strict=True))
    return [outputs[index] for index in range(len(usual))]


def _answers(
    step: Any, sample: Any, index: int, probes: Sequence[Any], usual: Array
) -> tuple[Any, list[int]]:
    """The step's outputs with each probe in one column, and which of them differ from `usual`.

    Where it raises, the row has the usual values. The model will refuse such a value.
    """
    parts, changed = [], np.zeros(len(usual), bool)
    waiting = [probes[start : start + _CHUNK] for start in range(2, len(probes), _CHUNK)]
    waiting = [probes[:1], probes[1:2], *waiting]
    while waiting:
        cells = waiting.pop(0)
        try:
            rows = _dense(step.transform(with_cells(sample, index, cells)))
        except Exception:  # It is the user's encoder, and may raise anything.
            if len(cells) > 1:
                waiting[:0] = [[cell] for cell in cells]
                continue
            rows = usual[None]
        changed |= ((rows != usual) & ~(np.isnan(rows) & np.isnan(usual))).any(axis=0)
        parts.append(sparse.csr_array(rows))
    return sparse.vstack(parts, format="csr"), np.flatnonzero(changed).tolist()


def _encoded(column: Feature, categories: Sequence[Any], table: Any) -> Value:
    """A one-hot table is not stored whole, since it grows with the square of the categories."""
    counts = np.diff(table.indptr)
    if counts.max() > 1 or (table.data != 1).any():
        return look_up(column, categories, table.toarray())
    hot = np.full((len(counts), 1), -1.0)
    hot[counts == 1, 0] = table.indices
    return formulas.one_hot(look_up(column, categories, hot), np.arange(table.shape[1]))


def with_cells(sample: Any, index: int, cells: Sequence[Any]) -> Any:
    """Copies of the sample's first row, each with one of the cells in a column."""
    if hasattr(sample, "iloc"):
        import pandas as pd

        rows = sample.iloc[[0] * len(cells)].reset_index(drop=True)
        values = pd.Series(cells, dtype=object)
        if _is_numeric(sample, index) and not any(is_large(cell) for cell in cells):
            values = values.astype(np.float64)
        if isinstance(rows.dtypes.iloc[index], pd.CategoricalDtype):
            known = rows.dtypes.iloc[index].categories
            new = [cell for cell in values.dropna() if cell not in known]
            values = values.astype(rows.iloc[:, index].cat.add_categories(new).dtype)
        rows.isetitem(index, values)
        return rows
    rows = sample[[0] * len(cells)].astype(np.float64 if _is_numeric(sample, index) else object)
    rows[:, index] = cells
    return rows


def _is_numeric(sample: Any, index: int) -> bool:
    cells = sample.iloc[:, index] if hasattr(sample, "iloc") else sample[:, index]
    return np.asarray(cells).dtype.kind in "biuf"


def is_large(cell: Any) -> bool:
    return isinstance(cell, Integral) and abs(int(cell)) > 2**53


def _blank(step: Any, column: Feature, listed: Sequence[Any]) -> Any:
    """A model has one missing value, where scikit-learn tells None from NaN."""
    blanks = [category for category in listed if is_blank(category)]
    if len(blanks) > 1:
        name = repr(column.source.name) if column.source else "a column"
        raise BatchproofError(
            f"Cannot export: {type(step).__name__} has None and NaN as two categories of {name}, "
            "and both are a missing value here. Fit it on rows that use only one of them."
        )
    if blanks:
        return blanks[0]
    return column.source.blank if column.source else np.nan


def unseen_category(known: Sequence[Any], *, is_text: bool) -> Any:
    if any(isinstance(category, str) for category in known) or (is_text and not known):
        return max(map(str, known), key=len, default="") + " (unseen)"
    if is_text:
        return max(known) + 1
    return 2.0 * float(max(map(abs, known), default=0)) + 1


def _dense(rows: Any) -> Array:
    """A column of text that is only passed on has no number, and is never looked up."""
    if hasattr(rows, "nnz"):
        return np.asarray(rows.toarray(), np.float64)
    rows = np.asarray(rows)
    if rows.dtype.kind == "O":
        is_number = np.vectorize(lambda cell: isinstance(cell, Real), otypes=[bool])
        rows = np.where(is_number(rows), rows, np.nan)
    return np.asarray(rows, np.float64)
