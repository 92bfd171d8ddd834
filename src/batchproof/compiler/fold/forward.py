"""Folding a norm into the linear layer after it.

(x * scale + shift) @ W + b  =  x @ (scale[:, None] * W) + (shift @ W + b)
"""

from math import prod

import numpy as np

from batchproof.compiler.fold.affine import Affine, DeclinedError, weights_of
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.ir.portable import total
from batchproof.tensors import Array


def fold_forward(graph: Graph, layouts: Layouts, norm: Node, affine: Affine) -> Node:
    """Fold and remove `norm`, and return the layer that took it."""
    shape = layouts[norm.output].shape
    first = layer = graph.only_reader(norm.output)
    name = norm.output
    if layer and layer.op == "Reshape" and layouts[layer.output].shape == (-1, prod(shape[1:])):
        # Flattened, each channel's values lie side by side.
        scale, shift = (np.repeat(v, prod(shape[2:])) for v in (affine.scale, affine.shift))
        affine, name = Affine(scale, shift, 1, 2), layer.output
        layer = graph.only_reader(name)
    if first is None or layer is None:
        raise DeclinedError("its own output is not read by one layer alone")
    if layer.op not in ("Gemm", "MatMul", "Conv") or layer.inputs[0] != name:
        raise DeclinedError("no dense layer comes after it")

    weights, bias = (_into_conv if layer.op == "Conv" else _into_dense)(graph, layer, affine)
    dtype = layouts[norm.output].dtype
    layer.inputs[1:] = [
        graph.add_constant(weights, "folded_weights", dtype),
        graph.add_constant(bias, "folded_bias", dtype),
    ]
    if layer.op != "Conv":
        layer.op, layer.attrs = "Gemm", {}
    first.inputs[0] = norm.inputs[0]
    graph.nodes.remove(norm)
    return layer


def _into_dense(graph: Graph, layer: Node, affine: Affine) -> tuple[Array, Array]:
    weights = weights_of(graph, layer, 1)
    if affine.rank != 2 or weights.ndim != 2 or layer.attrs.get("transA"):
        raise DeclinedError(f"it is on another axis than the inputs of {layer}")
    weights = (weights.T if layer.attrs.get("transB") else weights) * layer.attrs.get("alpha", 1.0)
    bias = weights_of(graph, layer, 2, 0.0) * layer.attrs.get("beta", 1.0)
    return affine.scale[:, None] * weights, total(affine.shift[:, None] * weights) + bias


def _into_conv(graph: Graph, layer: Node, affine: Affine) -> tuple[Array, Array]:
    if any(layer.attrs.get("pads", ())) or layer.attrs.get("auto_pad", b"").startswith(b"SAME"):
        raise DeclinedError(f"{layer} after it pads with zeros, which the shift must not reach")
    weights = weights_of(graph, layer, 1)  # [outputs, inputs of the group, ...]
    groups = layer.attrs.get("group", 1)
    scale, shift = (
        np.repeat(vector.reshape(groups, -1), len(weights) // groups, axis=0).reshape(
            weights.shape[:2] + (1,) * (weights.ndim - 2)
        )
        for vector in (affine.scale, affine.shift)
    )
    moved = total((weights * shift).reshape(len(weights), -1), 1)
    return weights * scale, moved + weights_of(graph, layer, 2, 0.0)
