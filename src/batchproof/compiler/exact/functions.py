"""Exp, log, erf and sine from what IEEE 754 rounds one way: + - * / and square root."""

import math
from collections.abc import Sequence

import numpy as np

from batchproof.compiler.ir.builder import Value

# exp(-128) is far below the smallest float32, and far above the subnormal float64s.
LARGEST_EXPONENT = 128.0
# The lower end is above exp(-128), which stands for anything smaller.
LOG_RANGE = (1e-50, 1e100)
_ROOTS = 9
# Pi as two parts of 26 bits and a rest, so that any half-whole number below 2^26 times either part
# is exact. A float32 this large no longer tells one turn from the next.
_PI = (3.1415926218032837, 3.1786509424591713e-08, 1.2246467991473532e-16)
LARGEST_ANGLE = 2.0**27
# exp(x^2) erfc(x) up to 6, where erfc is 2e-17, interpolated at Chebyshev's points. They are
# written out because a fit's last bits depend on the machine.
_ERFC = [
    6.015517483137778e-06,
    0.28195468371346566,
    0.28350681713154674,
    0.23892121597940838,
    0.20189033650314603,
    0.04541533229267014,
    -0.04450141090121733,
    0.2787778814196249,
    -0.8399627668333735,
    0.9885958578917412,
    -0.6008956194110612,
    0.1922526226292667,
    -0.02596096594705676,
]
# Abramowitz and Stegun's 7.1.28, scaled so that 1 / p(x)^16 is erfc(x / sqrt(2)) / 2.
_TAIL = [
    1.04427378,
    0.052075163,
    0.0220769985,
    0.00342273924,
    3.9686137e-05,
    5.1055209e-05,
    5.62129966e-06,
]
_TAIL_END = 7.0
# The same form, fitted for the least largest error of Gelu: 7e-5 and 3e-3. The power is the 8th.
_ROUGH_TAILS = {
    "int16": [1.0910468, 0.10459429, 0.058444625, 0.000619983, 0.0041136455],
    "int8": [1.103247, 0.058892824, 0.09603714],
}
_ROUGH_SQUARINGS = {"int16": 6, "int8": 5}


def exp_nonpositive(x: Value, squarings: int = 10) -> Value:
    """exp(x) for x <= 0, as exp(x/n)^n with n = 2^squarings and a Padé approximant for exp(x/n).

    The relative error is x^5 / (720 n^4): by default 4e-9 at x = -20, and 6e-6 where float32 ends.
    At 0 the result is exactly 1.
    """
    n = 2.0**squarings
    x = x.op("Max", -LARGEST_EXPONENT)
    even, odd = x * x + 12 * n * n, x * (6 * n)
    power = (even + odd) / (even - odd)
    for _ in range(squarings):
        power = power * power
    return power.known_nonnegative()


def vanishing(power: Value) -> Value:
    """Exactly 0 where `exp_nonpositive` reached its floor. No float32 value is changed.

    A masked token must have no weight at all: 1e-56 would count once the real terms are zero.
    """
    return ((power + 2.0**-120) - 2.0**-120).known_nonnegative()


def log1p_fraction(x: Value) -> Value:
    """log(1 + x) for x in [0, 1], as 2 atanh(x / (x + 2))."""
    return _atanh(x / (x + 2.0), terms=10, times=2.0)


def exp(x: Value) -> Value:
    """exp(x) for x <= `LARGEST_EXPONENT`."""
    small = exp_nonpositive(-abs(x))
    return x.op("Less", 0.0).op("Where", vanishing(small), 1.0 / small).known_nonnegative()


def log(x: Value) -> Value:
    """log(x) for x in `LOG_RANGE`: square roots bring x near 1, where the series is short."""
    for _ in range(_ROOTS):
        x = x.op("Sqrt")
    return _atanh((x - 1.0) / (x + 1.0), terms=7, times=2.0 ** (_ROOTS + 1))


