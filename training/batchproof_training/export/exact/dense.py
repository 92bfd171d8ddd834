"""Matrix products."""

from dataclasses import replace

import numpy as np

from batchproof.tensors import Array
from batchproof_training.export.exact.accuracy import (
    TERM_BY_TERM,
    activation_product,
    balance,
    weighted_sums,
)
from batchproof_training.export.exact.context import Context, NoExactFormError, Rule, Site
from batchproof_training.export.exact.grid import exact_sum
from batchproof_training.graph.builder import Value, integers
from batchproof_training.graph.layout import Layout
from batchproof_training.graph.structure import Node

# onnxruntime repacks a float64 right-hand matrix on every run. From this many weights on, it is
# quicker to put them on the left. The result is then transposed, and since a Transpose node costs a
# third of the product, it stays so through a bias and a Relu until the next product.
_LARGE = 2**15


def add_constant(x: Value, constant: Array) -> Value:
    if not constant.any():
        return x
    transposed = x.transposed and x.transposed + np.atleast_2d(constant).T
    return replace(x + constant, transposed=transposed if constant.ndim <= 2 else None)


def matmul(context: Context, node: Node) -> Value:
    left, right = node.inputs
    a, b = context.layouts[left], context.layouts[right]
    if a.dtype.kind != "f":
        raise NoExactFormError("it multiplies integers")
    if context.is_constant(right):
        weights = context.constant(right)
        if weights.ndim > 1:
            return times_weights(context.site(node), context.value(left), a, weights)
        product = times_weights(context.site(node), context.value(left), a, weights[:, None])
        return product.op("Squeeze", integers([-1]))
    if min(a.rank, b.rank) < 2:
        raise NoExactFormError("it multiplies by a vector")
    if context.is_constant(left):
        return weighted_sums(
            context.site(node),
            context.value(right),
            [-2],
            context.constant(left),
            lambda x, w: context.builder.op("MatMul", w, x),
            rows=b,
        )
    x, y, rows = context.value(left), context.value(right), context.layouts[node.output]
    return activation_product(context.site(node), x, y, a.shape[-1], rows)


def gemm(context: Context, node: Node) -> Value:
    (x, layout), weights = context.first(node), context.constant(node.inputs[1])
    if weights.dtype.kind != "f":
        raise NoExactFormError("it multiplies integers")
    if node.attrs.get("transA"):
        x, layout = x.op("Transpose"), layout.transposed
    weights = (weights.T if node.attrs.get("transB") else weights) * node.attrs.get("alpha", 1.0)
    product = times_weights(context.site(node), x, layout, weights)
    beta = float(node.attrs.get("beta", 1.0))
    if node.input(2) and not context.is_constant(node.inputs[2]):
        return product + context.value(node.inputs[2]) * beta
    return add_constant(product, context.constant(node.input(2), 0.0) * beta)


def times_weights(site: Site, x: Value, layout: Layout, weights: Array) -> Value:
    by_output = weights.swapaxes(-1, -2)
    work = site.outputs * weights.shape[-2]
    if weights.ndim == 2 and work <= TERM_BY_TERM and not site.bounded:
        terms = x.unsqueeze(-2) * by_output
        return exact_sum(terms, [-1], len(weights), keep=False)

    matrices = layout.rank == weights.ndim == 2
    x, axis = (x.transposed, 0) if matrices and x.transposed else (x, -1)
    factors = balance(by_output.reshape(-1, by_output.shape[-1]))
    if factors is not None:
        x = (x * (factors if axis else factors[:, None])).known_nonnegative(x.nonnegative)
        by_output = np.divide(by_output, factors, out=np.zeros_like(by_output), where=factors > 0)

    on_the_left = matrices and weights.size >= _LARGE

    def multiply(x: Value, w: Array) -> Value:
        if on_the_left:
            return x.builder.op("Gemm", w, x, transB=int(axis != 0))
        return x.op("MatMul", w.swapaxes(-1, -2)) if axis else x.op("Gemm", w.T, transA=1)

    rows = layout if axis else layout.transposed
    product = weighted_sums(site, x, [axis], by_output, multiply, rows=rows)
    return replace(product.op("Transpose"), transposed=product) if on_the_left else product


RULES: dict[str, Rule] = {"Gemm": gemm, "MatMul": matmul}
