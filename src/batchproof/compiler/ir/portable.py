"""Arithmetic on arrays that gives the same values on any processor, with any number of threads.

IEEE 754 rounds + - * / and square root one way, so an elementwise formula in them has one value.
BLAS chooses the order of its sums, numpy promises none, and exp, log, cos and powers differ in
their last bit between libraries and instruction sets. Whatever reaches a model comes here instead.
"""

import math

import numpy as np

from batchproof.tensors import Array

_LN2 = 0.6931471805599453
# exp(-60) is 9e-27: nothing beside 1, and far enough above the slow subnormal float32s.
_LEAST_EXPONENT = -60.0


def product(a: Array, b: Array) -> Array:
    """`a @ b`, summed without rounding, so that BLAS may take the terms in any order.

    Each operand is rounded to at most 2^bits whole units. A term is then a whole number of the two
    units' product, at most 2^(2 bits). With terms * 2^(2 bits) at most 2^53, float64 holds every
    partial sum, with or without fused multiply-add. For 512 terms that leaves 22 bits.

    A float32 matrix has one unit, which is quick, and ample for training. In float64 each row of
    `a` and column of `b` has its own, and what rounding took is multiplied too: twice the bits.
    """
    terms, bits = a.shape[-1], _bits(a.shape[-1])
    if a.dtype == b.dtype == np.float32:
        return np.asarray(operand(a, terms) @ operand(b, terms), np.float32)
    a, b = (x.astype(np.float64, copy=False) for x in (a, b))
    high_a, high_b = _snap(a, -1, bits), _snap(b, -2, bits)
    low_a, low_b = _snap(a - high_a, -1, bits), _snap(b - high_b, -2, bits)
    return np.asarray(high_a @ high_b + (low_a @ high_b + high_a @ low_b))


def operand(x: Array, terms: int) -> Array:
    """A float32 matrix as `product` rounds it, to be used in several sums of at most `terms`."""
    return _snap(x, None, _bits(terms)).astype(np.float64)


def _bits(terms: int) -> int:
    return (53 - (terms - 1).bit_length()) // 2


def total(x: Array, axis: int = 0, *, keep: bool = False) -> Array:
    """The sum along an axis in a fixed order: the far half is added to the near half, and again."""
    x = x.swapaxes(0, axis)
    while len(x) > 1:
        half = len(x) // 2
        folded = x[:half] + x[-half:]
        if len(x) % 2:
            folded[0] += x[half]
        x = folded
    # One term or none is left, and so no order.
    summed: Array = x.swapaxes(0, axis).sum(axis, keepdims=keep)
    return summed


def average(x: Array, axis: int = 0, *, keep: bool = False) -> Array:
    mean: Array = total(x, axis, keep=keep) / x.shape[axis]
    return mean


def deviation(values: Array) -> float:
    """The biased standard deviation of a vector."""
    return math.sqrt(average(np.square(values - average(values))))


def exp(x: Array) -> Array:
    """2^n exp(r) for x = n ln 2 + r. As |r| < 0.35, Taylor's series to r^12 errs by 2e-16."""
    wide = np.maximum(x, _LEAST_EXPONENT, dtype=np.float64)
    n = np.rint(wide / _LN2)
    series = _polynomial(wide - n * _LN2, [1 / math.factorial(k) for k in range(13)])
    result: Array = np.ldexp(series, n.astype(np.int32)).astype(x.dtype)
    return result


def log(x: Array) -> Array:
    """n ln 2 + 2 atanh(s) for x = 2^n (1 + s) / (1 - s). As |s| < 0.18, ten terms err by 2e-17."""
    wide = x.astype(np.float64)
    n = np.frexp(wide * math.sqrt(0.5))[1]
    near_one = np.ldexp(wide, -n)
    s = (near_one - 1) / (near_one + 1)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(10)])
    result: Array = (n * _LN2 + s * series).astype(x.dtype)
    return result


def _polynomial(x: Array, rising: list[float]) -> Array:
    value = np.full_like(x, rising[-1])
    for coefficient in reversed(rising[:-1]):
        value = value * x + coefficient
    return value


def _snap(x: Array, axis: int | None, bits: int) -> Array:
    """Round each slice along `axis`, or all of x, to a unit of 2^(e - bits), where |x| < 2^e.

    That unit is the spacing of floats around c, so x + c rounds to it, and taking c away is exact.
    x + c must keep the exponent of c, which allows a float32 no more than 22 bits.
    """
    low, high = (f(axis, keepdims=True, initial=0) for f in (x.min, x.max))
    e = np.frexp(np.maximum(-low, high))[1]
    c = np.ldexp(x.dtype.type(1.5), e + max(np.finfo(x.dtype).nmant - bits, 1))
    snapped: Array = x + c
    snapped -= c
    return snapped
