"""The inputs of a pipeline's graph, from which it makes one matrix of all the columns."""

import re
from collections.abc import Mapping

import numpy as np
from msgspec import structs

from batchproof.bundle.manifest import Column, TensorSpec
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.forest import ML
from batchproof.compiler.ir.graph import Graph
from batchproof.schema.cells import UNSEEN
from batchproof.schema.table_input import FEATURES

# The matrix of all the columns that the model was fitted on. The inputs have only those it uses.
ALL_COLUMNS = "all_columns"


def add_inputs(
    graph: Graph, used: Mapping[int, Column], count: int, *, by_column: bool
) -> tuple[Column, ...]:
    """One input, or one for each column. Returns the columns as those inputs hold them."""
    builder, columns = Builder(graph, np.float64), list(used.values())
    steps, graph.nodes = graph.nodes, []
    if by_column:
        columns = [_as_text(column) for column in columns]
        matrix = builder.concat([_column_input(builder, column) for column in columns], axis=1)
    else:
        graph.inputs = [TensorSpec(FEATURES, "float64", (len(used),))]
        matrix = Value(builder, FEATURES)
    if len(used) < count:
        places = np.zeros(count, np.int64)
        places[list(used)] = range(len(used))
        matrix = matrix.op("Gather", places, axis=1)
    builder.name(matrix, ALL_COLUMNS)
    graph.nodes += steps
    return tuple(columns)


def _as_text(column: Column) -> Column:
    """A tensor of text has the empty one for a missing value, so that must not be a category."""
    if column.kind != "category" or not column.categories or "" in column.categories:
        return column
    categories = (*column.categories, "") if column.missing else column.categories
    return structs.replace(column, kind="text", categories=categories)


def _column_input(builder: Builder, column: Column) -> Value:
    """It is named as skl2onnx would name it."""
    graph, name = builder.graph, re.sub(r"[^\w+]", "_", column.name)
    while name in {
        *graph.taken,
        *graph.outputs,
        *(spec.name for spec in graph.inputs),
        ALL_COLUMNS,
    }:
        name += "_"
    graph.taken.add(name)
    graph.inputs.append(TensorSpec(name, "object" if column.kind == "text" else "float64", (1,)))
    if column.kind != "text":
        return Value(builder, name)
    codes = Value(builder, name).op(
        "LabelEncoder",
        keys_strings=[text.encode() for text in column.categories],
        values_floats=[float(i) if text else np.nan for i, text in enumerate(column.categories)],
        default_float=float(UNSEEN),
    )
    graph.nodes[-1].domain = ML
    return codes.cast(np.float64)
