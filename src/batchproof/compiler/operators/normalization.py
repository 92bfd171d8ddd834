"""Norms within a row: one formula, along different axes."""

from collections.abc import Sequence
from math import prod

from batchproof.compiler.exact.context import Context, Rule
from batchproof.compiler.exact.grid import exact_sum
from batchproof.compiler.fold.affine import epsilon
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.operators.reductions import mean


def layer_norm(context: Context, node: Node) -> list[Value]:
    """RMSNormalization is the same, but for the mean."""
    x, layout = context.first(node)
    axes = range(node.attrs.get("axis", -1) % layout.rank, layout.rank)
    centre = mean(x, axes, layout)
    centred = x if node.op == "RMSNormalization" else x - centre
    deviation = _deviation(centred, axes, layout, node)
    y = _checked(context, node, centred / deviation)
    if not (context.is_constant(node.inputs[1]) and (context.constant(node.inputs[1]) == 1).all()):
        y = y * context.value(node.inputs[1])
    return [y + context.value(node.inputs[2]) if node.input(2) else y, centre, 1.0 / deviation]


def group_norm(context: Context, node: Node) -> Value:
    """InstanceNormalization is the same, with a group for each channel."""
    x, layout = context.first(node)
    groups = node.attrs.get("num_groups", layout.shape[1])
    grouped = layout.reshaped(lambda shape: (shape[0], groups, prod(shape[1:]) // groups))
    flat = x.reshape(0, groups, -1)
    centred = flat - mean(flat, [2], grouped)
    normal = centred / _deviation(centred, [2], grouped, node)
    # Up to opset 18, a group norm has a scale for each group, and not for each channel.
    scale, bias = (context.constant(name)[:, None] for name in node.inputs[1:])
    y = normal.reshape(0, len(scale), -1) * scale + bias
    return _checked(context, node, y.op("Reshape", x.op("Shape")))


def lp_norm(context: Context, node: Node) -> Value:
    (x, layout), axis = context.first(node), node.attrs.get("axis", -1)
    if node.attrs.get("p", 2) == 1:
        size = exact_sum(abs(x), [axis], layout.terms([axis]))
    else:
        size = exact_sum((x * x).known_nonnegative(), [axis], layout.terms([axis])).op("Sqrt")
    return x / size.op("Equal", 0.0).op("Where", 1.0, size)


def _deviation(x: Value, axes: Sequence[int], layout: Layout, node: Node) -> Value:
    return (mean((x * x).known_nonnegative(), axes, layout) + epsilon(node)).op("Sqrt")


def _checked(context: Context, node: Node, y: Value) -> Value:
    return y if epsilon(node) > 0 else context.watch(y, node)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization"], group_norm),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], layer_norm),
    "LpNormalization": lp_norm,
}
