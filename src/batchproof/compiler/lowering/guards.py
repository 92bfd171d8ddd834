"""Checks on the integers that devices disagree on, in either arithmetic."""

import numpy as np

from batchproof.compiler.ir.builder import Builder
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.ir.row_checks import UnknownRowsError
from batchproof.compiler.operators import operator_for
from batchproof.errors import BatchproofError


def guard_integers(graph: Graph, layouts: Layouts) -> Graph:
    """The graph refuses such a row itself, and goes on with a harmless value in its place."""
    graph = graph.copy()
    builder = Builder(graph, np.float32)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        second, guard = layouts.get(node.input(1)), operator_for(node).guard
        try:
            if guard and second and second.from_rows and second.dtype.kind in "iu":
                node.inputs[1] = guard(builder, node, layouts).name
        except UnknownRowsError:
            raise BatchproofError(
                f"Cannot export: {node} can fail on a row, and export cannot tell which of its "
                "values belong to which row. Keep rows on an axis of their own there."
            ) from None
        graph.nodes.append(node)
    return graph
