"""Folding a norm into the linear layer before it.

    (x @ W + b) * scale + shift  =  x @ (W * scale) + (b * scale + shift)

The weights are always new constants, so a layer that shares the old ones is not touched.
"""

from dataclasses import replace

import numpy as np

from batchproof.compiler.fold.affine import Affine, DeclinedError, weights_of
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind
from batchproof.tensors import Array


def fold_backward(graph: Graph, layouts: Layouts, norm: Node, affine: Affine) -> Node:
    """Fold and remove `norm`, and return the layer that took it."""
    between: list[Node] = []
    name = norm.inputs[0]
    while True:
        node = graph.producer(name)
        if node is None:
            raise DeclinedError("no linear layer comes before it")
        is_layer = operator_for(node).kind is Kind.PRODUCT
        step = None if is_layer else _step_back(graph, node, affine)
        if graph.only_reader(name) is None:
            raise DeclinedError(f"the output of {node} has another reader")
        if step is None:
            break
        between.append(node)
        name, affine = step

    dtype = layouts[norm.output].dtype
    weight_index, weights, bias = _folded(graph, node, affine)
    node.inputs[weight_index] = graph.add_constant(weights, "folded_weights", dtype)
    bias_name = graph.add_constant(bias, "folded_bias", dtype)
    last = node
    if node.op == "MatMul":
        last = Node("Add", [node.output, bias_name], [graph.fresh("biased")])
        graph.replace_node(node, node, last)
    else:
        node.inputs[2:] = [bias_name]
        node.attrs = {k: v for k, v in node.attrs.items() if k not in ("alpha", "beta")}
    for passed in reversed(between):
        if passed.op == "Transpose":
            passed.inputs, last = [last.output], passed
        else:
            graph.nodes.remove(passed)
    last.outputs = [norm.output]
    graph.nodes.remove(norm)
    return node


def _step_back(graph: Graph, node: Node, affine: Affine) -> tuple[str, Affine]:
    """Move the affine map to the input of a transpose, or of arithmetic with a constant."""
    if node.op == "Transpose":
        order = node.attrs.get("perm", range(affine.rank)[::-1])
        return node.inputs[0], replace(affine, axis=order[affine.axis])
    if node.op in ("Add", "Sub", "Mul", "Div"):
        x, c = node.inputs
        if node.op in ("Add", "Mul") and x in graph.constants:
            x, c = c, x
        if c in graph.constants and (vector := affine.per_channel(graph.wide(c))) is not None:
            if node.op in ("Add", "Sub"):
                added = vector if node.op == "Add" else -vector
                return x, replace(affine, shift=affine.shift + added * affine.scale)
            if node.op == "Mul" or vector.all():
                factor = vector if node.op == "Mul" else 1 / vector
                return x, replace(affine, scale=affine.scale * factor)
    raise DeclinedError(f"it follows {node}, which is not a linear layer")


def _folded(graph: Graph, layer: Node, affine: Affine) -> tuple[int, Array, Array]:
    """Which input holds the layer's weights, their new value, and the new bias."""
    scale, shift = affine.scale, affine.shift
    # A product's weights are on the right or, applied to each row's matrix, on the left.
    index = 0 if layer.inputs[0] in graph.constants and "Conv" not in layer.op else 1
    weights = weights_of(graph, layer, index)
    if "Conv" in layer.op:
        groups = layer.attrs.get("group", 1) if layer.op == "ConvTranspose" else 1
        outputs = weights.shape[0] if layer.op == "Conv" else groups * weights.shape[1]
        _require_channels(layer, affine, 1, outputs)
        # Conv holds [outputs, ...]. ConvTranspose holds [inputs, outputs of the group, ...].
        factor = scale[:, None] if layer.op == "Conv" else scale.reshape(groups, -1)
        factor = np.repeat(factor, len(weights) // len(factor), axis=0)
        factor = factor.reshape(factor.shape + (1,) * (weights.ndim - 2))
        return index, weights * factor, weights_of(graph, layer, 2, 0.0) * scale + shift

    if weights.ndim < 2:
        raise DeclinedError(f"{layer} multiplies by a vector, and has no channels")
    transposed = layer.attrs.get("transB" if index else "transA", 0)
    outputs_last = bool(index) != bool(transposed)
    _require_channels(
        layer, affine, affine.rank - 2 + index, weights.shape[-1 if outputs_last else -2]
    )
    factor = (scale if outputs_last else scale[:, None]) * layer.attrs.get("alpha", 1.0)
    bias = weights_of(graph, layer, 2, 0.0) * layer.attrs.get("beta", 1.0)
    return index, weights * factor, bias * affine.along(scale) + affine.along(shift)


def _require_channels(layer: Node, affine: Affine, axis: int, count: int) -> None:
    if (affine.axis, len(affine.scale)) != (axis, count):
        raise DeclinedError(f"it is on another axis than the outputs of {layer}")
