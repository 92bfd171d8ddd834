"""Sums that cannot round. Every rule reaches a sum through this module, and every budget is here.

A float64 holds every whole number up to 2^53. So if all the terms of a sum are whole multiples of
one power of two, their unit, and their magnitudes add up to at most 2^53 units, then every partial
sum is held exactly, in any order and with or without fused multiply-add.

Values of at most about 2^p units, summed with whole weights whose magnitudes add up to S, stay
within that if p + log2(S) <= 52. The spare bit covers the "about". In a plain sum, S is the number
of terms.

By Cauchy and Schwarz the same holds with Euclidean lengths: for values whose length is at most
about 2^p units, and weights whose length is S. That leaves more bits if a few values are huge.

Below full precision some values are in float32, which has 29 bits fewer. A plain sum is written
the same way there: the number that rounds its terms depends on their count, and not on the type.
"""

from collections.abc import Callable, Sequence
from math import ceil, fsum, log2, sqrt

import numpy as np

from batchproof.compiler.ir import portable
from batchproof.compiler.ir.builder import Value
from batchproof.tensors import Array

BUDGET = 52

# No unit is finer than about this, so no product of two units comes near the subnormal range,
# where processors differ.
TINY, TINY_FLOAT32 = 2.0**-200, 2.0**-40
# A longer sum would leave a float32 too few bits for each term.
MOST_FLOAT32_TERMS = 2**10
# The square of a larger value could overflow a float32 sum.
LARGEST_FLOAT32_TERM = 2.0**50
_FLOAT32_UNITS = 2**24
_MOST_BITS = 50
_LONGEST_LIMB = 32
# From this many terms on, the bits that a length saves are worth the nodes that measure it.
_LONG_SUM = 384
_SMALLEST_FLOAT32 = 2.0**-126  # that is not subnormal


def bits_left(total: float) -> int:
    """p, given S."""
    return BUDGET - (ceil(max(total, 1)) - 1).bit_length()  # log2, rounded up without libm


def largest(x: Value, axes: Sequence[int]) -> Value:
    return abs(x).reduce("ReduceMax", axes).op("Max", _tiny(x)).known_nonnegative()


def length(x: Value, axes: Sequence[int], terms: int) -> Value:
    squares = (x * x).known_nonnegative()
    return (exact_sum(squares, axes, terms) + _tiny(x)).op("Sqrt").known_nonnegative()


def snap(x: Value, axes: Sequence[int], bits: int) -> Value:
    """Round each slice of `x` along `axes` to a unit about `bits` bits below its largest entry.

    With m the largest magnitude and c = m * 2^(53 - bits), `x + c` rounds to a multiple of the
    spacing of floats near c, and subtracting c again is exact. That spacing is at least
    c * 2^-53 = m * 2^-bits, to within the factor 1 - m/c where x + c falls below a power of two.
    """
    return _snap_below(x, largest(x, axes), bits)


def _snap_below(x: Value, size: Value, bits: int) -> Value:
    c = size * 2.0 ** (53 - min(bits, _MOST_BITS))
    return ((x + c) - c).known_nonnegative(x.nonnegative)


def exact_sum(x: Value, axes: Sequence[int], terms: int, *, keep: bool = True) -> Value:
    return snap(x, axes, bits_left(terms)).reduce("ReduceSum", axes, keep=keep)


def snap_fractions(x: Value, terms: int, whole: float = 1.0) -> Value:
    """Round values known to lie in [0, `whole`], whose unit can therefore be a constant."""
    c = whole * 2.0 ** (53 - bits_left(terms))
    return ((x + c) - c).known_nonnegative()


def sum_of_fractions(x: Value, axes: Sequence[int], terms: int) -> Value:
    return snap_fractions(x, terms).reduce("ReduceSum", axes)


def sum_of_integers(x: Value, axes: Sequence[int], terms: int, *, keep: bool = True) -> Value:
    """The sum of int64 values, which wraps as theirs does. Runtimes reduce integers as floats.

    So each value is cut into limbs that are short enough to be summed in float64.
    """
    base = np.array(2 ** min(bits_left(terms), _LONGEST_LIMB))
    limbs = []
    for _ in range(ceil(64 / log2(base))):
        rest = x / base
        limbs.append((x - rest * base).cast(np.float64).reduce("ReduceSum", axes, keep=keep))
        x = rest
    total = limbs.pop().cast(np.int64)
    for limb in reversed(limbs):
        total = total * base + limb.cast(np.int64)
    return total


def goes_by_length(axes: Sequence[int], weights: Array) -> bool:
    """Whether the grid of a product that is not split follows its values' length."""
    return len(axes) == 1 and weights.shape[-1] >= _LONG_SUM


def product_with_weights(
    x: Value,
    axes: Sequence[int],
    weights: Array,
    multiply: Callable[[Value, Array], Value],
    *,
    split: bool,
) -> Value:
    """`multiply(x, weights)`, which sums within `axes` of `x` and along the last of the weights.

    With `split`, what rounding takes from each side is multiplied too: three products, and about
    twice the bits.
    """
    if not split and goes_by_length(axes, weights):
        rounded, bits = _snap_weights_by_length(weights)
        return multiply(_snap_below(x, length(x, axes, weights.shape[-1]), bits), rounded)
    high_weights, bits = _snap_weights(weights)
    if not split:
        return multiply(snap(x, axes, bits), high_weights)
    low_weights, low_bits = _snap_weights(weights - high_weights)
    high, low = _parts(x, axes, min(bits, low_bits))
    return multiply(high, high_weights) + multiply(low, high_weights) + multiply(high, low_weights)


