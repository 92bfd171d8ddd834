"""What numpy and scipy compute in one call, in operators that have an exact form.

Each function takes a float64 matrix, with a row for each of the user's rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchproof.compiler.ir.builder import Value, integers
from batchproof.tensors import Array

# Larger than any value that a model takes.
_BEYOND = 1e300
# Below this, log(1 + x) and exp(x) - 1 lose digits, and four terms of their series do not.
_SMALL = 1e-4
# The normal quantile of a tail's probability p is t * polynomial(log(t) - 1), where
# t = sqrt(-2 log p). Interpolated at Chebyshev's points, it is within 1e-12 for p from 1e-7 to 1/2.
_NORMAL_QUANTILE = [
    0.7219189196717453, 0.4397716275053251, -0.33155384874987587, 0.15621640312108145,
    -0.05054868088276146, 0.011687078970336691, -0.002036949681926326, 0.00032737180912714107,
    -5.960606780767514e-05, 6.298326883219894e-06, 1.1179507496860767e-06, 8.661559605091955e-09,
    -1.8532772698651605e-07,
]  # fmt: skip


def rounded(x: Value, dtype: Any) -> Value:
    return x.cast(np.float32).cast(np.float64) if np.dtype(dtype) == np.float32 else x


def clip(x: Value, low: float, high: float) -> Value:
    """NaN stays NaN, which Max and Min do not promise."""
    x = x.op("Less", float(low)).op("Where", float(low), x)
    return x.op("Greater", float(high)).op("Where", float(high), x)


def where_present(x: Value, function: Callable[[Value], Value]) -> Value:
    """A missing value stays missing. The exact form of most functions would refuse its row."""
    missing = x.op("IsNaN")
    return missing.op("Where", np.nan, function(missing.op("Where", 1.0, x)))


def log1p(x: Value) -> Value:
    near = clip(x, -_SMALL, _SMALL)
    series = _polynomial(near, [0, 1, -1 / 2, 1 / 3, -1 / 4])
    return abs(x).op("Less", _SMALL).op("Where", series, (x + 1.0).op("Log"))


def expm1(x: Value) -> Value:
    near = clip(x, -_SMALL, _SMALL)
    series = _polynomial(near, [0, 1, 1 / 2, 1 / 6, 1 / 24])
    return abs(x).op("Less", _SMALL).op("Where", series, x.op("Exp") - 1.0)


def normal_quantile(p: Value, least: float) -> Value:
    """Neither tail's probability is taken to be below `least`."""
    lower = p.op("Less", 0.5)
    tail = clip(lower.op("Where", p, 1.0 - p), least, 0.5)
    t = (tail.op("Log") * -2.0).op("Sqrt")
    size = t * _polynomial(t.op("Log") - 1.0, _NORMAL_QUANTILE)
    return lower.op("Where", -size, size)


def normal_share(z: Value) -> Value:
    """The normal distribution function, as 1/2 + density(z) * (z + z^3/3 + z^5/(3*5) + ...).

    onnxruntime has no Erf for float64. Beyond 6, where the tail is 1e-9, the result stays the same.
    """
    z = clip(z, -6.0, 6.0)
    square = z * z
    series = z * _polynomial(square, list(np.cumprod(1 / np.arange(1.0, 160, 2))))
    return series * (square * -0.5).op("Exp") * (1 / math.sqrt(2 * math.pi)) + 0.5


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    total = x * float(coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = (total + float(coefficient)) * x
    return total + float(coefficients[0])


def pick(tables: Sequence[Array], places: Value) -> Value:
    """`tables[column][places[row, column]]`."""
    starts = np.cumsum([0.0, *map(len, tables[:-1])])
    joined = np.concatenate(tables).astype(np.float64)
    return places.builder.op("Gather", joined, (places + starts).cast(np.int64))


def count_reached(x: Value, edges: Sequence[Array]) -> Value:
    """How many of its column's ascending edges each value is at least, by binary search."""
    steps = max(1, *map(len, edges)).bit_length()
    padded = [np.append(own, np.full(2**steps - len(own), _BEYOND)) for own in edges]
    count = x.op("IsNaN").op("Where", 0.0, 0.0)
    for step in reversed(range(steps)):
        reached = x.op("GreaterOrEqual", pick(padded, count + (2.0**step - 1)))
        count = count + reached.op("Where", 2.0**step, 0.0)
    return count


def interpolate(x: Value, knots: Sequence[Array], values: Sequence[Array]) -> Value:
    """`np.interp`, with each column's own knots. Of equal knots, the last counts."""
    lefts, bases, slopes = [], [], []
    for xs, ys in zip(knots, values, strict=True):
        xs, ys = np.asarray(xs, np.float64), np.asarray(ys, np.float64)
        widths = np.diff(xs)
        inner = np.divide(np.diff(ys), widths, out=np.zeros(len(widths)), where=widths > 0)
        lefts.append(np.append(xs[0], xs))
        bases.append(np.append(ys[0], ys))
        slopes.append(np.concatenate([[0.0], inner, [0.0]]))
    piece = count_reached(x, knots)
    return (x - pick(lefts, piece)) * pick(slopes, piece) + pick(bases, piece)


def one_hot(places: Value, positions: Array) -> Value:
    return places.op("Equal", positions.astype(np.float64)).cast(np.float64)


def column(x: Value, index: int) -> Value:
    return x.op("Gather", integers([index]), axis=1)


def normalised(x: Value, width: int) -> Value:
    """Rows that add up to 1. A row of zeros becomes uniform."""
    total = x.reduce("ReduceSum", [1])
    empty = total.op("Equal", 0.0)
    return empty.op("Where", 1 / width, x / empty.op("Where", 1.0, total))
