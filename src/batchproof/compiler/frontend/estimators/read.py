"""From a fitted estimator and a few of its rows to a graph, its columns and its classes."""

import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import onnx

from batchproof.bundle.manifest import Column, Table
from batchproof.bundle.signature import PROBABILITIES, VALUE
from batchproof.compiler.frontend.classic import both_margins
from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.frontend.estimators.categorical import (
    is_large,
    unseen_category,
    with_cells,
)
from batchproof.compiler.frontend.estimators.composite import label_of
from batchproof.compiler.frontend.estimators.input_columns import ALL_COLUMNS, add_inputs
from batchproof.compiler.frontend.estimators.rules import Scores, predict, transform
from batchproof.compiler.frontend.estimators.symbolic import Feature, Features, InputColumn
from batchproof.compiler.frontend.imported import Imported, plain_labels
from batchproof.compiler.frontend.original import is_blank
from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.compiler.ir.forest import ML, ML_OPSET
from batchproof.compiler.ir.graph import OPSET, Graph
from batchproof.schema.table_input import FEATURES
from batchproof.tensors import Array

_SAMPLE_ROWS = 8


def read_estimator(model: Any, names: Sequence[str], rows: Any, blanks: Sequence[Any]) -> Imported:
    """`rows` is a DataFrame or an array, as the model was fitted on. `names` may be empty.

    `blanks` has what stands for a missing value in each column.
    """
    cells = [_cells(rows, index) for index in range(rows.shape[1])]
    labels = names or [f"{FEATURES}[{index}]" for index in range(len(cells))]
    inputs = list(map(InputColumn, labels, map(_is_text, cells), blanks))
    with warnings.catch_warnings(action="ignore"):
        graph, scores = _build(model, inputs, cells, rows)
        listed = [_accepted(model, rows, i, [*x.categories]) for i, x in enumerate(inputs)]
        # One step may refuse a category that another knows. The others must then come first.
        if any(len(x.categories) > len(own) for x, own in zip(inputs, listed, strict=True)):
            for column, accepted in zip(inputs, listed, strict=True):
                column.categories = {category: i for i, category in enumerate(accepted)}
            graph, scores = _build(model, inputs, cells, rows)
        used = {
            index: _describe(model, rows, index, column, listed[index])
            for index, column in enumerate(inputs)
            if column.used or not names
        }

    is_classifier = bool(scores.probabilities or scores.margins or scores.label)
    classes = plain_labels(model.classes_) if is_classifier else ()
    _name_outputs(scores, classes)
    first = model.steps[0][1] if hasattr(model, "steps") else model
    by_column = hasattr(first, "transformers_") or any(inputs[index].is_text for index in used)
    columns = add_inputs(graph, used, len(inputs), by_column=by_column and bool(names))
    return Imported(
        file=onnx.shape_inference.infer_shapes(graph.pruned().to_model()),
        inputs=[],
        table=Table(columns, "", (), (), imported=True, named=bool(names)),
        classes=classes,
        cutoff=scores.cutoff,
        answers_alone=len(graph.outputs) == 1,
        landmarks=[inputs[index].landmarks for index in used],
    )


def _cells(rows: Any, index: int) -> Array:
    return np.asarray(rows.iloc[:, index] if hasattr(rows, "iloc") else rows[:, index])


def _is_text(cells: Array) -> bool:
    """A whole number that float64 cannot hold is an ID or a code, and is matched as text is."""
    if cells.dtype.kind not in "iuO":
        return cells.dtype.kind not in "bf"
    present = [cell for cell in cells.tolist() if not is_blank(cell)]
    return not present or any(not isinstance(cell, Real) or is_large(cell) for cell in present)


def _build(
    model: Any, inputs: Sequence[InputColumn], cells: Sequence[Array], rows: Any
) -> tuple[Graph, Scores]:
    graph = Graph([], [], opsets={"": OPSET, ML: ML_OPSET})
    given = Value(Builder(graph, np.float64), ALL_COLUMNS)
    narrowed = formulas.rounded(given, np.float32)
    columns = [
        Feature(narrowed if own.dtype == np.float32 else given, len(inputs), index, source)
        for index, (source, own) in enumerate(zip(inputs, cells, strict=True))
    ]
    features = Features(columns, rows[:_SAMPLE_ROWS])
    if hasattr(model, "predict"):
        return graph, predict(model, features)
    return graph, Scores(values=transform(model, features).numbers())


def _name_outputs(scores: Scores, classes: Sequence[Any]) -> None:
    """The label is an output of its own unless the probabilities and the cutoff settle it."""
    outputs = dict(scores.others)
    if scores.values:
        outputs = {VALUE: scores.values}
    elif scores.probabilities:
        outputs = {PROBABILITIES: scores.probabilities}
    elif scores.margins:
        outputs = {"scores": both_margins(scores.margins) if len(classes) == 2 else scores.margins}
    if classes and (scores.label or not scores.probabilities):
        index = label_of(scores, len(classes))
        table = np.array(classes, object) if isinstance(classes[0], str) else integers(classes)
        names = Value(index.builder, index.builder.graph.add_constant(table, "classes"))
        outputs = {"label": names.op("Gather", index), **outputs}
    for name, value in outputs.items():
        value.builder.name_output(value.op("Identity"), name)


def _accepted(model: Any, rows: Any, index: int, categories: list[Any]) -> list[Any]:
    """The categories of a column that the whole model answers."""
    if not categories or _answers(model, rows, index, categories):
        return categories
    if len(categories) == 1:
        return []
    halves = categories[: len(categories) // 2], categories[len(categories) // 2 :]
    return [category for half in halves for category in _accepted(model, rows, index, half)]


def _describe(
    model: Any, rows: Any, index: int, source: InputColumn, categories: list[Any]
) -> Column:
    """The model is asked whether it takes a missing value in the column, and an unseen category."""
    # pandas would round large whole numbers to make room for a NaN.
    needs_value = source.needs_value or any(map(is_large, categories))
    missing = not needs_value and _answers(model, rows, index, [source.blank])
    if not (categories or source.is_text):
        return Column(source.name, "number", missing=missing)
    unseen = unseen_category(list(source.categories), is_text=source.is_text)
    closed = not _answers(model, rows, index, [unseen])
    if source.is_text:
        return Column(source.name, "category", tuple(map(str, categories)), missing, closed)
    codes = tuple(str(float(value)).removesuffix(".0") for value in categories)
    return Column(source.name, "code", codes, missing, closed)


def _answers(model: Any, rows: Any, index: int, cells: Sequence[Any]) -> bool:
    method = model.predict if hasattr(model, "predict") else model.transform
    try:
        result = method(with_cells(rows, index, cells))
    except Exception:  # It is the user's model, and may raise anything.
        return False
    result = np.asarray(result.toarray() if hasattr(result, "nnz") else result)
    return result.dtype.kind != "f" or bool(np.isfinite(result).all())
