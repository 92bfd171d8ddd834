"""Arithmetic on single values, which IEEE 754 already rounds one way."""

from functools import partial, reduce

import numpy as np
import onnx

from batchproof.compiler.exact.context import LARGEST_FLOAT32, Context, NoExactFormError
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout, Layouts
from batchproof.compiler.ir.row_checks import require
from batchproof.compiler.operators.dense import add_constant
from batchproof.compiler.operators.moves import unchanged
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Linear,
    Operator,
    Rounding,
    Use,
    always,
    at_most,
    first_bound,
    largest_bound,
    never,
)


def arithmetic(context: Context, node: Node) -> Value:
    layout = context.layouts[node.output]
    if layout.dtype.kind != "f":
        return unchanged(context, node)[0]
    left, right = node.inputs
    if node.op in ("Add", "Mul") and context.is_constant(left):
        left, right = right, left
    x, constant = context.value(left), context.is_constant(right)
    if node.op == "Add" and constant and context.layouts[left].shape == layout.shape:
        return add_constant(x, context.constant(right))
    result = x.op(node.op, context.value(right))
    if node.op == "Div" and not (constant and context.constant(right).all()):
        return context.watch(result, node)
    may_overflow = node.op == "Mul" and not (
        constant or context.is_narrow or context.bounds[node.output] <= LARGEST_FLOAT32
    )
    return context.watch(result, node) if may_overflow else result


def sum_or_mean(context: Context, node: Node) -> Value:
    """Of several tensors, which are added in a fixed order."""
    total = reduce(Value.__add__, map(context.value, node.inputs))
    return total / float(len(node.inputs)) if node.op == "Mean" else total


def extreme(op: str, values: list[Value], layout: Layout) -> Value:
    """Max or Min. onnxruntime's own can compare only the low half of an int64."""
    if layout.dtype != np.int64:
        return values[0].op(op, *values[1:])
    beats = "Greater" if op == "Max" else "Less"
    return reduce(lambda a, b: a.op(beats, b).op("Where", a, b), values)


def max_or_min(context: Context, node: Node) -> Value:
    return extreme(node.op, list(map(context.value, node.inputs)), context.layouts[node.output])


def cast(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    target = context.layouts[node.output].dtype
    if target.kind not in "fiub" or layout.dtype.kind not in "fiub":
        raise NoExactFormError("it casts to or from a type that is not a plain number")
    if target.kind == "f":
        return x if layout.dtype.kind == "f" else x.op("Cast", to=onnx.TensorProto.DOUBLE)
    if layout.dtype.kind == "f" and target.kind != "b":
        # Processors differ on a float that the integer cannot hold.
        limits = np.iinfo(target)
        highest = min(float(limits.max), float(np.nextafter(limits.max + 1.0, 0)))
        x = x.clip(float(limits.min), highest)
    return x.cast(target)


def modulo(context: Context, node: Node) -> Value:
    if context.layouts[node.output].dtype.kind == "f":
        raise NoExactFormError("it divides floats")
    return unchanged(context, node)[0]


def guard_divisor(builder: Builder, node: Node, layouts: Layouts) -> Value:
    """A division by zero is an error on the CPU, and gives any number on CUDA."""
    dtype = layouts[node.output].dtype
    x, divisor = (Value(builder, name).cast(np.int64) for name in node.inputs)
    lowest, minus_one, zero, one = np.array([np.iinfo(dtype).min, -1, 0, 1])
    by_zero = divisor.op("Equal", zero)
    # The lowest integer over -1 does not fit, and stops the process on x86.
    signed = np.array(dtype.kind == "i")
    overflows = x.op("Equal", lowest).op("And", divisor.op("Equal", minus_one)).op("And", signed)
    bad = overflows.op("Or", by_zero)
    require(bad.op("Not"), layouts[node.output], f"The integers of {node} cannot be divided.")
    return bad.op("Where", one, divisor).cast(dtype)


def _sum_bound(use: Use) -> float:
    return sum(map(use.bound_of, use.node.inputs))


def _quotient_bound(use: Use) -> float:
    divisor = use.constant(1)
    if divisor is None or not divisor.all():
        return np.inf
    return use.bound(0) / float(np.abs(divisor.astype(np.float64)).min())


def _extreme_bound(use: Use) -> float:
    """Min(Max(x, low), high) is a clip, and so is Max(Min(x, high), low)."""
    node, inner = use.node, use.graph.producer(use.node.inputs[0])
    if inner and {node.op, inner.op} == {"Max", "Min"}:
        lows, highs = inner.inputs[1:], node.inputs[1:]
        if lows and highs:
            return max(map(use.bound_of, lows + highs))
    return largest_bound(use)


_exactly = partial(Operator, Kind.ELEMENTWISE, rounding=Rounding.NEVER)
_rounded = partial(Operator, Kind.ELEMENTWISE, rounding=Rounding.IEEE, in_float32=always)


def _of_two(op: str) -> Example:
    return Example(f"y = {op}(x, z)", z=(8,))


def _to_whole(op: str) -> Operator:
    return _exactly(unchanged, Example(f"y = {op}(x)"), lambda use: use.bound(0) + 1, decides=True)


OPERATORS = {
    "Add": _rounded(arithmetic, _of_two("Add"), _sum_bound, linear=Linear.ALL),
    "Sub": _rounded(arithmetic, _of_two("Sub"), _sum_bound, linear=Linear.ALL),
    "Mul": _rounded(
        arithmetic, _of_two("Mul"), lambda use: use.bound(0) * use.bound(1), linear=Linear.ANY_ONE
    ),
    "Div": _rounded(
        arithmetic, _of_two("Div"), _quotient_bound, linear=Linear.FIRST, guard=guard_divisor
    ),
    "Mod": _exactly(
        modulo,
        Example("r = Sign(x); i = Cast<to=7>(r); y = Mod(i, k)", k=3),
        lambda use: use.bound(1),
        guard=guard_divisor,
    ),
    "Cast": _rounded(cast, Example("y = Cast<to=11>(x)"), first_bound, linear=Linear.FIRST),
    "CastLike": _rounded(cast, _of_two("CastLike"), first_bound, in_float32=never),
    "Sum": Operator(Kind.ELEMENTWISE, sum_or_mean, _of_two("Sum"), _sum_bound, linear=Linear.ALL),
    "Mean": Operator(
        Kind.ELEMENTWISE, sum_or_mean, _of_two("Mean"), largest_bound, linear=Linear.ALL
    ),
    "Max": _exactly(max_or_min, _of_two("Max"), _extreme_bound, in_float32=always),
    "Min": _exactly(
        max_or_min,
        Example("m = Max(x, low); y = Min(m, high)", low=(8,), high=(8,)),
        _extreme_bound,
        in_float32=always,
    ),
    "Abs": _exactly(unchanged, Example("y = Abs(x)"), first_bound, in_float32=always),
    "Neg": _exactly(
        unchanged, Example("y = Neg(x)"), first_bound, linear=Linear.ALL, in_float32=always
    ),
    "Sign": _exactly(unchanged, Example("y = Sign(x)"), at_most(1), decides=True),
    "Ceil": _to_whole("Ceil"),
    "Floor": _to_whole("Floor"),
    "Round": _to_whole("Round"),
}
