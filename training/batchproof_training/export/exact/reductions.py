"""Sums, means and softmax within a row."""

from collections.abc import Sequence
from functools import reduce

from batchproof_training.export.exact import functions
from batchproof_training.export.exact.context import Context, NoExactFormError, Rule
from batchproof_training.export.exact.grid import exact_sum, sum_of_fractions, sum_of_integers
from batchproof_training.export.exact.order import as_int64, extreme_integer, length_of
from batchproof_training.graph.builder import Value
from batchproof_training.graph.layout import Layout
from batchproof_training.graph.structure import Node

_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


def mean(x: Value, axes: Sequence[int], layout: Layout) -> Value:
    count: Value | float = float(layout.terms(axes))
    if layout.is_open(*axes):
        count = reduce(Value.__mul__, (length_of(x, axis) for axis in axes))
    return exact_sum(x, axes, layout.terms(axes)) / count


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
        result = _reduce_floats(op, x, axes, layout)
    else:
        result = _reduce_integers(op, as_int64(x, layout), axes, layout).cast(layout.dtype)
    return result if keep else result.squeeze(*axes)


def softmax(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    axes = [node.attrs.get("axis", -1)]
    shifted = x - x.reduce("ReduceMax", axes)
    if context.has_infinity:  # A mask may hide every value, or multiply an infinity by zero.
        context.require(shifted.op("LessOrEqual", 0.0), node)
    # Attention's weights need only be right to 3e-8 of their sum, as float32's sum of them is.
    attends = node.op == "Softmax" and _is_multiplied(context, node.output)
    powers = (
        functions.exp_nonpositive(shifted, 5) if attends else functions.exp_nonpositive(shifted)
    )
    total = sum_of_fractions(powers, axes, layout.terms(axes))
    if node.op == "LogSoftmax":
        return shifted - functions.log(total)
    return (powers / total).known_nonnegative()


def _is_multiplied(context: Context, name: str) -> bool:
    """Whether a tensor goes only into products, perhaps by way of a mask or another shape."""
    readers = [node for node in context.source.nodes if name in node.inputs]
    return name not in context.source.outputs and all(
        node.op in ("IsNaN", "MatMul", "Shape")
        or (node.op in ("Reshape", "Where") and _is_multiplied(context, node.output))
        for node in readers
    )


def _reduce_floats(op: str, x: Value, axes: list[int], layout: Layout) -> Value:
    terms = layout.terms(axes)
    match op:
        case "ReduceMax" | "ReduceMin":
            return x.reduce(op, axes)
        case "ReduceMean":
            return mean(x, axes, layout)
        case "ReduceLogSumExp":
            top = x.reduce("ReduceMax", axes)
            powers = functions.exp_nonpositive(x - top)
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
