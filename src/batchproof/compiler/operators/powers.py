"""Powers, roots, logarithms and sines. Each refuses the rows for which it has no value."""

from functools import partial
from math import sqrt

import numpy as np

from batchproof.compiler.exact import functions
from batchproof.compiler.exact.context import Context, NoExactFormError
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Use,
    at_most,
)

_LARGEST_WHOLE = 64


def exp(context: Context, node: Node) -> Value:
    return _exp(context, node, context.value(node.inputs[0]))


def log(context: Context, node: Node) -> Value:
    return _log(context, node, context.value(node.inputs[0]))


def sine(context: Context, node: Node) -> Value:
    x = context.value(node.inputs[0])
    context.require(abs(x).op("LessOrEqual", functions.LARGEST_ANGLE), node)
    return functions.sine(x, cosine=node.op == "Cos")


def root(context: Context, node: Node) -> Value:
    return context.watch(context.value(node.inputs[0]).op("Sqrt"), node)


def reciprocal(context: Context, node: Node) -> Value:
    return context.watch(1.0 / context.value(node.inputs[0]), node)


def power(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    y = context.layouts[node.inputs[1]].value
    exponent = np.nan  # unless it is one fixed number
    if y is not None and y.size == 1 and y.ndim <= layout.rank:
        exponent = float(y.item())
    whole = exponent.is_integer() and 0 < abs(exponent) <= _LARGEST_WHOLE
    if layout.dtype.kind != "f":
        if not whole or exponent < 0:
            raise NoExactFormError("it raises integers to other than a fixed whole power")
        return _whole_power(x, int(exponent))
    if not whole and abs(exponent) != 0.5:
        return _any_power(context, node, x, context.value(node.inputs[1]).cast(np.float64))
    result = _whole_power(x, int(abs(exponent))) if whole else x.op("Sqrt")
    return context.watch(result if exponent > 0 else 1.0 / result, node)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else (half * half).known_nonnegative()


def _any_power(context: Context, node: Node, x: Value, y: Value) -> Value:
    """exp(y log|x|), with C's values where x is zero or negative."""
    x = x + (y - y)  # in the shape of the result
    zero, negative = x.op("Equal", 0.0), x.op("Less", 0.0)
    impossible = negative.op("And", y.op("Floor").op("Less", y))
    context.require(impossible.op("Or", zero.op("And", y.op("Less", 0.0))).op("Not"), node)
    size = _exp(context, node, y * _log(context, node, zero.op("Where", 1.0, abs(x))))
    odd = (y * 0.5).op("Floor").op("Less", y * 0.5)
    signed = negative.op("And", odd).op("Where", -size, size)
    return zero.op("And", y.op("Greater", 0.0)).op("Where", 0.0, signed)


def _exp(context: Context, node: Node, x: Value) -> Value:
    context.require(x.op("LessOrEqual", functions.LARGEST_EXPONENT), node)
    return functions.exp(x)


def _log(context: Context, node: Node, x: Value) -> Value:
    low, high = functions.LOG_RANGE
    context.require(x.op("GreaterOrEqual", low).op("And", x.op("LessOrEqual", high)), node)
    return functions.log(x)


def _power_bound(use: Use) -> float:
    exponents = use.constant(1)
    if exponents is None or (exponents < 0).any():
        return np.inf
    return float(np.power(max(use.bound(0), 1.0), float(exponents.max())))


_elementwise = partial(Operator, Kind.ELEMENTWISE)

OPERATORS = {
    # They decide, since they keep only the last digits of a large angle.
    "Cos": _elementwise(sine, Example("y = Cos(x)"), at_most(1), decides=True),
    "Sin": _elementwise(sine, Example("y = Sin(x)"), at_most(1), decides=True),
    "Exp": _elementwise(exp, Example("y = Exp(x)"), lambda use: float(np.exp(use.bound(0)))),
    "Log": _elementwise(log, Example("a = Abs(x); y = Log(a)"), partial=True),
    "Pow": _elementwise(
        power, Example("a = Abs(x); y = Pow(a, z)", z=(8,)), _power_bound, partial=True
    ),
    "Reciprocal": _elementwise(reciprocal, Example("y = Reciprocal(x)")),
    "Sqrt": _elementwise(
        root, Example("a = Abs(x); y = Sqrt(a)"), lambda use: sqrt(use.bound(0)), partial=True
    ),
}
