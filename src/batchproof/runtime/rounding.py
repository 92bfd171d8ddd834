"""Whether a device rounds each operation as IEEE 754 says, which exact models rest on.

A bundle's probe cannot tell: its outputs are float32, and that cast hides a change in the last bits
of a float64. So each device runs one small graph whose outputs stay float64, on operands for which
the usual shortcuts change the result.
"""

from functools import cache
from pathlib import Path

import numpy as np

from batchproof.runtime.device_check import ROWS, WIDTH, DeviceCheck
from batchproof.tensors import Tensors

_NODES = """
    ab = Mul(a, b)                 multiply_add = Add(ab, minus_near_ab)
    ba = Mul(b, a)                 multiply_subtract = Sub(ba, near_ab)
    multiply_near_one = Mul(a, near_one)
    divide = Div(a, b)
    divide_by_row = Div(a, per_row)
    divide_by_constant = Div(a, seven)
    reciprocal = Div(one, b)       multiply_by_reciprocal = Mul(reciprocal, a)
    root = Sqrt(a)
    lifted = Add(a, large)         round_to_grid = Sub(lifted, large)
    matmul = MatMul(whole, weights)
    gemm = Gemm(whole, weights, bias)
    batched = MatMul(heads, head_weights)
    sum = ReduceSum(terms, last_axis)
    largest = ReduceMax(a, last_axis)
    turned = Transpose(a)          transpose = Transpose(turned)
    transpose_heads = Transpose<perm=[0, 3, 1, 2]>(heads)
    a32 = Cast<to=1>(a)            narrow = Cast<to=11>(a32)
    b32 = Cast<to=1>(b)            ab32 = Mul(a32, b32)
    less32 = Sub(ab32, a32)        narrow_multiply_subtract = Cast<to=11>(less32)
    over32 = Div(a32, b32)         narrow_divide = Cast<to=11>(over32)
"""
OPERATIONS = {
    "multiply_add": "a multiply then an add",
    "multiply_subtract": "a multiply then a subtraction",
    "multiply_near_one": "a multiply by nearly 1",
    "divide": "a division",
    "divide_by_row": "a division by one number a row",
    "divide_by_constant": "a division by a constant",
    "multiply_by_reciprocal": "a multiply by a reciprocal",
    "root": "a square root",
    "round_to_grid": "adding and subtracting a large number",
    "matmul": "a MatMul of 53 bits",
    "gemm": "a Gemm of 53 bits",
    "batched": "a batched MatMul of 53 bits",
    "sum": "a ReduceSum of 53 bits",
    "largest": "a ReduceMax",
    "transpose": "a Transpose of a matrix",
    "transpose_heads": "a Transpose of four axes",
    "narrow": "a cast to float32",
    "narrow_multiply_subtract": "a multiply then a subtraction in float32",
    "narrow_divide": "a division in float32",
}
# Terms lie between 0.76 * 2^53 / 67 and 2^53 / 67, with room for the bias. So every partial sum is
# a whole number below 2^53, exact in any order, and each total needs all 53 bits.
_MOST = 2**53 // WIDTH - 1


def constants() -> Tensors:
    """By formula, since the stored graph holds them and a generator's stream may change."""
    top, places = _MOST >> 27, np.arange(WIDTH**2, dtype=np.int64).reshape(WIDTH, WIDTH)
    weights = top - 1 - places * 2654435761 % (top // 8)
    return _float64(
        one=1, seven=7, near_one=1 + 2.0**-30, large=1.5 * 2.0**30, weights=weights, bias=places[0]
    ) | {"last_axis": np.array([1], np.int64)}


def hard_cases() -> tuple[Tensors, Tensors]:
    """The inputs, and the outputs that IEEE 754 gives them."""
    rng, fixed = np.random.default_rng(0), constants()
    a, b = rng.uniform(1, 2, (2, ROWS, WIDTH))
    a32, b32 = a.astype(np.float32), b.astype(np.float32)
    per_row = rng.uniform(1, 2, (ROWS, 1))
    # Subtracting this cancels a product's top 24 bits, and so shows whether it was rounded.
    near_ab = (a * b).astype(np.float32).astype(np.float64)
    terms = rng.integers(_MOST * 7 // 8, _MOST, (ROWS, WIDTH))
    # 27 bits, which float32 cannot hold, by 20.
    heads = rng.integers(7 * 2**24, 2**27, (ROWS, 2, 3, WIDTH))
    whole = heads[:, 0, 0]
    weights, bias = fixed["weights"].astype(np.int64), fixed["bias"].astype(np.int64)
    head_weights = rng.choice(weights.ravel(), (ROWS, 2, WIDTH, 3))

    inputs = _float64(a=a, b=b, per_row=per_row, near_ab=near_ab, minus_near_ab=-near_ab)
    inputs |= _float64(whole=whole, terms=terms, heads=heads, head_weights=head_weights)
    # numpy stores the result of each operation, so it can fuse none. The sums are in integers.
    return inputs, _float64(
        multiply_add=a * b - near_ab,
        multiply_subtract=a * b - near_ab,
        multiply_near_one=a * fixed["near_one"],
        divide=a / b,
        divide_by_row=a / per_row,
        divide_by_constant=a / 7,
        multiply_by_reciprocal=(1 / b) * a,
        root=np.sqrt(a),
        round_to_grid=(a + fixed["large"]) - fixed["large"],
        matmul=whole @ weights,
        gemm=whole @ weights + bias,
        batched=heads @ head_weights,
        sum=terms.sum(axis=1, keepdims=True),
        largest=a.max(axis=1, keepdims=True),
        transpose=a,
        transpose_heads=heads.transpose(0, 3, 1, 2),
        narrow=a32,
        narrow_multiply_subtract=a32 * b32 - a32,
        narrow_divide=a32 / b32,
    )


def _float64(**values: object) -> Tensors:
    return {name: np.asarray(value, np.float64, order="C") for name, value in values.items()}


CHECK = DeviceCheck(Path(__file__).with_suffix(".onnx"), _NODES, OPERATIONS, constants, hard_cases)


@cache
def misrounded(card: int | None) -> tuple[str, ...]:
    return CHECK.failures(card)


if __name__ == "__main__":
    CHECK.file.write_bytes(CHECK.build())
