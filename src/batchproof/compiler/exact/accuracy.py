"""Keeping a product accurate whatever a row holds, or refusing the row.

The values that one sum reads share a grid. With m the largest of them and w the largest weight, an
output errs by about 2^-24 * m * w, or 2^-48 * m * w if the product is split. float32 errs by about
2^-24 * sum(|x_i| * |w_i|). The two part when a huge value meets a weight near zero. So a row is
answered only if, for each product, one of these holds:

- m * w is within reach of the product's ordinary size, so the error is small beside that.
- The row has so many large values that every output must give one of them a fair weight, so the
  error is small beside that sum.
"""

from collections.abc import Callable, Sequence

import numpy as np

from batchproof.compiler.exact import grid
from batchproof.compiler.exact.context import Site
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.ir.row_checks import require
from batchproof.compiler.lowering.narrow import LARGEST_OPERAND
from batchproof.tensors import Array

# How far m * w may exceed the ordinary size, for a plain product and for a split one.
_REACH = {False: 2.0**6, True: 2.0**27}
# Up to this many multiplications a row, each output's terms get a grid of their own. No value can
# then take the bits of an output that does not read it.
TERM_BY_TERM = 2**10
# Up to this many, three products cost less than the nodes around them.
_CHEAP_TO_SPLIT = 2**15


def weighted_sums(
    site: Site,
    x: Value,
    axes: Sequence[int],
    weights: Array,
    multiply: Callable[[Value, Array], Value],
    *,
    rows: Layout,
    windowed: bool = False,
) -> Value:
    """`grid.product_with_weights` for `x`, which is laid out as `rows`.

    `windowed` says that each sum reads only a part of what shares a grid.
    """
    split = site.split or (site.outputs * weights.shape[-1] <= _CHEAP_TO_SPLIT and not site.bounded)
    require_accuracy(site, x, axes, weights, rows, windowed=windowed, split=split)
    return grid.product_with_weights(x, axes, weights, multiply, split=split)


def require_accuracy(
    site: Site,
    x: Value,
    axes: Sequence[int],
    weights: Array,
    rows: Layout,
    *,
    windowed: bool = False,
    split: bool = False,
) -> None:
    terms = weights.shape[-1]
    if site.may_overflow:
        require(
            grid.largest(x, axes).op("LessOrEqual", LARGEST_OPERAND), rows, _too_large(site.node)
        )
    if not site.bounded and weights.any():
        enough = np.inf if windowed else _enough_large_values(weights, 4 / _REACH[split])
        most = grid.largest(x, axes)
        fine = most.op("LessOrEqual", _REACH[split] * site.ordinary / np.abs(weights).max())
        if enough < terms:
            total = grid.exact_sum(abs(x), axes, terms)
            fine = fine.op("Or", (most * enough).op("LessOrEqual", total))
        if enough > 1:
            require(fine, rows, _too_large(site.node))


def activation_product(site: Site, a: Value, b: Value, left: Layout, rows: Layout) -> Value:
    """`a @ b`, where `a` is laid out as `left`, and the result as `rows`."""
    terms, over_tokens = left.terms([-1]), left.is_open(-1)
    product = grid.product_over_tokens if over_tokens else grid.product_of_activations
    if site.bytes:
        result = grid.float32_product(a, b, terms, over_tokens=over_tokens)
    elif site.bounded or site.outputs * terms > TERM_BY_TERM:
        result = product(a, b, terms, split=site.split or not site.bounded)
    else:
        return grid.exact_sum(a.unsqueeze(-1) * b.unsqueeze(-3), [-2], terms, keep=False)
    if not site.bounded:
        if over_tokens:
            most = grid.largest(a * grid.largest(b, [-1]).squeeze(-1).unsqueeze(-2), [-1])
        else:
            most = grid.largest(a, [-1]) * grid.largest(b, [-2])
        reach = _REACH[not site.bytes] * site.ordinary
        require(most.op("LessOrEqual", reach), rows, _too_large(site.node))
    return result


def balance(weights: Array) -> Array | None:
    """A power of two for each input channel that evens out its weights, or None if they are even.

    `weights` is [outputs, channels]. A channel with tiny weights may carry huge values, which
    would take all of a row's bits. Multiplying it by its factor and dividing its weights by the
    same is exact. A channel with no weight at all gets the factor zero.
    """
    most = np.abs(weights).max(axis=0)
    if most.min() * 64 >= most.max():
        return None
    factors: Array = np.ldexp(1.0, np.frexp(most)[1] - np.frexp(most.max())[1])
    return np.where(most > grid.TINY, factors, 0.0)


def _enough_large_values(weights: Array, share: float) -> float:
    """The least k for which any k of an output's weights add up to `share` of its largest.

    If sum(|x_i|) >= k * m, then sum(|x_i| * |w_i|) >= share * m * w for every output.
    """
    sizes = np.sort(np.abs(weights).reshape(-1, weights.shape[-1]), axis=1)
    return 1.0 + float((sizes.cumsum(axis=1) < share * sizes[:, -1:]).sum(axis=1).max())


def _too_large(node: Node) -> str:
    return (
        f"A value is too large beside the row's others for {node} to stay accurate. If such rows "
        "are ordinary, export the model again with --calibrate DATA."
    )
