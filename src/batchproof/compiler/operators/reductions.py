"""Sums, means and softmax within a row."""

from collections.abc import Sequence
from functools import reduce
from math import gcd

import numpy as np

from batchproof.compiler.exact import functions
from batchproof.compiler.exact.context import Context, NoExactFormError, Rule
from batchproof.compiler.exact.grid import (
    exact_sum,
    snap_fractions,
    sum_of_fractions,
    sum_of_integers,
)
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.lowering.narrow import is_attention
from batchproof.compiler.operators.order import (
    LOWEST,
    as_int64,
    extreme_float,
    extreme_integer,
    length_of,
)

_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


def mean(x: Value, axes: Sequence[int], layout: Layout) -> Value:
    terms = layout.terms(axes)
    if layout.is_open(*axes):
        return exact_sum(x, axes, terms) / reduce(Value.__mul__, (length_of(x, n) for n in axes))
    # Beside one huge square, a long sum's grid in float32 would round the others to nothing. So
    # they are first added in fours, by Add nodes, which have one order.
    parts = gcd(terms, 4) if x.builder.dtype == np.float32 else 1
    if parts > 1:
        split = x.builder.several(parts, "Split", x, axis=-1, num_outputs=parts)
        x = reduce(Value.__add__, split).known_nonnegative(x.nonnegative)
    return exact_sum(x, axes, terms // parts) / float(terms)


def reduction(context: Context, node: Node) -> Value:
    (x, layout), op = context.first(node), _POOLS.get(node.op, node.op)
    axes = context.constant(node.inputs[1]).tolist() if node.input(1) else []
    if node.op in _POOLS:
        axes = list(range(2, layout.rank))
    elif not axes and not node.attrs.get("noop_with_empty_axes"):
        axes = list(range(layout.rank))
    keep = node.attrs.get("keepdims", 1)
    if not axes:  # Each value is a reduction by itself.
        x, layout, axes, keep = (
            x.unsqueeze(layout.rank),
            layout.reshaped(lambda s: (*s, 1)),
            [layout.rank],
            0,
        )
    if layout.dtype.kind == "f":
        result = _reduce_floats(context, op, x, axes, layout)
    else:
        result = _reduce_integers(op, as_int64(x, layout), axes, layout).cast(layout.dtype)
    return result if keep else result.squeeze(*axes)


def softmax(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    axes = [node.attrs.get("axis", -1)]
    terms, top = layout.terms(axes), x.reduce("ReduceMax", axes)
    # Where a mask hides every value, the source gives NaN. PyTorch's attention turns that into 0.
    mended = context.has_infinity and _replaces_nan_by_zero(context, node.output)
    shifted = x - (top.op("Max", context.lowest) if context.has_infinity else top)
    if context.has_infinity:  # A mask may also multiply an infinity by zero.
        valid = shifted.op("LessOrEqual", 0.0)
        context.require(
            valid if mended else valid.op("And", top.op("Greater", context.lowest)), node
        )
    if context.is_narrow:
        powers, whole = functions.rough_exp(shifted, context.narrowing.precision)
        weights = snap_fractions(powers, terms, whole)
        total = weights.reduce("ReduceSum", axes)
        return (weights * (1.0 / total.op("Max", 1.0))).known_nonnegative()
    if node.op == "Softmax" and is_attention(context.source, node.output):
        # Attention's weights need only be right to 3e-8 of their sum, as float32's sum of them is.
        powers = functions.exp_nonpositive(shifted, 5)
        weights = snap_fractions(powers, terms)
    else:
        powers = functions.exp_nonpositive(shifted)
        weights = functions.vanishing(powers)
    total = sum_of_fractions(powers, axes, terms)
    if node.op == "LogSoftmax":
        return shifted - functions.log(total)
    return (weights / (total.op("Max", 1.0) if mended else total)).known_nonnegative()


def _replaces_nan_by_zero(context: Context, name: str) -> bool:
    """Whether a tensor `x` is read only as `Where(IsNaN(x), 0, x)`."""
    readers = [node for node in context.source.nodes if name in node.inputs]
    if name in context.source.outputs or [node.op for node in readers] != ["IsNaN", "Where"]:
        return False
    test, (condition, instead, _) = readers[0].output, readers[1].inputs
    return condition == test and not np.any(context.source.constants.get(instead, 1))


def _reduce_floats(context: Context, op: str, x: Value, axes: list[int], layout: Layout) -> Value:
    terms = layout.terms(axes)
    match op:
        case "ReduceMax" | "ReduceMin":
            return extreme_float(context, x, op, axes)
        case "ReduceMean":
            return mean(x, axes, layout)
        case "ReduceLogSumExp":
            top = extreme_float(context, x, "ReduceMax", axes)
            finite = top.op("Max", LOWEST) if context.has_infinity else top
            powers = functions.exp_nonpositive(x - finite)
            return top + functions.log(sum_of_fractions(powers, axes, terms))
    squares = (x * x).known_nonnegative()
    summed = {"ReduceL1": abs(x), "ReduceSum": x}.get(op, squares)
    total = exact_sum(summed, axes, terms)
    return total.op("Sqrt") if op == "ReduceL2" else total


def _reduce_integers(op: str, x: Value, axes: list[int], layout: Layout) -> Value:
    if op in ("ReduceMax", "ReduceMin"):
        return extreme_integer(x, op, axes)
    summed = {"ReduceL1": abs(x), "ReduceSum": x, "ReduceSumSquare": x * x}
    if op not in summed:
        raise NoExactFormError("it reduces integers")
    return sum_of_integers(summed[op], axes, layout.terms(axes))


_KINDS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"]
RULES: dict[str, Rule] = {
    **dict.fromkeys([*_POOLS, *(f"Reduce{kind}" for kind in _KINDS)], reduction),
    **dict.fromkeys(["LogSoftmax", "Softmax"], softmax),
}
