"""Checks on the integers that devices disagree on, in either arithmetic."""

import numpy as np

from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.ir.row_checks import UnknownRowsError, require
from batchproof.errors import BatchproofError


def guard_integers(graph: Graph, layouts: Layouts) -> Graph:
    """Check the integers on which devices disagree, before they are used.

    An index out of range is an error on the CPU, and gives zeros on CUDA. A division by zero is an
    error on one and any number on the other. So the graph refuses such a row itself, and goes on
    with a harmless value in its place.
    """
    graph = graph.copy()
    builder = Builder(graph, np.float32)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        second = layouts.get(node.input(1))
        try:
            if second and second.from_rows and second.dtype.kind in "iu" and node.op in _GUARDS:
                node.inputs[1] = _GUARDS[node.op](builder, node, layouts).name
        except UnknownRowsError:
            raise BatchproofError(
                f"Cannot export: {node} can fail on a row, and export cannot tell which of its "
                "values belong to which row. Keep rows on an axis of their own there."
            ) from None
        graph.nodes.append(node)
    return graph


def _index(builder: Builder, node: Node, layouts: Layouts) -> Value:
    data, rows = (layouts[name] for name in node.inputs[:2])
    index = Value(builder, node.inputs[1])
    first = node.attrs.get("batch_dims" if node.op.endswith("ND") else "axis", 0) % data.rank
    # For an ND operator, the last axis of the indices has one for each of several axes.
    end = first + (rows.shape[-1] if node.op.endswith("ND") else 1)
    sizes = data.shape[first:end]
    if _most_positions(builder.graph, index.name, layouts) <= min(sizes):
        return index
    fixed = len(sizes) == 1 and sizes[0] >= 0
    size = (
        builder.value(np.array(sizes[0], rows.dtype))
        if fixed
        else Value(builder, node.inputs[0]).op("Shape", start=first, end=end).cast(rows.dtype)
    )
    valid = index.op("GreaterOrEqual", -size).op("And", index.op("Less", size))
    takes = f", which takes {-sizes[0]} to {sizes[0] - 1}" if fixed else ""
    require(valid, rows, f"An index is out of range for {node}{takes}.")
    return valid.op("Where", index, np.zeros((), rows.dtype))


def _most_positions(graph: Graph, name: str, layouts: Layouts) -> float:
    """How many values an index can have, if it comes from an ArgMax as a label's does."""
    node = graph.producer(name)
    while node and node.op in ("Identity", "Reshape"):
        node = graph.producer(node.inputs[0])
    if node is None or node.op not in ("ArgMax", "ArgMin") or node.inputs[0] not in layouts:
        return np.inf
    return layouts[node.inputs[0]].terms([node.attrs.get("axis", 0)])


def _divisor(builder: Builder, node: Node, layouts: Layouts) -> Value:
    dtype = layouts[node.output].dtype
    x, divisor = (Value(builder, name).cast(np.int64) for name in node.inputs)
    lowest, minus_one, zero, one = np.array([np.iinfo(dtype).min, -1, 0, 1])
    bad = divisor.op("Equal", zero)
    # The lowest integer over -1 does not fit, and stops the process on x86.
    signed = np.array(dtype.kind == "i")
    bad = (
        x.op("Equal", lowest)
        .op("And", divisor.op("Equal", minus_one))
        .op("And", signed)
        .op("Or", bad)
    )
    require(bad.op("Not"), layouts[node.output], f"The integers of {node} cannot be divided.")
    return bad.op("Where", one, divisor).cast(dtype)


_GUARDS = {
    **dict.fromkeys(["Div", "Mod"], _divisor),
    **dict.fromkeys(
        ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"], _index
    ),
}