def sine(x: Value, *, cosine: bool = False) -> Value:
    """sin(x) = (-1)^k sin(x - k pi), and cos(x) = (-1)^k sin(x - (k - 1/2) pi), within 1e-13.

    The nearest k leaves an angle of at most pi / 2, where nine terms of Taylor's series are enough.
    """
    k = (x / math.pi + (1.0 if cosine else 0.5)).op("Floor")
    for part in _PI:
        x = x - (k - 0.5 if cosine else k) * part
    series = x * _horner(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)])
    is_odd = (k * 0.5).op("Floor").op("Less", k * 0.5)
    return is_odd.op("Where", -series, series)


def sigmoid(x: Value) -> Value:
    e = exp_nonpositive(-abs(x))
    return (x.op("Less", 0.0).op("Where", vanishing(e), 1.0) / (e + 1.0)).known_nonnegative()


def tanh(x: Value) -> Value:
    e = exp_nonpositive(abs(x) * -2.0)
    return odd_function(x, (1.0 - e) / (e + 1.0), slope=1.0)


def erf(x: Value) -> Value:
    return odd_function(x, 1.0 - erfc_of_magnitude(x), slope=2 / math.sqrt(math.pi))


def erfc_of_magnitude(x: Value) -> Value:
    """erfc(|x|), as exp(-x^2) times a polynomial in t = 2 / (2 + |x|). The error is below 1e-10."""
    size = abs(x)
    return exp_nonpositive(-(size * size)) * _horner(2.0 / (size.op("Min", 6.0) + 2.0), _ERFC)


def quick_gelu(x: Value) -> Value:
    """relu(x) - |x| / p(|x|)^16, which is within 2e-6 of Gelu, for an x that fits float32.

    It is the costliest step of a transformer, so it is in float32, which rounds one way too. Adding
    a tiny number keeps every value clear of the subnormals.
    """

    def narrow(number: float) -> Value:
        return x.builder.exactly(np.float32(number))

    x = x.cast(np.float32) + narrow(2.0**-100)
    size = abs(x).op("Min", narrow(_TAIL_END))
    power = _horner(size, [narrow(c) for c in _TAIL])
    for _ in range(4):
        power = power * power
    return (x.op("Relu") - size / power).cast(np.float64)


def rough_gelu(x: Value, precision: str) -> Value:
    """As `quick_gelu`, with fewer terms. A power that overflows gives the 0 that it should."""
    size = abs(x)
    power = _horner(size, _ROUGH_TAILS[precision])
    for _ in range(3):
        power = power * power
    return x.op("Relu") - size / power


def rough_exp(x: Value, precision: str) -> tuple[Value, float]:
    """exp(x) for x <= 0, as (1 + t + t^2/2)^n with t = x/n, and the factor 2^n that it comes with.

    It errs by under 3e-4 of that for int8, and 6e-5 for int16. HardSigmoid gives max(0, 1 + t) in
    one step. Its product is exact, so a kernel may fuse it.
    """
    squarings = _ROUGH_SQUARINGS[precision]
    near = x.op("HardSigmoid", alpha=2.0**-squarings, beta=1.0)
    power = near * near + 1.0
    for _ in range(squarings):
        power = power * power
    return power.known_nonnegative(), 2.0**2**squarings


def _atanh(z: Value, *, terms: int, times: float) -> Value:
    return z * _horner(z * z, [times / (2 * k + 1) for k in range(terms)])


def _horner(x: Value, coefficients: Sequence[Value | float]) -> Value:
    """The polynomial with these coefficients, lowest power first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def odd_function(x: Value, magnitude: Value, *, slope: float) -> Value:
    """Near 0 its magnitude is lost in a difference, and its tangent is nearer."""
    signed = x.op("Less", 0.0).op("Where", -magnitude, magnitude)
    return abs(x).op("Less", 2.0**-11).op("Where", x if slope == 1 else x * slope, signed)
