"""Norms within a row: one formula, along different axes."""

from collections.abc import Sequence
from math import inf, prod, sqrt

import numpy as np

from batchproof.compiler.exact import grid
from batchproof.compiler.exact.context import LARGEST_FLOAT32, Context
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.ir.row_checks import require
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Use,
    along_axis,
    at_most,
    largest_bound,
    within_a_row,
)
from batchproof.compiler.operators.reductions import mean

_SMALLEST_FLOAT32 = float(np.finfo(np.float32).smallest_normal)


def epsilon(norm: Node) -> float:
    return float(np.float32(norm.attrs.get("epsilon", 1e-5)))


def layer_norm(context: Context, node: Node) -> list[Value]:
    """RMSNormalization is the same, but for the mean."""
    x, layout = context.first(node)
    axes = range(node.attrs.get("axis", -1) % layout.rank, layout.rank)
    centre = mean(x, axes, layout)
    centred = x if node.op == "RMSNormalization" else x - centre
    deviation = _deviation(context, node, centred, axes, layout)
    y = _checked(context, node, centred / deviation)
    scale, bias = node.input(1), node.input(2)
    if not (context.is_constant(scale) and (context.constant(scale) == 1).all()):
        y = y * context.value(scale)
    if bias:
        y = y + context.value(bias)
    return [y, centre, 1.0 / deviation]


def group_norm(context: Context, node: Node) -> Value:
    """InstanceNormalization is the same, with a group for each channel."""
    x, layout = context.first(node)
    groups = node.attrs.get("num_groups", layout.shape[1])
    grouped = layout.reshaped(lambda shape: (shape[0], groups, prod(shape[1:]) // groups))
    flat = x.reshape(0, groups, -1)
    centred = flat - mean(flat, [2], grouped)
    normal = centred / _deviation(context, node, centred, [2], grouped)
    # Up to opset 18, a group norm has a scale for each group, and not for each channel.
    scale, bias = (context.constant(name)[:, None] for name in node.inputs[1:])
    y = normal.reshape(0, len(scale), -1) * scale + bias
    return _checked(context, node, y.op("Reshape", x.op("Shape")))


def lp_norm(context: Context, node: Node) -> Value:
    (x, layout), axis = context.first(node), node.attrs.get("axis", -1)
    if node.attrs.get("p", 2) == 1:
        size = grid.exact_sum(abs(x), [axis], layout.terms([axis]))
    else:
        total = grid.exact_sum((x * x).known_nonnegative(), [axis], layout.terms([axis]))
        vanishes = total.op("Greater", 0.0).op("And", total.op("Less", _SMALLEST_FLOAT32))
        _refuse_lost_squares(node, total.op("Greater", LARGEST_FLOAT32).op("Or", vanishes), layout)
        size = total.op("Sqrt")
    return x / size.op("Equal", 0.0).op("Where", 1.0, size)


def _deviation(
    context: Context, node: Node, x: Value, axes: Sequence[int], layout: Layout
) -> Value:
    variance = mean((x * x).known_nonnegative(), axes, layout)
    if not context.is_narrow and context.bounds[node.inputs[0]] > grid.LARGEST_FLOAT32_TERM:
        overflows = variance.op("Greater", LARGEST_FLOAT32 / layout.terms(axes))
        _refuse_lost_squares(node, overflows, layout)
    return (variance + epsilon(node)).op("Sqrt")


def _refuse_lost_squares(node: Node, lost: Value, layout: Layout) -> None:
    """Where float32 cannot hold a sum of squares, the source gives zeros in place of a norm."""
    if layout.dtype != np.float64 and layout.from_rows and layout.rows_known:
        require(lost.op("Not"), layout, f"The squares of the values at {node} do not fit float32.")


def _checked(context: Context, node: Node, y: Value) -> Value:
    return y if epsilon(node) > 0 else context.watch(y, node)


def _layer_axes(use: Use) -> Sequence[int]:
    return range(use.node.attrs.get("axis", -1) % use.x.rank, use.x.rank)


def _norm_bound(use: Use, terms: int) -> float:
    """No value is more than sqrt(terms) deviations out. The mean and 1/deviation have no bound."""
    if epsilon(use.node) < 0 or any(use.node.outputs[1:]):
        return inf
    return sqrt(terms) * use.bound(1) + use.bound(2)


def _layer_norm_in_float32(use: Use) -> bool:
    return (
        len(_layer_axes(use)) == 1
        and use.x.terms([-1]) <= grid.MOST_FLOAT32_TERMS
        and largest_bound(use) <= grid.LARGEST_FLOAT32_TERM
        and epsilon(use.node) >= grid.TINY_FLOAT32 / 2
    )


def _layer_norm(example: Example) -> Operator:
    return Operator(
        Kind.SUM,
        layer_norm,
        example,
        lambda use: _norm_bound(use, use.x.terms(_layer_axes(use))),
        axes=_layer_axes,
        in_float32=_layer_norm_in_float32,
    )


def _group_norm(op: str) -> Operator:
    return Operator(
        Kind.SUM,
        group_norm,
        Example(f"y = {op}(x, scale, bias)", x=(4, 6), scale=(4,), bias=(4,), opset=21),
        lambda use: _norm_bound(use, use.x.terms(within_a_row(use))),
        axes=within_a_row,
    )


OPERATORS = {
    "GroupNormalization": _group_norm("GroupNormalization<num_groups=2>"),
    "InstanceNormalization": _group_norm("InstanceNormalization"),
    "LayerNormalization": _layer_norm(
        Example("y = LayerNormalization(x, scale, bias)", scale=(8,), bias=(8,))
    ),
    "RMSNormalization": _layer_norm(
        Example("y = RMSNormalization(x, scale)", scale=(8,), opset=23)
    ),
    "LpNormalization": Operator(
        Kind.SUM, lp_norm, Example("y = LpNormalization(x)"), at_most(1), axes=along_axis(-1)
    ),
}
