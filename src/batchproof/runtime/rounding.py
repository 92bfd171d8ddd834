"""Whether a device rounds each operation as IEEE 754 says, which exact models rest on.

A bundle's probe cannot tell: its outputs are float32, and that cast hides a change in the last bits
of a float64. So each device runs one small graph whose outputs stay float64, on operands for which
the usual shortcuts change the result.

Serving has no `onnx` package, so the graph is stored beside this file. After a change here, run
`python -m batchproof.runtime.rounding` to write it again.
"""

from functools import cache
from pathlib import Path

import numpy as np

from batchproof.bundle.manifest import Manifest, Probe, TensorSpec
from batchproof.runtime.runners import open_runner
from batchproof.tensors import Tensors, changed_rows, take

GRAPH = Path(__file__).with_suffix(".onnx")
# A prime width reaches both the vector loop of a kernel and its scalar tail.
_ROWS, _WIDTH = 16, 67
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
# Each output, and how a message names it.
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
_MOST = 2**53 // _WIDTH - 1


def constants() -> Tensors:
    """By formula, since the stored graph holds them and a generator's stream may change."""
    top, places = _MOST >> 27, np.arange(_WIDTH**2, dtype=np.int64).reshape(_WIDTH, _WIDTH)
    weights = top - 1 - places * 2654435761 % (top // 8)
    return _float64(
        one=1, seven=7, near_one=1 + 2.0**-30, large=1.5 * 2.0**30, weights=weights, bias=places[0]
    ) | {"last_axis": np.array([1], np.int64)}


def hard_cases() -> tuple[Tensors, Tensors]:
    """The inputs, and the outputs that IEEE 754 gives them."""
    rng, fixed = np.random.default_rng(0), constants()
    a, b = rng.uniform(1, 2, (2, _ROWS, _WIDTH))
    a32, b32 = a.astype(np.float32), b.astype(np.float32)
    per_row = rng.uniform(1, 2, (_ROWS, 1))
    # Subtracting this cancels a product's top 24 bits, and lays bare whether it was rounded.
    near_ab = (a * b).astype(np.float32).astype(np.float64)
    terms = rng.integers(_MOST * 7 // 8, _MOST, (_ROWS, _WIDTH))
    # 27 bits, which float32 cannot hold, by 20.
    heads = rng.integers(7 * 2**24, 2**27, (_ROWS, 2, 3, _WIDTH))
    whole, weights, bias = heads[:, 0, 0], *(fixed[x].astype(np.int64) for x in ("weights", "bias"))
    head_weights = rng.choice(weights.ravel(), (_ROWS, 2, _WIDTH, 3))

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


@cache
def misrounded(card: int | None) -> tuple[str, ...]:
    """The operations that a GPU, or the CPU, gets wrong when it runs them as it would a model."""
    inputs, expected = hard_cases()
    # Libraries pick one kernel for a single row, and another for many.
    sizes = [1, _ROWS]
    run = open_runner(GRAPH.read_bytes(), hard_manifest(), sizes, card, threads=1).run
    wrong = set()
    for rows in map(slice, sizes):
        ours, right = run(take(inputs, rows)), take(expected, rows)
        wrong |= {name for name in right if changed_rows({name: ours[name]}, right).any()}
    return tuple(words for name, words in OPERATIONS.items() if name in wrong)


def build_graph() -> bytes:
    import onnx.parser

    manifest = hard_manifest()
    inputs, outputs = (
        ", ".join(f"double[batch, {str(spec.shape).strip('(,)')}] {spec.name}" for spec in specs)
        for specs in (manifest.inputs, manifest.outputs)
    )
    header = '<ir_version: 10, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(f"{header} rounding ({inputs}) => ({outputs}) {{{_NODES}}}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, n) for n, x in constants().items()
    )
    return model.SerializeToString()


def _float64(**values: object) -> Tensors:
    return {name: np.asarray(value, np.float64, order="C") for name, value in values.items()}


def hard_manifest() -> Manifest:
    """What a runner needs to know of the graph. The probe is the hard cases."""
    sides = hard_cases()
    inputs, outputs = (
        tuple(TensorSpec(name, "float64", array.shape[1:]) for name, array in side.items())
        for side in sides
    )
    given, expected = ({name: array.tobytes() for name, array in side.items()} for side in sides)
    return Manifest(
        arithmetic="exact",
        run_rows=_ROWS,
        error=0,
        inputs=inputs,
        outputs=outputs,
        table=None,
        files={},
        probe=Probe(given, expected),
    )


if __name__ == "__main__":
    GRAPH.write_bytes(build_graph())
