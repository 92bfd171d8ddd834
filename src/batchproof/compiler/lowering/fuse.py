"""Finding the layers that exporters spell out. Whole, they are far cheaper."""

import math
from dataclasses import replace
from itertools import permutations

import numpy as np

from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts


def fuse_layers(graph: Graph, layouts: Layouts) -> Graph:
    graph = graph.copy()
    finder = _Finder(graph)
    for node in graph.nodes:
        if node.op == "Div" and (found := finder.layer_norm(node, layouts[node.output].rank)):
            x, eps = found
            layout = layouts[node.output]
            if layout.shape[-1] > 0 and layout.dtype == np.float32:
                ones = graph.add_constant(np.ones(layout.shape[-1], np.float32), "ones")
                node.op, node.inputs, node.attrs = "LayerNormalization", [x, ones], {"epsilon": eps}
        elif node.op == "Mul" and (x := finder.gelu(node)):
            node.op, node.inputs = "Gelu", [x]
            graph.opsets = graph.opsets | {"": max(20, graph.opsets[""])}
        elif node.op == "Reshape" and (x := finder.flattened_softmax(node, layouts)):
            node.op, node.inputs, node.attrs = "Softmax", [x], {"axis": -1}
    return _scale_queries(graph.pruned(), layouts)


def _scale_queries(graph: Graph, layouts: Layouts) -> Graph:
    """Move attention's scale to the queries from the scores, of which there are far more."""
    finder = _Finder(graph)
    for node in [node for node in graph.nodes if node.op in ("Div", "Mul")]:
        scores, scale = node.inputs
        queries, keys = finder.reads("MatMul", scores)
        plain = queries and finder.scalar(scale) > 0 and graph.only_reader(scores)
        if plain and layouts[scores].is_open(-1) and layouts[scores].dtype == np.float32:
            scaled = Node(node.op, [queries, scale], [graph.fresh("queries")], name=node.name)
            product = replace(finder.makers[scores], inputs=[scaled.output, keys])
            graph.replace_node(node, scaled, replace(product, outputs=node.outputs))
    return graph.pruned()


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.constants = graph.constants
        self.makers = {name: node for node in graph.nodes for name in node.outputs}

    def layer_norm(self, node: Node, rank: int) -> tuple[str, float] | None:
        """x and eps, if the node is (x - mean) / sqrt(mean((x - mean)^2) + eps)."""
        centred, deviation = node.inputs
        x, mean = self.reads("Sub", centred)
        shifted, _ = self.reads("Sqrt", deviation)
        variance, eps = self.reads("Add", shifted)
        square = self.mean_of(variance, rank)
        base, exponent = self.reads("Pow", square)
        by_pow = base == centred and self.scalar(exponent) == 2
        squared = by_pow or self.reads("Mul", square) == (centred, centred)
        if x and self.mean_of(mean, rank) == x and squared and self.scalar(eps) > 0:
            return x, self.scalar(eps)
        return None

    def gelu(self, node: Node) -> str:
        """x, if the node is the product of x, 0.5 and 1 + erf(x / sqrt(2)), in any order."""
        for a, b in (node.inputs, node.inputs[::-1]):
            for half, x, gate in permutations([*self.reads("Mul", a), b]):
                erf = self.operand("Add", gate, 1)
                scaled, _ = self.reads("Erf", erf)
                divided = self.operand("Div", scaled, math.sqrt(2))
                inner = divided or self.operand("Mul", scaled, math.sqrt(0.5))
                if x and inner == x and self.scalar(half) == 0.5:
                    return x
        return ""

    def flattened_softmax(self, node: Node, layouts: Layouts) -> str:
        """x, if the node is its softmax along the last axis, as opsets before 13 are converted."""
        flat, _ = self.reads("Softmax", node.inputs[0])
        x = self.reads("Flatten", flat)[0] or self.reads("Reshape", flat)[0]
        if not x or self.makers[node.inputs[0]].attrs.get("axis", -1) != -1:
            return ""
        before, between, after = (layouts[name].shapes for name in (x, flat, node.output))
        last = [shape[-1:] for shape in before] == [shape[-1:] for shape in between]
        return x if last and before == after else ""

    def reads(self, op: str, name: str) -> tuple[str, str]:
        """The first two inputs of the node that makes a tensor, or "" if it is no such `op`."""
        node = self.makers.get(name)
        return (node.input(0), node.input(1)) if node and node.op == op else ("", "")

    def operand(self, op: str, name: str, number: float) -> str:
        """x, if the tensor is `x op number`."""
        a, b = self.reads(op, name)
        for x, other in [(a, b)] if op == "Div" else [(a, b), (b, a)]:
            if math.isclose(self.scalar(other), number, rel_tol=1e-7):
                return x
        return ""

    def mean_of(self, name: str, rank: int) -> str:
        """x, if the tensor is its mean along the last axis."""
        x, axes = self.reads("ReduceMean", name)
        kept = x and self.makers[name].attrs.get("keepdims", 1)
        return x if kept and self.scalar(axes) in (-1, rank - 1) else ""

    def scalar(self, name: str) -> float:
        """A constant's one value, or else NaN, which equals nothing."""
        value = self.constants.get(name)
        if value is None or value.size != 1 or value.ndim > 1:
            return math.nan
        return float(value.item())
