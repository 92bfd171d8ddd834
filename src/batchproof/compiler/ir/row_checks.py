"""Checks that a graph makes of each row, and the output that reports them.

A check sums zeros, ones and NaNs, which gives one result in any order.
"""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import PASSED, TensorSpec
from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.layout import Layout


class UnknownRowsError(Exception):
    """It is not known which of a tensor's values belong to which row."""


def require(condition: Value, rows: Layout, message: str) -> None:
    """Refuse a row unless `condition` holds throughout it."""
    require_zero(condition.op("Where", 0.0, 1.0), rows, message)


def require_zero(faults: Value, rows: Layout, message: str) -> None:
    """Make a check of `faults`, which has the rank of `rows`, and holds rows as it does."""
    if not rows.rows_known or rows.inner is None:
        raise UnknownRowsError
    builder = faults.builder
    others = [axis for axis in range(rows.rank) if axis not in rows.row_axes]
    is_matrix = others == [1] and rows.row_length == 1
    if others:
        faults = faults.reduce("ReduceSum", others, keep=is_matrix)
    if rows.row_length > 1:  # The rows share their axis, as [outer, rows, inner].
        count = Value(builder, builder.graph.inputs[0].name).op("Shape", end=1)
        outer, inner = (-1, rows.inner) if rows.row_length // rows.inner > 1 else (1, -1)
        shape = builder.op("Concat", integers([outer]), count, integers([inner]), axis=0)
        faults = faults.op("Reshape", shape).reduce("ReduceSum", [0, 2], keep=False)
    if not is_matrix:
        faults = faults.reshape(-1, 1)
    builder.graph.checks[faults.name] = message


def report_checks(graph: Graph, outputs: Sequence[TensorSpec], dtype: type[np.floating]) -> None:
    """Add the output `PASSED`. A failed row's floats become NaN, for servers that ignore it."""
    if not graph.checks:
        return
    builder, count = Builder(graph, dtype), float(len(graph.checks))
    faults = builder.concat([Value(builder, name) for name in graph.checks], axis=1)
    passed = faults.op("Equal", 0.0).op("Where", count, np.arange(count))
    passed = passed.reduce("ReduceMin", [1], keep=False)
    good = passed.op("Equal", count)
    for spec in outputs:
        if spec.dtype in ("float32", "float64") and graph.producer(spec.name):
            answer = Value(builder, graph.rename(spec.name))
            nan = Value(builder, graph.add_constant(np.array(np.nan, spec.dtype), "nan"))
            kept = good.reshape(-1, *[1] * len(spec.shape)).op("Where", answer, nan)
            builder.name(kept, spec.name)
    builder.name_output(passed.cast(np.int32), PASSED)
