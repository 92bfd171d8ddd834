"""Sums, means, norms and softmax within a row."""

from collections.abc import Sequence
from math import prod

import numpy as np

from batchproof_training.export.exact.context import Context, NoExactFormError, Rule
from batchproof_training.export.exact.functions import exp_nonpositive, log_of_sum
from batchproof_training.export.exact.grid import exact_sum, sum_of_fractions, sum_of_integers
from batchproof_training.export.fold.affine import epsilon
from batchproof_training.graph.builder import Value, integers
from batchproof_training.graph.layout import Layout
from batchproof_training.graph.structure import Node


def reduction(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    if node.op.startswith("Global"):
        axes, keep = list(range(2, layout.rank)), True
    elif node.input(1) and context.constant(node.inputs[1]).size:
        axes, keep = context.constant(node.inputs[1]).tolist(), bool(node.attrs.get("keepdims", 1))
    else:
        # Reducing every axis would mix rows, so this is `noop_with_empty_axes`.
        return {"ReduceL2": abs(x), "ReduceSumSquare": x * x}.get(node.op, x)
    if layout.dtype.kind != "f":
        return _reduce_integers(node, _as_int64(x, layout), axes, keep, layout).cast(layout.dtype)
    if node.op in ("ReduceMax", "ReduceMin", "GlobalMaxPool"):
        return x.reduce(node.op.replace("GlobalMaxPool", "ReduceMax"), axes, keep=keep)
    terms = _terms(layout, axes)
    total = exact_sum(
        x * x if node.op in ("ReduceL2", "ReduceSumSquare") else x, axes, terms, keep=keep
    )
    if node.op == "ReduceL2":
        return total.op("Sqrt")
    return total / float(terms) if node.op in ("ReduceMean", "GlobalAveragePool") else total


def layer_norm(context: Context, node: Node) -> list[Value]:
    x, layout = context.first(node)
    axes = range(node.attrs.get("axis", -1) % layout.rank, layout.rank)
    terms = _terms(layout, axes)
    mean = exact_sum(x, axes, terms) / float(terms)
    centred = x - mean
    variance = exact_sum((centred * centred).known_nonnegative(), axes, terms) / float(terms)
    deviation = (variance + epsilon(node)).op("Sqrt")
    normal = centred / deviation
    if epsilon(node) <= 0:
        context.watch(normal, node)
    y = normal * context.value(node.inputs[1])
    if node.input(2):
        y = y + context.value(node.inputs[2])
    return [y, mean, 1.0 / deviation]


def softmax(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    axes = [node.attrs.get("axis", -1)]
    shifted = x - x.reduce("ReduceMax", axes)
    if context.has_infinity:  # A mask may hide every value, or multiply an infinity by zero.
        context.watch(shifted.op("IsNaN").op("Where", np.nan, 0.0), node)
    powers = exp_nonpositive(shifted)
    total = sum_of_fractions(powers, axes, _terms(layout, axes))
    if node.op == "LogSoftmax":
        return shifted - log_of_sum(total)
    return (powers / total).known_nonnegative()


def arg_extreme(context: Context, node: Node) -> Value:
    """Spelled out, since runtimes differ on which of two equal values wins."""
    x, layout = context.first(node)
    axis = node.attrs.get("axis", 0) % layout.rank
    length, last = layout.shape[axis], bool(node.attrs.get("select_last_index"))
    places = np.arange(float(length)).reshape(-1, *[1] * (layout.rank - 1 - axis))
    op = node.op.replace("Arg", "Reduce")
    if layout.dtype.kind == "f":
        extreme = x.reduce(op, [axis])
    else:
        extreme = _extreme_integer(x := _as_int64(x, layout), op, [axis])
    candidates = x.op("Equal", extreme).op("Where", places, 0.0 if last else length - 1.0)
    keep = bool(node.attrs.get("keepdims", 1))
    return candidates.reduce("ReduceMax" if last else "ReduceMin", [axis], keep=keep).cast(np.int64)


def _as_int64(x: Value, layout: Layout) -> Value:
    if layout.dtype == np.uint64:
        raise NoExactFormError("it reduces uint64")
    return x.cast(np.int64)


def _reduce_integers(node: Node, x: Value, axes: list[int], keep: bool, layout: Layout) -> Value:
    if node.op in ("ReduceMax", "ReduceMin"):
        extreme = _extreme_integer(x, node.op, axes)
        return extreme if keep else extreme.op("Squeeze", integers(axes))
    if node.op not in ("ReduceSum", "ReduceSumSquare"):
        raise NoExactFormError("it averages integers, or takes their root")
    terms = x if node.op == "ReduceSum" else x * x
    return sum_of_integers(terms, axes, _terms(layout, axes), keep=keep)


def _extreme_integer(x: Value, op: str, axes: Sequence[int]) -> Value:
    """Runtimes reduce integers as floats, which hold half of an int64. The high half goes first."""
    base = np.array(2**32)
    high = x / base
    low, high = (x - high * base).cast(np.float64), high.cast(np.float64)
    best = high.reduce(op, axes)
    beaten = -(2.0**32) if op == "ReduceMax" else 2.0**32
    low = high.op("Equal", best).op("Where", low, beaten).reduce(op, axes)
    return best.cast(np.int64) * base + low.cast(np.int64)


def _terms(layout: Layout, axes: Sequence[int]) -> int:
    return prod(layout.shape[axis] for axis in axes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["ArgMax", "ArgMin"], arg_extreme),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool"], reduction),
    "LayerNormalization": layer_norm,
    **dict.fromkeys(["LogSoftmax", "Softmax"], softmax),
    **dict.fromkeys(
        ["ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare"],
        reduction,
    ),
}
