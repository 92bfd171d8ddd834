"""Sums, means and softmax within a row."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import gcd, prod, sqrt
from typing import Any

import numpy as np

from batchproof.compiler.exact import functions
from batchproof.compiler.exact.context import Context, NoExactFormError
from batchproof.compiler.exact.grid import (
    MOST_FLOAT32_TERMS,
    exact_sum,
    snap_fractions,
    sum_of_fractions,
    sum_of_integers,
)
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Linear,
    Operator,
    Rounding,
    Use,
    along_axis,
    at_most,
    first_bound,
    within_a_row,
)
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
        axes, keep = [layout.rank], 0
        x, layout = x.unsqueeze(layout.rank), layout.reshaped(lambda shape: (*shape, 1))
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
    nan_becomes_zero = context.has_infinity and _replaces_nan_by_zero(context, node.output)
    shifted = x - (top.op("Max", context.lowest) if context.has_infinity else top)
    if context.has_infinity:  # A mask may also multiply an infinity by zero.
        valid = shifted.op("LessOrEqual", 0.0)
        if not nan_becomes_zero:
            valid = valid.op("And", top.op("Greater", context.lowest))
        context.require(valid, node)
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
    if nan_becomes_zero:
        total = total.op("Max", 1.0)
    return (weights / total).known_nonnegative()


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


def is_attention(graph: Graph, name: str) -> bool:
    """Whether a tensor goes only into products, perhaps by way of a mask or another shape."""
    readers = [node for node in graph.nodes if name in node.inputs]
    return name not in graph.outputs and all(
        node.op in ("IsNaN", "MatMul", "Shape")
        or (node.op in ("Reshape", "Where") and is_attention(graph, node.output))
        for node in readers
    )


def _softmax_in_float32(use: Use) -> bool:
    last_axis = use.node.attrs.get("axis", -1) % use.x.rank == use.x.rank - 1
    short = use.x.terms([-1]) <= MOST_FLOAT32_TERMS
    return last_axis and short and is_attention(use.graph, use.node.output)


def _reduced_axes(use: Use) -> Sequence[int]:
    """None are given when it reduces them all, which the shape of its result shows."""
    axes = use.constant(1)
    return [] if axes is None else [int(axis) for axis in axes.ravel()]


def _terms(use: Use) -> int:
    """The values behind each result of a reduction."""
    return prod(use.x.shapes[0]) // max(1, prod(use.y.shapes[0]))


def _reduction(op: str, kind: Kind, bound: Callable[[Use], float], **facts: Any) -> Operator:
    if op in _POOLS:
        example, axes = Example(f"y = {op}(x)", x=(4, 3, 2)), within_a_row
    else:
        example, axes = Example(f"y = {op}<keepdims=0>(x, axes)", x=(5, 7), axes=[1]), _reduced_axes
    rounding = Rounding.NEVER if kind is Kind.PICK else Rounding.VARIES
    return Operator(kind, reduction, example, bound, axes=axes, rounding=rounding, **facts)


def _sum_bound(use: Use) -> float:
    return use.bound(0) * _terms(use)


OPERATORS = {
    "GlobalAveragePool": _reduction("GlobalAveragePool", Kind.SUM, first_bound),
    "GlobalMaxPool": _reduction("GlobalMaxPool", Kind.PICK, first_bound),
    "ReduceL1": _reduction("ReduceL1", Kind.SUM, _sum_bound),
    "ReduceL2": _reduction("ReduceL2", Kind.SUM, lambda use: use.bound(0) * sqrt(_terms(use))),
    "ReduceLogSumExp": _reduction(
        "ReduceLogSumExp", Kind.SUM, lambda use: use.bound(0) + _terms(use).bit_length()
    ),
    "ReduceMax": _reduction("ReduceMax", Kind.PICK, first_bound),
    "ReduceMean": _reduction("ReduceMean", Kind.SUM, first_bound, linear=Linear.FIRST),
    "ReduceMin": _reduction("ReduceMin", Kind.PICK, first_bound),
    "ReduceSum": _reduction("ReduceSum", Kind.SUM, _sum_bound, linear=Linear.FIRST),
    "ReduceSumSquare": _reduction(
        "ReduceSumSquare", Kind.SUM, lambda use: use.bound(0) * _sum_bound(use)
    ),
    "LogSoftmax": Operator(
        Kind.SUM,
        softmax,
        Example("y = LogSoftmax(x)"),
        lambda use: 2 * use.bound(0) + use.x.row_size.bit_length(),
        axes=along_axis(-1),
    ),
    "Softmax": Operator(
        Kind.SUM,
        softmax,
        Example("y = Softmax(x)"),
        at_most(1),
        axes=along_axis(-1),
        in_float32=_softmax_in_float32,
    ),
}
