"""The last passes, which spell an exact graph to suit onnxruntime, and change no bit."""

from functools import cache

import numpy as np

from batchproof.compiler.ir.execute import inferred
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.tensors import Array

_BROADCASTING = ("Add", "Div", "Less", "LessOrEqual", "Max", "Min", "Mul", "Sub")
_PRODUCTS = ("Gemm", "MatMul")
# The optimiser may remove these, or move them out of the way.
_TRANSPARENT = ("Cast", "Expand", "Identity", "Reshape", "Slice", "Transpose")
_MOST_JOINED = 32


def shape_scalars(graph: Graph) -> None:
    """Make a scalar that meets a column a 1 by 1 matrix, which broadcasts 25 times as quickly."""
    shapes = {v.name: v.type.tensor_type.shape.dim for v in inferred(graph).graph.value_info}
    columns = {name for name, dims in shapes.items() if len(dims) > 1 and dims[-1].dim_value == 1}
    matrices = cache(lambda name: graph.add_constant(graph.constants[name].reshape(1, 1), "scalar"))
    scalars = {name for name, x in graph.constants.items() if not x.ndim and x.dtype.kind == "f"}
    for node in graph.nodes:
        if node.op in _BROADCASTING and not columns.isdisjoint(node.inputs):
            node.inputs = [matrices(name) if name in scalars else name for name in node.inputs]


def nest_concats(graph: Graph) -> None:
    """CUDA's Concat of more inputs copies their addresses from the host, which spoils a capture."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        while node.op == "Concat" and len(node.inputs) > _MOST_JOINED:
            parts = []
            for start in range(0, len(node.inputs), _MOST_JOINED):
                inputs = node.inputs[start : start + _MOST_JOINED]
                parts.append(Node("Concat", inputs, [graph.fresh("concat")], node.attrs))
            graph.nodes += parts
            node.inputs = [part.output for part in parts]
        graph.nodes.append(node)


def dodge_optimiser(graph: Graph) -> None:
    """We serve with the optimiser off, and other servers do not.

    Each rewrite only moves a sign, and hides one of the patterns that the optimiser looks for.
    """
    products: set[str] = set()
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.op in _PRODUCTS or (node.op in _TRANSPARENT and node.inputs[0] in products):
            products.add(node.output)
        elif node.op in ("Add", "Div", "Mul", "Sub"):
            _respell(graph, node, products)
        graph.nodes.append(node)


def _respell(graph: Graph, node: Node, products: set[str]) -> None:
    a, b = node.inputs
    if node.op in ("Add", "Mul") and (a in graph.constants or b in products):
        a, b = b, a
    scalar = _scalar(graph, b)
    # It deletes a step whose constant, rounded to float32, would change nothing.
    identity = 1 if node.op in ("Mul", "Div") else 0
    deleted = scalar is not None and scalar == identity
    if node.op in ("Add", "Sub") and deleted:  # x + c  as  c - -x
        node.inputs = [b if node.op == "Add" else _negated(graph, b), _negated(graph, a)]
        node.op = "Sub"
    elif node.op == "Add" and a in products:  # It would make the bias the start of the sum.
        node.op, node.inputs = "Sub", [a, _negated(graph, b)]
    elif node.op in ("Mul", "Div") and (
        deleted
        or (scalar is not None and a in products)  # It would make the factor the product's alpha.
        or (node.op == "Div" and _scalar(graph, a) == 1)  # It would turn (1/s) * x into x/s.
    ):
        node.inputs = [_negated(graph, a), _negated(graph, b)]


def _scalar(graph: Graph, name: str) -> Array | None:
    """A float constant that has one value, as the optimiser sees it."""
    value = graph.constants.get(name)
    if value is None or value.size != 1 or value.dtype.kind != "f":
        return None
    with np.errstate(over="ignore"):
        return value.astype(np.float32).reshape(())


def _negated(graph: Graph, name: str) -> str:
    if name in graph.constants:
        return graph.add_constant(-graph.constants[name], "negated")
    graph.nodes.append(Node("Neg", [name], [graph.fresh("neg")]))
    return graph.nodes[-1].output
