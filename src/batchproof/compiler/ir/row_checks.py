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
    """`faults` has the rank of `rows`, and holds rows as it does."""
    if not rows.rows_known or rows.inner is None:
        raise UnknownRowsError
    others = [axis for axis in range(rows.rank) if axis not in rows.row_axes]
    plain = (others, rows.row_length) == ([1], 1)
    if others:
        faults = faults.reduce("ReduceSum", others, keep=plain)
    if rows.row_length > 1:
        outer, builder = rows.row_length // rows.inner, faults.builder
        count = Value(builder, builder.graph.inputs[0].name).op("Shape", end=1)
        before, after = (integers([size]) for size in ((-1, rows.inner) if outer > 1 else (1, -1)))
        apart = faults.op("Reshape", builder.op("Concat", before, count, after, axis=0))
        faults = apart.reduce("ReduceSum", [0, 2], keep=False)
    faults.builder.graph.checks[(faults if plain else faults.reshape(-1, 1)).name] = message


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
