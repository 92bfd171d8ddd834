"""Activation functions."""

import math
from collections.abc import Callable

from batchproof.compiler.exact import functions
from batchproof.compiler.exact.context import Context, Rule
from batchproof.compiler.ir.builder import Operand, Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators.elementwise import extreme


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
    x, selu = context.value(node.inputs[0]), node.op == "Selu"
    alpha = float(node.attrs.get("alpha", 1.6732631921768188 if selu else 1.0))
    y = relu(x) + (functions.exp_nonpositive(x.op("Min", 0.0)) - 1.0) * alpha
    return y * float(node.attrs.get("gamma", 1.0507010221481323)) if selu else y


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


def _plain(function: Callable[[Value], Value]) -> Rule:
    return lambda context, node: context.value(node.inputs[0]).each(function)


RULES: dict[str, Rule] = {
    "Clip": clip,
    "Elu": elu,
    "Erf": _plain(functions.erf),
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": _plain(hard_swish),
    "LeakyRelu": leaky_relu,
    "PRelu": leaky_relu,
    "Relu": _plain(relu),
    "Selu": elu,
    "Sigmoid": _plain(functions.sigmoid),
    "Softplus": _plain(softplus),
    "Softsign": _plain(lambda x: x / (abs(x) + 1.0)),
    "Tanh": _plain(functions.tanh),
}
