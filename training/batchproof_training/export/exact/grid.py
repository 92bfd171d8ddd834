"""Sums that cannot round.

A float64 holds every whole number up to 2^53. So if all the terms of a sum are whole multiples of
one power of two, their unit, and their magnitudes add up to at most 2^53 units, then every partial
sum is held exactly, in any order and with or without fused multiply-add.

Activations of at most about 2^p units, times a column of weights whose magnitudes add up to S
units, stay within that if p + log2(S) <= 52. The spare bit covers the "about".
"""

from collections.abc import Callable, Sequence
from math import ceil, log2

import numpy as np

from batchproof.tensors import Array
from batchproof_training.graph.builder import Value

BUDGET = 52

# No unit is finer than about this, so no product of two units comes near the subnormal range,
# where processors differ.
TINY = 2.0**-200
_MOST_BITS = 50


def snap(x: Value, axes: Sequence[int], bits: int) -> Value:
    """Round each slice of `x` along `axes` to a unit about `bits` bits below its largest entry.

    With m the largest magnitude and c = m * 2^(53 - bits), `x + c` rounds to a multiple of the
    spacing of floats near c, and subtracting c again is exact. That spacing is at least
    c * 2^-53 = m * 2^-bits, to within the factor 1 - m/c where x + c falls below a power of two.
    """
    c = abs(x).reduce("ReduceMax", axes).op("Max", TINY) * 2.0 ** (53 - min(bits, _MOST_BITS))
    return ((x + c) - c).known_nonnegative(x.nonnegative)


def exact_sum(x: Value, axes: Sequence[int], terms: int, *, keep: bool = True) -> Value:
    return snap(x, axes, BUDGET - bits_for(terms)).reduce("ReduceSum", axes, keep=keep)


def sum_of_fractions(x: Value, axes: Sequence[int], terms: int) -> Value:
    """The sum of values known to lie in [0, 1], whose unit can therefore be a constant."""
    c = 2.0 ** (bits_for(terms) + 1)
    return ((x + c) - c).reduce("ReduceSum", axes)


def snap_weights(weights: Array) -> tuple[Array, int]:
    """Round each row of weights to a unit of its own. Also returns the bits left for activations.

    The budget is shared evenly, since the coarser of the two sides sets the error.
    """
    largest = np.maximum(np.abs(weights).max(axis=-1, keepdims=True), TINY)
    top = np.ldexp(1.0, np.frexp(largest)[1])  # the next power of two
    spread = float((np.abs(weights).sum(axis=-1, keepdims=True) / top).max())
    unit = np.ldexp(top, -((BUDGET - bits_for(spread)) // 2))
    whole = np.rint(weights / unit)
    return whole * unit + 0.0, BUDGET - bits_for(float(np.abs(whole).sum(axis=-1).max()))


def exact_product(
    x: Value,
    weights: Array,
    snap_x: Callable[[Value, int], Value],
    multiply: Callable[[Value, Array], Value],
    *,
    split: bool,
) -> Value:
    """`multiply(x, weights)`, which sums along the last axis of the weights, without rounding.

    With `split`, what rounding takes from each side is multiplied too: three products, and about
    twice the bits.
    """
    high_weights, bits = snap_weights(weights)
    if not split:
        return multiply(snap_x(x, bits), high_weights)
    low_weights, low_bits = snap_weights(weights - high_weights)
    bits = min(bits, low_bits)
    high = snap_x(x, bits)
    low = snap_x(x - high, bits)
    return multiply(high, high_weights) + multiply(low, high_weights) + multiply(high, low_weights)


def balance(weights: Array) -> Array | None:
    """A power of two for each input channel that evens out its weights, or None if they are even.

    `weights` is [outputs, channels]. A channel with tiny weights may carry huge values, which
    would take all of a row's bits. Multiplying it by its factor and dividing its weights by the
    same is exact. A channel with no weight at all gets the factor zero.
    """
    largest = np.abs(weights).max(axis=0)
    if largest.min() * 64 >= largest.max():
        return None
    factors: Array = np.ldexp(1.0, np.frexp(largest)[1] - np.frexp(largest.max())[1])
    return np.where(largest > TINY, factors, 0.0)


def bits_for(total: float) -> int:
    return ceil(log2(max(total, 1)))
