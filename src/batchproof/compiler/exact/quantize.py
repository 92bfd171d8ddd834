"""Products with weights in 8 or 16 bits. Their sums are of integers, and so cannot round.

Each slice of the activations that a sum reads, and each output's weights, is scaled so that its
largest entry is 127, and rounded to a byte. For 16 bits, what that rounding took is a second byte:

    (x + x'/256) (w + w'/256)  =  x w  +  [x, x'] [w', w] / 256,   without x' w' / 65536

Bytes are stored as uint8 with a zero point of 128, since that is the only form which every
processor multiplies rightly. `runtime/integers.py` may give them a sign, and finds them by name.
Where the activations are not negative they have only 7 bits, and the right side is named for that.

cuBLAS may refuse a product of bytes unless its terms, and the columns of its right side, come in
fours. So both are padded: the weights with zeros, and the activations with any of their values.
"""

from collections.abc import Callable, Sequence

import numpy as np

from batchproof.compiler.exact import grid
from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.runtime.integers import LEFT, RIGHT, SEVEN_BIT_RIGHT, ZERO
from batchproof.tensors import Array

# Twice this many products of two bytes, without their zero taken off, fit an int32.
MOST_TERMS = 2**14
_TOP, _FINER = 127.0, 256.0
_GROUP = 4


def times_weights(x: Value, weights: Array, count: int) -> Value:
    """`x @ weights.T`, with `count` bytes for each value."""
    outputs, terms = weights.shape[-2:]
    weights = _with_zeros(_with_zeros(weights, -1), -2)
    seven_bits = count == 1 and x.nonnegative
    right = SEVEN_BIT_RIGHT if seven_bits else RIGHT
    zero = _stored(x.builder, np.array(-ZERO if seven_bits else 0), LEFT)  # so 0 to 127 are stored
    parts, unit = _bytes(x, [-1], count, zero)
    slices, units = _weight_bytes(weights, count)
    parts = [_in_fours(part, -1, terms) for part in parts]
    pairs = [
        (x.builder.concat(parts[:n], -1), _stored(x.builder, w.swapaxes(-1, -2), right))
        for n, w in enumerate(slices, start=1)
    ]
    total = _sum(pairs, zero, _stored(x.builder, np.array(0), right))
    product = total * unit * units.swapaxes(-1, -2)
    return product.cut(-1, 0, outputs) if outputs % _GROUP else product


def weights_times(
    weights: Array,
    x: Value,
    axes: Sequence[int],
    count: int,
    columns: Callable[[Value], Value],
    places: int | None,
) -> Value:
    """`weights @ columns(x)`. `columns` only moves values, and a column stays within `axes`.

    There are `places` columns, or None if that follows an open length.
    """
    terms, weights = weights.shape[-1], _with_zeros(weights, -1)
    zero = _stored(x.builder, np.array(0), RIGHT)
    if count == 1 and x.nonnegative:  # With a sign, they are then from -64 to 63.
        zero = _stored(x.builder, np.array(-64), SEVEN_BIT_RIGHT)
    parts, unit = _bytes(x, axes, count, zero)
    slices, units = _weight_bytes(weights, count)
    parts = [_in_fours(_in_fours(columns(part), -2, terms), -1, places) for part in parts]
    pairs = [
        (_stored(x.builder, w, LEFT), x.builder.concat(parts[:n], -2))
        for n, w in enumerate(slices, start=1)
    ]
    total = _sum(pairs, _stored(x.builder, np.array(0), LEFT), zero)
    if places is None:
        total = _first(total, -1, x.op("Shape", start=-1))
    elif places % _GROUP:
        total = total.cut(-1, 0, places)
    # onnxruntime's optimiser would take a product of the two units into a kernel of its own.
    return total * (unit.reshape(0, 1, -1) / (1 / units))


def _with_zeros(weights: Array, axis: int) -> Array:
    pads = [(0, 0)] * weights.ndim
    pads[axis] = (0, -weights.shape[axis] % _GROUP)
    return np.pad(weights, pads)


def _in_fours(x: Value, axis: int, length: int | None) -> Value:
    """`x` with its first values repeated at the end. CUDA has a Concat of bytes, and no Pad."""
    spare = _GROUP - 1 if length is None else -length % _GROUP
    longer = x.builder.concat([x, *[x.cut(axis, 0, 1)] * spare], axis)
    if length is not None:
        return longer
    group = integers([_GROUP])
    return _first(longer, axis, longer.op("Shape").op("Gather", integers([axis])) / group * group)


def _first(x: Value, axis: int, count: Value) -> Value:
    return x.op("Slice", integers([0]), count, integers([axis]))


def _bytes(x: Value, axes: Sequence[int], count: int, zero: Value) -> tuple[list[Value], Value]:
    """x and x', and their unit."""
    most = grid.largest(x, axes)
    x = x * (_TOP / most)
    low = (x - x.op("Round")).op("QuantizeLinear", 1 / _FINER, zero)
    return [x.op("QuantizeLinear", 1.0, zero), low][:count], most / _TOP


def _weight_bytes(weights: Array, count: int) -> tuple[list[Array], Array]:
    """w and [w', w], and their unit for each output."""
    most = np.maximum(np.abs(weights).max(axis=-1, keepdims=True), grid.TINY_FLOAT32)
    units = (most / _TOP).astype(np.float32).astype(np.float64)
    high = np.rint(weights / units)
    low = np.rint((weights / units - high) * _FINER).clip(-_TOP, _TOP)
    return [high, np.concatenate([low, high], axis=-1)][:count], units


def _sum(pairs: list[tuple[Value, Value]], *zeros: Value) -> Value:
    high, *low = (a.op("MatMulInteger", b, *zeros).cast(np.float32) for a, b in pairs)
    return high + low[0] * (1 / _FINER) if low else high


def _stored(builder: Builder, whole: Array, side: str) -> Value:
    return builder.exactly((whole + ZERO).astype(np.uint8), side)
