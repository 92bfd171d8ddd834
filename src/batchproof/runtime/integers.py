"""Products of bytes on a device. The file defines the integers, and the device picks their type.

A file stores uint8 with a zero point of 128, which every processor multiplies rightly. The same
integers can be int8. An int8 right side is quicker, but without VNNI that kernel adds pairs of
products in 16 bits, which saturates, silently, unless one side has only 7 bits. CUDA has a kernel
only for int8 on both sides. So a form is used only once the device has got its worst cases right.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from batchproof.runtime.device_check import ROWS, DeviceCheck
from batchproof.runtime.graph_outline import read_outline
from batchproof.tensors import Array, Tensors

# How the names of a side's constants start: its weights, and the zero that types its activations.
LEFT, RIGHT = "left_bytes", "right_bytes"
SEVEN_BIT_RIGHT = f"{RIGHT}_seven_bit"  # the right side of a product in which one side has 7 bits
ZERO = 128
_INT8 = 3  # in ONNX's list of types
_FLIP_TOP_BIT = bytes(byte ^ ZERO for byte in range(256))
# Enough for a total of over 24 bits, so that its cast rounds.
_TERMS = 1292
# As in a model, the sizes of products come in fours. Both still reach the tail of a vector loop.
_WIDTH = 68

_NODES = """
    ab = Mul(a, b)                 multiply_subtract = Sub(ab, a)
    divide = Div(a, b)             root = Sqrt(a)
    subnormal = Mul(a, tiny)
    lifted = Add(a, large)         round_to_grid = Sub(lifted, large)
    ramp = HardSigmoid<alpha=0.015625, beta=1.0>(ties)
    nearest = Round(ties)
    byte = QuantizeLinear(ties, one, left_bytes_zero)
    byte_product = MatMulInteger(byte, right_bytes_identity, left_bytes_zero, right_bytes_zero)
    quantize = Cast<to=1>(byte_product)
    sum = ReduceSum(terms, last_axis)
    batched = MatMul(heads, head_weights)
    rows = QuantizeLinear(extremes, one, left_bytes_zero)
    by_weights = MatMulInteger(rows, right_bytes_weights, left_bytes_zero, right_bytes_zero)
    dense = Cast<to=1>(by_weights)
    columns = QuantizeLinear(patches, one, right_bytes_zero)
    of_weights = MatMulInteger(left_bytes_weights, columns, left_bytes_zero, right_bytes_zero)
    convolution = Cast<to=1>(of_weights)
    row_sizes = Relu(extremes)
    small_rows = QuantizeLinear(row_sizes, one, left_bytes_lowest)
    by_small = MatMulInteger(
        small_rows, right_bytes_seven_bit_weights, left_bytes_lowest, right_bytes_seven_bit_zero
    )
    seven_bit_dense = Cast<to=1>(by_small)
    column_sizes = Relu(patches)
    small_columns = QuantizeLinear(column_sizes, one, right_bytes_seven_bit_low)
    of_small = MatMulInteger(
        left_bytes_weights, small_columns, left_bytes_zero, right_bytes_seven_bit_low
    )
    seven_bit_convolution = Cast<to=1>(of_small)
