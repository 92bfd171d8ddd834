"""Keeping the float32 rounding of what a tree reads.

Exact arithmetic and the float64 reference widen every value. But a threshold is often a value that
training saw, rounded to float32, and the wider value can fall on its other side. So these roundings
are marked with a Scaler that scales by 1: it does nothing to a float32, and both honour it.

Rounding a float64 sum, product, quotient or root of float32 values gives the float32 result, since
53 >= 2 * 24 + 2.
"""

import onnx

from batchproof_training.graph.builder import Value
from batchproof_training.graph.evaluate import element_types
from batchproof_training.graph.structure import Graph, Node
from batchproof_training.graph.tree_reference import ML

_ROUNDING = {"Add", "Cast", "Div", "Exp", "Log", "Mul", "Pow", "Reciprocal", "Sqrt", "Sub", "Sum"}
_HELD_EXACTLY = {onnx.TensorProto.BOOL, onnx.TensorProto.FLOAT}


def rounded(x: Value) -> Value:
    graph = x.builder.graph
    graph.nodes.append(_mark(x.name, graph.fresh("rounded")))
    return Value(x.builder, graph.nodes[-1].output)


def keep_rounding(graph: Graph) -> None:
    before = graph.pruned([n.inputs[0] for n in graph.nodes if n.op == "TreeEnsembleRegressor"])
    before.outputs = []
    types, from_rows = element_types(before), {spec.name for spec in graph.inputs}
    for node in before.nodes:
        if node.op in ("Shape", "Size") or from_rows.isdisjoint(node.reads()):
            continue
        from_rows.update(node.outputs)
        idle = node.op == "Cast" and types.get(node.inputs[0]) in _HELD_EXACTLY
        if node.op in _ROUNDING and not idle and types.get(node.output) == onnx.TensorProto.FLOAT:
            name, node.outputs = node.output, [graph.fresh(node.output)]
            graph.replace_node(node, node, _mark(node.output, name))


def _mark(read: str, made: str) -> Node:
    return Node("Scaler", [read], [made], {"offset": [0.0], "scale": [1.0]}, domain=ML)
