"""Keeping a product accurate whatever a row holds, or refusing the row.

The values that one sum reads share a grid. With m the largest of them and w the largest weight, an
output errs by about 2^-24 * m * w, or 2^-48 * m * w if the product is split. float32 errs by about
2^-24 * sum(|x_i| * |w_i|). The two part when a huge value meets a weight near zero. So a row is
answered only if, for each product, one of these holds:

- m * w is within reach of the product's ordinary size, so the error is small beside that.
- The row has so many large values that every output must give one of them a fair weight, so the
  error is small beside that sum.

Where the bound on the values already shows the first, nothing is checked as the model runs. Bytes
have no bits to spare for a large value, so they take only values near their ordinary size.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from batchproof.compiler.exact import grid
from batchproof.compiler.exact.context import Site
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.ir.row_checks import require
from batchproof.tensors import Array

# How far m * w may exceed the ordinary size. A bound is a worst case that rows hardly come near, so
# bounded values get more room, and small networks need no check at all.
_REACH, BOUNDED_REACH = 2.0**6, 2.0**10
_GAIN_OF_SPLITTING = 2.0**21
TOO_LARGE = "A value is too large beside the row's others"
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
    terms, heaviest = weights.shape[-1], float(np.abs(weights).max(initial=0))
    split = site.split or (site.outputs * terms <= _CHEAP_TO_SPLIT and not site.bounded)
    worst = site.bounds[0] * heaviest if heaviest else 0.0
    if site.bounded and not rows.rows_known:  # It cannot be checked, so it must hold the worst.
        split = split or worst > _reach(site, split) * site.ordinary
    limit = _reach(site, split) * site.ordinary
    if worst > limit and site.bounded:
        # The measure that the grid takes anyway, so that the check costs next to nothing.
        by_length = not split and grid.goes_by_length(axes, weights)
        size = grid.length(x, axes, terms) if by_length else grid.largest(x, axes)
        require(size.op("LessOrEqual", limit / heaviest), rows, too_large(site.node, split=split))
    elif worst > limit:
        enough = np.inf if windowed else _enough_large_values(weights, 4 / _reach(site, split))
        most = grid.largest(x, axes)
        fine = most.op("LessOrEqual", limit / heaviest)
        if enough < terms:
            total = grid.exact_sum(abs(x), axes, terms)
            fine = fine.op("Or", (most * enough).op("LessOrEqual", total))
        if enough > 1:
            require(fine, rows, too_large(site.node, split=site.split))
    return grid.product_with_weights(x, axes, weights, multiply, split=split)


def require_bytes_hold(
    site: Site, limit: float, x: Value, axes: Sequence[int], rows: Layout
) -> None:
    if site.bounds[0] > limit:
        require(grid.largest(x, axes).op("LessOrEqual", limit), rows, too_large(site.node))


def activation_product(site: Site, a: Value, b: Value, left: Layout, rows: Layout) -> Value:
    """`a @ b`, where `a` is laid out as `left`, and the result as `rows`."""
    terms, over_tokens = left.terms([-1]), left.is_open(-1)
    if not (site.bytes or site.bounded) and site.outputs * terms <= TERM_BY_TERM:
        return grid.exact_sum(a.unsqueeze(-1) * b.unsqueeze(-3), [-2], terms, keep=False)
    worst = prod(site.bounds) if site.bounded else np.inf
    split = not site.bytes and (site.split or not site.bounded)
    if not rows.rows_known:
        split = split or worst > _reach(site, split) * site.ordinary
    limit = _reach(site, split) * site.ordinary
    if worst > limit:
        if over_tokens:
            most = grid.largest(grid.with_sizes_moved(a, b)[0], [-1])
        else:
            most = grid.largest(a, [-1]).reduce("ReduceMax", [-2])
            most = most * grid.largest(b, [-2]).reduce("ReduceMax", [-1])
        message = too_large(site.node, split=site.split and not site.bytes)
        require(most.op("LessOrEqual", limit), rows, message)
    if site.bytes:
        return grid.float32_product(a, b, terms, over_tokens=over_tokens)
    product = grid.product_over_tokens if over_tokens else grid.product_of_activations
    return product(a, b, terms, split=split)


def _reach(site: Site, split: bool) -> float:
    reach = BOUNDED_REACH if site.bounded else _REACH
    return reach * _GAIN_OF_SPLITTING if split else reach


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


def too_large(node: Node, *, split: bool = False) -> str:
    """Export gives more bits to a product that refuses calibration rows, until it is split."""
    advice = "--arithmetic float32" if split else "such rows among those of --calibrate DATA"
    return f"{TOO_LARGE} for {node} to stay accurate. To answer it, export again with {advice}."
