"""Matrix products."""

from dataclasses import replace

import numpy as np

from batchproof.compiler.exact import grid, quantize
from batchproof.compiler.exact.accuracy import (
    TERM_BY_TERM,
    activation_product,
    balance,
    require_bytes_hold,
    weighted_sums,
)
from batchproof.compiler.exact.context import Context, NoExactFormError, Site
from batchproof.compiler.ir.builder import Value, integers
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Linear,
    Operator,
    Use,
)
from batchproof.tensors import Array

# onnxruntime repacks a float64 right-hand matrix on every run. From this many weights on, it is
# quicker to put them on the left. The result is then transposed, and since a Transpose node costs a
# third of the product, it stays so through a bias and an activation until the next product.
_LARGE = 2**15


def add_constant(x: Value, constant: Array) -> Value:
    if not constant.any():
        return x
    along_last_axis = constant.ndim == 0 or constant.size == constant.shape[-1]
    if not along_last_axis:
        return x + constant
    transposed = x.transposed and x.transposed + constant.reshape(-1, 1)
    return replace(x + constant, transposed=transposed, leading=x.leading)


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
        return product.squeeze(-1)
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
    return activation_product(context.site(node), x, y, a, rows)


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
    """`x @ weights`, where `x` is laid out as `layout`."""
    by_output = weights.swapaxes(-1, -2)
    if fit := site.byte_input:
        x = (x * fit.factors).known_nonnegative(x.nonnegative)
        require_bytes_hold(site, fit.limit, x, [-1], layout)
        return quantize.times_weights(x, by_output / fit.factors, site.bytes)
    work = site.outputs * weights.shape[-2]
    if weights.ndim == 2 and work <= TERM_BY_TERM and not site.bounded:
        terms = x.unsqueeze(-2) * by_output
        return grid.exact_sum(terms, [-1], len(weights), keep=False)

    on_the_left = weights.ndim == 2 and weights.size >= _LARGE
    given, rows, is_transposed = x, layout, False
    if weights.ndim == 2 and x.transposed and (on_the_left or layout.rank == 2):
        x, rows, is_transposed = x.transposed, layout.as_matrix.transposed, True
    elif on_the_left and layout.rank > 2:
        x, rows = x.reshape(-1, len(weights)), layout.as_matrix
    # Bounded values hold no huge one, and balancing could only take bits from them.
    channels = by_output.reshape(-1, by_output.shape[-1])
    factors = balance(channels) if site.split or not site.bounded else None
    if factors is not None:
        x = (x * (factors[:, None] if is_transposed else factors)).known_nonnegative(x.nonnegative)
        by_output = np.divide(by_output, factors, out=np.zeros_like(by_output), where=factors > 0)

    def multiply(x: Value, w: Array) -> Value:
        if on_the_left:
            return x.builder.op("Gemm", w, x, transB=0 if is_transposed else 1)
        if is_transposed:
            return x.op("Gemm", w.T, transA=1)
        return x.op("MatMul", w.swapaxes(-1, -2))

    product = weighted_sums(site, x, [0 if is_transposed else -1], by_output, multiply, rows=rows)
    if not on_the_left:
        return product
    result = product.op("Transpose")
    leading = given.leading or given.op("Shape", end=-1)
    if layout.rank > 2:
        result = result.op("Reshape", leading.op("Concat", integers([len(by_output)]), axis=0))
    return replace(result, transposed=product, leading=leading)


def weights_bound(weights: Array, axis: int) -> float:
    """The most by which a sum along this axis of the weights can multiply its largest value."""
    return float(np.abs(weights).sum(axis, dtype=np.float64).max(initial=0))


def _matmul_bound(use: Use) -> float:
    left, right = use.constant(0), use.constant(1)
    if right is not None:
        return use.bound(0) * weights_bound(right, -2 if right.ndim > 1 else -1)
    if left is not None:
        return use.bound(1) * weights_bound(left, -1)
    return use.bound(0) * use.bound(1) * use.x.terms([-1])


def _gemm_bound(use: Use) -> float:
    weights, attrs = use.constant(1), use.node.attrs
    if weights is None:
        return np.inf
    product = use.bound(0) * weights_bound(weights, attrs.get("transB", 0))
    return float(product * abs(attrs.get("alpha", 1)) + use.bound(2) * abs(attrs.get("beta", 1)))


def _matmul_in_float32(use: Use) -> bool:
    """A product with weights is in float32 only as a product of bytes."""
    computed = use.constant(0) is None and use.constant(1) is None
    small = max(use.bound(0), use.bound(1)) <= grid.LARGEST_FLOAT32_TERM
    return computed and small and use.y.rows_known and use.x.terms([-1]) <= grid.MOST_FLOAT32_TERMS


OPERATORS = {
    "Gemm": Operator(
        Kind.PRODUCT,
        gemm,
        Example("y = Gemm<alpha=0.7, beta=-2.0, transB=1>(x, w, c)", w=(4, 8), c=(4,)),
        _gemm_bound,
        linear=Linear.FIRST,
    ),
    "MatMul": Operator(
        Kind.PRODUCT,
        matmul,
        Example("y = MatMul(x, w)", x=(3, 8), w=(8, 4)),
        _matmul_bound,
        linear=Linear.FIRST,
        in_float32=_matmul_in_float32,
    ),
}
