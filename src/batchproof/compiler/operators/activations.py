"""Activation functions."""

import math
from collections.abc import Callable
from typing import Any

from batchproof.compiler.exact import functions
from batchproof.compiler.exact.context import Context
from batchproof.compiler.ir.builder import Operand, Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators.ieee_arithmetic import extreme
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
    Rounding,
    Use,
    always,
    at_most,
    first_bound,
    largest_bound,
)


def relu(x: Value) -> Value:
    return x.op("Relu").known_nonnegative()


def softplus(x: Value) -> Value:
    return relu(x) + functions.log1p_fraction(functions.exp_nonpositive(-abs(x)))


def hard_swish(x: Value) -> Value:
    return x * (x / 6.0 + 0.5).clip(0.0, 1.0)


def hard_sigmoid(context: Context, node: Node) -> Value:
    x = context.value(node.inputs[0])
    alpha, beta = float(node.attrs.get("alpha", 0.2)), float(node.attrs.get("beta", 0.5))
    return (x * alpha + beta).clip(0.0, 1.0)


def leaky_relu(context: Context, node: Node) -> Value:
    x = context.value(node.inputs[0])
    slope: Operand = (
        context.value(node.inputs[1]) if node.input(1) else node.attrs.get("alpha", 0.01)
    )
    return x.op("Less", 0.0).op("Where", x * slope, x)


def elu(context: Context, node: Node) -> Value:
    x, (alpha, gamma) = context.value(node.inputs[0]), _elu_factors(node)
    y = relu(x) + (functions.exp_nonpositive(x.op("Min", 0.0)) - 1.0) * alpha
    return y if gamma == 1 else y * gamma


def _elu_factors(node: Node) -> tuple[float, float]:
    alpha, gamma = (1.6732631921768188, 1.0507010221481323) if node.op == "Selu" else (1.0, 1.0)
    return float(node.attrs.get("alpha", alpha)), float(node.attrs.get("gamma", gamma))


def gelu(context: Context, node: Node) -> Value:
    x = context.value(node.inputs[0])
    if node.attrs.get("approximate") == b"tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        inner = x.clip(-100.0, 100.0)
        return x * functions.sigmoid(
            inner * (inner * inner * 0.044715 + 1.0) * math.sqrt(8 / math.pi)
        )
    if context.is_narrow:
        return functions.rough_gelu(x, context.narrowing.precision)
    if context.is_bounded(node):
        return x.each(functions.quick_gelu)
    return relu(x) - abs(x) * functions.erfc_of_magnitude(x * math.sqrt(0.5)) * 0.5


def clip(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    for op, bound in (("Max", node.input(1)), ("Min", node.input(2))):
        if bound:
            x = extreme(op, [x, context.value(bound)], layout)
    return x


def _clip_bound(use: Use) -> float:
    if use.node.input(1) and use.node.input(2):
        return max(use.bound(1), use.bound(2))
    return largest_bound(use)


def _leaky_bound(use: Use) -> float:
    slope: float = use.bound(1) if use.node.input(1) else abs(use.node.attrs.get("alpha", 0.01))
    return use.bound(0) * max(1, slope)


def _elu_bound(use: Use) -> float:
    alpha, gamma = _elu_factors(use.node)
    return abs(gamma) * max(use.bound(0), abs(alpha))


def _plain(
    op: str, function: Callable[[Value], Value], bound: Callable[[Use], float], **facts: Any
) -> Operator:
    """An activation that has one input and no attributes."""

    def lower(context: Context, node: Node) -> Value:
        return context.value(node.inputs[0]).each(function)

    return Operator(Kind.ELEMENTWISE, lower, Example(f"y = {op}(x)"), bound, **facts)


OPERATORS = {
    "Clip": Operator(
        Kind.ELEMENTWISE,
        clip,
        Example("y = Clip(x, low, high)", low=-0.5, high=0.75),
        _clip_bound,
        rounding=Rounding.NEVER,
        in_float32=always,
    ),
    "Elu": Operator(Kind.ELEMENTWISE, elu, Example("y = Elu(x)"), _elu_bound),
    "Erf": _plain("Erf", functions.erf, at_most(1)),
    "Gelu": Operator(
        Kind.ELEMENTWISE,
        gelu,
        Example("y = Gelu(x)"),
        first_bound,
        in_float32=lambda use: use.node.attrs.get("approximate") != b"tanh",
    ),
    "HardSigmoid": Operator(
        Kind.ELEMENTWISE, hard_sigmoid, Example("y = HardSigmoid(x)"), at_most(1)
    ),
    "HardSwish": _plain("HardSwish", hard_swish, first_bound),
    "LeakyRelu": Operator(Kind.ELEMENTWISE, leaky_relu, Example("y = LeakyRelu(x)"), _leaky_bound),
    "PRelu": Operator(
        Kind.ELEMENTWISE, leaky_relu, Example("y = PRelu(x, slope)", slope=(8,)), _leaky_bound
    ),
    "Relu": _plain("Relu", relu, first_bound, rounding=Rounding.NEVER, in_float32=always),
    "Selu": Operator(Kind.ELEMENTWISE, elu, Example("y = Selu(x)"), _elu_bound),
    "Sigmoid": _plain("Sigmoid", functions.sigmoid, at_most(1)),
    "Softplus": _plain("Softplus", softplus, lambda use: use.bound(0) + 1),
    "Softsign": _plain("Softsign", lambda x: x / (abs(x) + 1.0), at_most(1)),
    "Tanh": _plain("Tanh", functions.tanh, at_most(1)),
}
