"""Picks and running sums along an axis.

Picks are spelled out, since runtimes differ on which of two equal values wins.
"""

from collections.abc import Sequence

import numpy as np

from batchproof.compiler.exact.context import Context, NoExactFormError
from batchproof.compiler.exact.grid import sum_of_fractions
from batchproof.compiler.ir.builder import Value, integers
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Rounding,
    Use,
    along_axis,
)

LOWEST = float(np.finfo(np.float64).min)


def arg_extreme(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    axis = node.attrs.get("axis", 0) % layout.rank
    last, length = bool(node.attrs.get("select_last_index")), layout.terms([axis])
    places = context.builder.value(np.arange(float(length)))
    if layout.is_open(axis):
        places = context.builder.op("Range", 0.0, length_of(x, axis), 1.0)
    places = places.reshape(-1, *[1] * (layout.rank - 1 - axis))
    op = node.op.replace("Arg", "Reduce")
    if layout.dtype.kind == "f":
        extreme = extreme_float(context, x, op, [axis])
    else:
        x = as_int64(x, layout)
        extreme = extreme_integer(x, op, [axis])
    candidates = x.op("Equal", extreme).op("Where", places, 0.0 if last else length - 1.0)
    keep = bool(node.attrs.get("keepdims", 1))
    return candidates.reduce("ReduceMax" if last else "ReduceMin", [axis], keep=keep).cast(np.int64)


def length_of(x: Value, axis: int) -> Value:
    return x.op("Shape").op("Gather", np.array(axis)).cast(np.float64)


def as_int64(x: Value, layout: Layout) -> Value:
    if layout.dtype == np.uint64:
        raise NoExactFormError("it reduces uint64")
    return x.cast(np.int64)


def extreme_float(context: Context, x: Value, op: str, axes: Sequence[int]) -> Value:
    """cuDNN starts from the lowest or highest finite value, and so never gives the infinity."""
    best, sign = x.reduce(op, axes), 1.0 if op == "ReduceMax" else -1.0
    if not context.has_infinity:
        return best
    return best.op("Equal", sign * LOWEST).op("Where", sign * -np.inf, best)


def extreme_integer(x: Value, op: str, axes: Sequence[int]) -> Value:
    """Runtimes reduce integers as floats, which hold half of an int64. The high half goes first."""
    base = np.array(2**32)
    high = x / base
    low, high = (x - high * base).cast(np.float64), high.cast(np.float64)
    best = high.reduce(op, axes)
    beaten = -(2.0**32) if op == "ReduceMax" else 2.0**32
    low = high.op("Equal", best).op("Where", low, beaten).reduce(op, axes)
    return best.cast(np.int64) * base + low.cast(np.int64)


def top_k(context: Context, node: Node) -> list[Value]:
    """The values are the same whichever equal one is taken. Equal ones then go in their order."""
    (x, layout), k = context.first(node), context.constant(node.inputs[1])
    axis = node.attrs.get("axis", -1) % layout.rank
    largest = node.attrs.get("largest", 1)
    values, _ = context.builder.several(2, "TopK", x, k, axis=axis, largest=largest)

    def count(hits: Value, terms: int) -> Value:
        return sum_of_fractions(hits.cast(np.float64), [axis + 1], terms)

    # Along `axis` are the picks, and along the next what each is compared with. A pick that has n
    # equal ones before it lies where the count of such values in `x` first exceeds n.
    picks, length = values.unsqueeze(axis + 1), layout.terms([axis])
    earlier = np.tri(k.item(), k=-1, dtype=bool).reshape(*k, *k, *[1] * (layout.rank - 1 - axis))
    n = count(picks.op("Equal", values.unsqueeze(axis)).op("And", earlier), k.item())
    matches = picks.op("Equal", x.unsqueeze(axis)).cast(np.float64)
    places = count(running_sum(matches, axis + 1, length).op("LessOrEqual", n), length)
    return [values, places.squeeze(axis + 1).cast(np.int64)]


def running_sum(x: Value, axis: int, length: int, *, reverse: bool = False) -> Value:
    """Sums of 2, then 4, then 8 values, and so on. Add nodes have one order."""
    for power in range((length - 1).bit_length()):
        x = x + shifted(x, axis, 2**power, reverse=reverse)
    return x


def shifted(x: Value, axis: int, by: int, *, reverse: bool) -> Value:
    """Each value `by` places later, or earlier, with zeros in the gap."""
    padded = x.op("Pad", integers([0, by] if reverse else [by, 0]), None, integers([axis]))
    return padded.cut(axis, by) if reverse else padded.cut(axis, 0, -by)


def cumulative_sum(context: Context, node: Node) -> Value:
    (x, layout), axis = context.first(node), int(context.constant(node.inputs[1]).item())
    reverse = bool(node.attrs.get("reverse"))
    if layout.dtype.kind != "f":  # Sums of integers have no order to depend on.
        return x.op("CumSum", np.array(axis), **node.attrs)
    if node.attrs.get("exclusive"):
        x = shifted(x, axis, 1, reverse=reverse)
    return running_sum(x, axis, layout.terms([axis]), reverse=reverse)


def given_axis(use: Use) -> Sequence[int]:
    """The axis in a node's second input."""
    axis = use.constant(1)
    return [] if axis is None else [int(axis.item())]


def _arg_extreme(op: str) -> Operator:
    return Operator(
        Kind.PICK,
        arg_extreme,
        Example(f"y = {op}<axis=1>(x)", x=(4, 3)),
        lambda use: use.x.terms([use.node.attrs.get("axis", 0)]),
        axes=along_axis(0),
        rounding=Rounding.NEVER,
        decides=True,
    )


OPERATORS = {
    "ArgMax": _arg_extreme("ArgMax"),
    "ArgMin": _arg_extreme("ArgMin"),
    "CumSum": Operator(
        Kind.SUM,
        cumulative_sum,
        Example("y = CumSum(x, axis)", axis=1),
        lambda use: use.bound(0) * use.x.terms(given_axis(use) or range(use.x.rank)),
        axes=given_axis,
    ),
    "TopK": Operator(
        Kind.PICK,
        top_k,
        Example("y, places = TopK(x, k)", k=[5]),
        lambda use: max(use.bound(0), use.x.terms([use.node.attrs.get("axis", -1)])),
        axes=along_axis(-1),
        rounding=Rounding.NEVER,
        decides=True,
    ),
}
