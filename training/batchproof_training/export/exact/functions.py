"""Exp, log and erf from the operations that IEEE 754 rounds one way: + - * / and square root."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from batchproof.tensors import Array
from batchproof_training.graph.builder import Value

# exp(-128) is far below the smallest float32, and far above the subnormal float64s.
LARGEST_EXPONENT = 128.0
# The lower end is above exp(-128), which stands for anything smaller.
LOG_RANGE = (1e-50, 1e100)
_SQUARINGS = 10
_ROOTS = 9
_ERF_END = 6.0  # erfc(6) is 2e-17


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0, as exp(x/n)^n with n = 2^10 and a Padé approximant for exp(x/n).

    The relative error is x^5 / (720 n^4): 4e-9 at x = -20, and 6e-6 where float32 ends.
    At 0 the result is exactly 1.
    """
    n = 2.0**_SQUARINGS
    x = x.op("Max", -LARGEST_EXPONENT)
    even, odd = x * x + 12 * n * n, x * (6 * n)
    power = (even + odd) / (even - odd)
    for _ in range(_SQUARINGS):
        power = power * power
    return power.known_nonnegative()


def log1p_fraction(x: Value) -> Value:
    """log(1 + x) for x in [0, 1], as 2 atanh(x / (x + 2))."""
    return _atanh(x / (x + 2.0), terms=10, times=2.0)


def exp(x: Value) -> Value:
    """exp(x) for x <= `LARGEST_EXPONENT`."""
    small = exp_nonpositive(-abs(x))
    return x.op("Less", 0.0).op("Where", small, 1.0 / small).known_nonnegative()


def log(x: Value) -> Value:
    """log(x) for x in `LOG_RANGE`: square roots bring x near 1, where the series is short."""
    for _ in range(_ROOTS):
        x = x.op("Sqrt")
    return _atanh((x - 1.0) / (x + 1.0), terms=7, times=2.0 ** (_ROOTS + 1))


def sigmoid(x: Value) -> Value:
    e = exp_nonpositive(-abs(x))
    return (x.op("Less", 0.0).op("Where", e, 1.0) / (e + 1.0)).known_nonnegative()


def tanh(x: Value) -> Value:
    e = exp_nonpositive(abs(x) * -2.0)
    return _odd(x, (1.0 - e) / (e + 1.0), slope=1.0)


def erf(x: Value) -> Value:
    return _odd(x, 1.0 - erfc_of_magnitude(x), slope=2 / math.sqrt(math.pi))


def erfc_of_magnitude(x: Value) -> Value:
    """erfc(|x|), as exp(-x^2) times a polynomial in t = 2 / (2 + |x|). The error is below 1e-10."""

    def scaled(t: float) -> float:
        return math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2)

    fit = Chebyshev.interpolate(np.vectorize(scaled), 12, domain=[2 / (2 + _ERF_END), 1])
    coefficients: Array = fit.convert(kind=Polynomial).coef
    size = abs(x)
    t = 2.0 / (size.op("Min", _ERF_END) + 2.0)
    return exp_nonpositive(-(size * size)) * _horner(t, coefficients.real.tolist())


def _atanh(z: Value, *, terms: int, times: float) -> Value:
    return z * _horner(z * z, [times / (2 * k + 1) for k in range(terms)])


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial with these coefficients, lowest power first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _odd(x: Value, magnitude: Value, *, slope: float) -> Value:
    """An odd function. Near 0 its magnitude is lost in a difference, and its tangent is nearer."""
    signed = x.op("Less", 0.0).op("Where", -magnitude, magnitude)
    return abs(x).op("Less", 2.0**-11).op("Where", x if slope == 1 else x * slope, signed)