def product_of_activations(a: Value, b: Value, terms: int, *, split: bool) -> Value:
    """`a @ b`. Each side has its own "about", and half of the bits."""
    bits = (bits_left(terms) - 1) // 2
    if not split:
        return snap(a, [-1], bits).op("MatMul", snap(b, [-2], bits))
    (a, low_a), (b, low_b) = _parts(a, [-1], bits), _parts(b, [-2], bits)
    return a.op("MatMul", b) + low_a.op("MatMul", b) + a.op("MatMul", low_b)


def snap_leaves(weights: Array, leaves: Array, trees: Array, targets: Array) -> Array:
    """Round the weights of an ensemble's leaves, given each one's leaf, tree and target.

    A row reaches one leaf of each tree, so a target's terms add up to at most the sum over the
    trees of their heaviest leaf. The target's unit is 2^-52 of that, and the spare bit covers the
    half unit that each term may gain. No sum is subnormal once it is narrowed to float32.
    """
    snapped = np.zeros_like(weights)
    for target in np.unique(targets):
        own = targets == target
        sizes, heaviest = np.bincount(leaves[own], abs(weights[own])), np.zeros(trees.max() + 1)
        np.maximum.at(heaviest, trees[own], sizes[leaves[own]])
        unit = max(np.ldexp(1.0, np.frexp(fsum(heaviest))[1] - BUDGET), _SMALLEST_FLOAT32)
        snapped[own] = np.rint(weights[own] / unit) * unit + 0.0
    return snapped


def with_sizes_moved(a: Value, b: Value) -> tuple[Value, Value]:
    """The same product, with each token's size in `a`, and only fractions in `b`."""
    sizes = largest(b, [-1])
    return a * sizes.squeeze(-1).unsqueeze(-2), b / sizes


def product_over_tokens(a: Value, b: Value, terms: int, *, split: bool) -> Value:
    """`a @ b`, where the sum runs over tokens, and `a` is zero for those that are padding.

    A grid along the tokens of `b` would see the padding's values. So each token's size moves to
    `a`, which leaves fractions, whose unit is a constant.
    """
    bits, (a, b) = (bits_left(terms) - 1) // 2, with_sizes_moved(a, b)
    c = 2.0 ** (53 - bits)
    high = (b + c) - c
    if not split:
        return snap(a, [-1], bits).op("MatMul", high)
    c *= 2.0 ** (1 - bits)  # What is left of `b` is at most 2^(1 - bits).
    (a, low_a), low_b = _parts(a, [-1], bits), ((b - high) + c) - c
    return a.op("MatMul", high) + low_a.op("MatMul", high) + a.op("MatMul", low_b)


def float32_product(a: Value, b: Value, terms: int, *, over_tokens: bool) -> Value:
    """`a @ b` in float32. Its 24 bits are too few to spare one, so each "about" is worked out.

    A sum of n magnitudes, as `exact_sum` gives it, is at most n 2^-p of itself too low. Rounding to
    a grid adds at most a unit to a value: n to their sum, and the root of n to their length.
    """
    doubt = 1.01 + terms * 2.0 ** (29 - bits_left(terms))

    def within(units: float, x: Value, size: Value) -> Value:
        c = size * (2**24 * doubt / units)
        return (x + c) - c

    if not over_tokens:  # Each side has a length of at most 2^12 units.
        units = sqrt(_FLOAT32_UNITS) - sqrt(terms)
        a, b = (within(units, x, length(x, [axis], terms)) for x, axis in ((a, -1), (b, -2)))
        return a.op("MatMul", b)
    # As in `product_over_tokens`. A row of `a` adds up to 2^14 units, and `b` has 2^10.
    (a, b), c = with_sizes_moved(a, b), 1.5 * 2**13
    a = within(_FLOAT32_UNITS / 2**10 - terms, a, exact_sum(abs(a), [-1], terms) + TINY_FLOAT32)
    return a.op("MatMul", (b + c) - c)


def _tiny(x: Value) -> float:
    return TINY if x.builder.dtype == np.float64 else TINY_FLOAT32


def _parts(x: Value, axes: Sequence[int], bits: int) -> tuple[Value, Value]:
    high = snap(x, axes, bits)
    return high, snap(x - high, axes, bits)


def _snap_weights(weights: Array) -> tuple[Array, int]:
    """Round each row of weights to a unit of its own. Also returns the bits left for activations.

    The budget is shared evenly, since the coarser of the two sides sets the error.
    """
    most = np.maximum(np.abs(weights).max(axis=-1, keepdims=True), TINY)
    top = np.ldexp(1.0, np.frexp(most)[1])  # the next power of two
    spread = float((portable.total(np.abs(weights), -1, keep=True) / top).max())
    unit = np.ldexp(top, -(bits_left(spread) // 2))
    whole = np.rint(weights / unit)
    return whole * unit + 0.0, bits_left(float(np.abs(whole).sum(axis=-1).max()))


def _snap_weights_by_length(weights: Array) -> tuple[Array, int]:
    def lengths(x: Array) -> Array:
        return np.asarray(np.sqrt(portable.total(x * x, -1, keep=True)))

    unit = np.ldexp(1.0, np.frexp(np.maximum(lengths(weights), TINY) * 1.001)[1] - BUDGET // 2)
    whole = np.rint(weights / unit)
    return whole * unit + 0.0, bits_left(float(lengths(whole).max()))