"""
OPERATIONS = {
    "multiply_subtract": "a multiply then a subtraction in float32",
    "divide": "a division in float32",
    "root": "a square root in float32",
    "subnormal": "a multiply whose result is subnormal in float32",
    "round_to_grid": "adding and subtracting a large number in float32",
    "ramp": "a HardSigmoid",
    "nearest": "a Round of a tie",
    "quantize": "a QuantizeLinear of a tie",
    "sum": "a ReduceSum of 24 bits",
    "batched": "a batched MatMul of 24 bits",
    "dense": "a product of bytes with weights",
    "convolution": "a product of weights with bytes",
    "seven_bit_dense": "a product of 7-bit values with weights",
    "seven_bit_convolution": "a product of weights with 7-bit values",
}


def for_device(model: bytes, card: int | None) -> bytes:
    """The model in the quickest form that the device gets right."""
    return with_signs(model, _signed_sides(card))


def miscomputed(card: int | None) -> tuple[str, ...]:
    """What the device gets wrong even in that form."""
    return failures(card, _signed_sides(card))


def _signed_sides(card: int | None) -> tuple[str, ...]:
    if card is not None:
        return LEFT, RIGHT
    for sides in ((RIGHT,), (SEVEN_BIT_RIGHT,)):
        if not failures(None, sides):
            return sides
    return ()


@cache
def failures(card: int | None, signed: tuple[str, ...]) -> tuple[str, ...]:
    return CHECK.failures(card, partial(with_signs, sides=signed))


def with_signs(model: bytes, sides: Sequence[str]) -> bytes:
    if not sides:
        return model
    parsed = read_outline(model)
    for tensor in parsed.graph.initializer:
        if tensor.name.startswith(tuple(sides)):
            tensor.data_type, tensor.raw_data = _INT8, tensor.raw_data.translate(_FLIP_TOP_BIT)
    return bytes(parsed.SerializeToString())


def _weights() -> Array:
    """Four rows: the largest byte, the least, those two in alternating pairs, and every byte."""
    places = np.arange(_TERMS)
    largest, least = np.full(_TERMS, 127), np.full(_TERMS, -128)
    alternating = np.where(places // 2 % 2, least, largest)
    return np.array([largest, least, alternating, places % 256 - 128])


def constants() -> Tensors:
    whole: dict[str, Array | int] = {
        f"{LEFT}_zero": 0,
        f"{RIGHT}_zero": 0,
        f"{SEVEN_BIT_RIGHT}_zero": 0,
        f"{LEFT}_lowest": -ZERO,
        f"{SEVEN_BIT_RIGHT}_low": -64,
        f"{SEVEN_BIT_RIGHT}_weights": _weights().T,
        f"{LEFT}_weights": _weights(),
        f"{RIGHT}_weights": _weights().T,
        f"{RIGHT}_identity": np.eye(_WIDTH),
    }
    return (
        {name: np.asarray(x + ZERO).astype(np.uint8, order="C") for name, x in whole.items()}
        | _float32(one=1, tiny=2.0**-140, large=1.5 * 2**13)
        | {"last_axis": np.array([1], np.int64)}
    )


def hard_cases() -> tuple[Tensors, Tensors]:
    rng, fixed, most = np.random.default_rng(0), constants(), 2**24 // _WIDTH
    a, b = rng.uniform(1, 2, (2, ROWS, _WIDTH)).astype(np.float32)
    ties = (rng.integers(-300, 300, (ROWS, _WIDTH)) / 2).astype(np.float32)
    terms = rng.integers(most * 7 // 8, most, (ROWS, _WIDTH))
    # 12 bits, which TF32 and bfloat16 cannot hold, by 6.
    heads = rng.integers(7 * 2**9, 2**12, (ROWS, 2, 3, _WIDTH))
    head_weights = rng.integers(54, most >> 12, (ROWS, 2, _WIDTH, 3))
    weights = _weights()
    extremes, patches = np.tile(weights, (ROWS // 4, 1)), np.tile(weights.T, (ROWS, 1, 1))
    inputs = _float32(a=a, b=b, ties=ties, terms=terms, heads=heads, head_weights=head_weights)
    return inputs | _float32(extremes=extremes, patches=patches), _float32(
        multiply_subtract=a * b - a,
        divide=a / b,
        root=np.sqrt(a),
        subnormal=a * fixed["tiny"],
        round_to_grid=(a + fixed["large"]) - fixed["large"],
        ramp=(ties / 64 + 1).clip(0, 1),
        nearest=np.rint(ties),
        quantize=np.rint(ties).clip(-128, 127).astype(int),
        sum=terms.sum(axis=1, keepdims=True),
        batched=heads @ head_weights,
        dense=extremes @ weights.T,
        convolution=weights @ patches,
        seven_bit_dense=extremes.clip(0) @ weights.T,
        seven_bit_convolution=weights @ patches.clip(0),
    )


def _float32(**values: object) -> Tensors:
    return {name: np.asarray(value, np.float32, order="C") for name, value in values.items()}


CHECK = DeviceCheck(Path(__file__).with_suffix(".onnx"), _NODES, OPERATIONS, constants, hard_cases)

if __name__ == "__main__":
    CHECK.file.write_bytes(CHECK.build())
