"""Whether a device rounds each float64 operation as IEEE 754 says, which exact models rest on.

A bundle's probe cannot tell: its outputs are float32, and that cast hides a change in the last bits
of a float64. So each device runs one small graph whose outputs stay float64, on operands for which
the usual shortcuts change the result.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from batchproof.bundle.manifest import Manifest, Probe, TensorSpec
from batchproof.runtime.encoding import Node, encode_model
from batchproof.runtime.runners import open_runner
from batchproof.tensors import Tensors, changed_rows, take

# A prime width reaches both the vector loop of a kernel and its scalar tail.
_ROWS, _WIDTH = 16, 67

_NODES: list[Node] = [
    ("Mul", "ab", "a", "b"),
    ("Add", "multiply_add", "ab", "minus_near_ab"),
    ("Mul", "ba", "b", "a"),
    ("Sub", "multiply_subtract", "ba", "near_ab"),
    ("Mul", "multiply_near_one", "a", "near_one"),
    ("Div", "divide", "a", "b"),
    ("Div", "divide_by_row", "a", "per_row"),
    ("Div", "divide_by_constant", "a", "seven"),
    ("Div", "reciprocal", "one", "b"),
    ("Mul", "multiply_by_reciprocal", "reciprocal", "a"),
    ("Sqrt", "root", "a"),
    ("Add", "lifted", "a", "large"),
    ("Sub", "round_to_grid", "lifted", "large"),
    ("MatMul", "matmul", "whole", "weights"),
    ("Gemm", "gemm", "whole", "weights", "bias"),
    ("ReduceSum", "sum", "terms", "last_axis"),
]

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
    "sum": "a ReduceSum of 53 bits",
}


@dataclass(frozen=True)
class HardCases:
    constants: Tensors
    inputs: Tensors
    expected: Tensors


def hard_cases() -> HardCases:
    rng = np.random.default_rng(0)
    a, b = rng.uniform(1, 2, (2, _ROWS, _WIDTH))
    per_row = rng.uniform(1, 2, (_ROWS, 1))
    # Subtracting this cancels a product's top 24 bits, and lays bare whether it was rounded.
    near_ab = (a * b).astype(np.float32).astype(np.float64)
    near_one, large = 1 + 2.0**-30, 1.5 * 2.0**30

    # Terms lie between 0.76 * 2^53 / 67 and 2^53 / 67, with room for the bias. So every partial
    # sum is a whole number below 2^53, exact in any order, and each total needs all 53 bits.
    most = 2**53 // _WIDTH - 1
    terms = rng.integers(most * 7 // 8, most, (_ROWS, _WIDTH))
    # 27 bits, which float32 cannot hold, by 20.
    whole = rng.integers(7 * 2**24, 2**27, (_ROWS, _WIDTH))
    weights = rng.integers((most >> 27) * 7 // 8, most >> 27, (_WIDTH, _WIDTH))
    bias = rng.integers(0, _WIDTH, _WIDTH)

    constants = _float64(
        one=1, seven=7, near_one=near_one, large=large, weights=weights, bias=bias
    ) | {"last_axis": np.array([1], np.int64)}
    inputs = _float64(
        a=a, b=b, per_row=per_row, near_ab=near_ab, minus_near_ab=-near_ab, whole=whole, terms=terms
    )
    # numpy stores the result of each operation, so it can fuse none. The sums are in integers.
    expected = _float64(
        multiply_add=a * b - near_ab,
        multiply_subtract=a * b - near_ab,
        multiply_near_one=a * near_one,
        divide=a / b,
        divide_by_row=a / per_row,
        divide_by_constant=a / 7,
        multiply_by_reciprocal=(1 / b) * a,
        root=np.sqrt(a),
        round_to_grid=(a + large) - large,
        matmul=whole @ weights,
        gemm=whole @ weights + bias,
        sum=terms.sum(axis=1, keepdims=True),
    )
    return HardCases(constants, inputs, expected)


def hard_model() -> tuple[bytes, Manifest]:
    """The graph, and a manifest whose probe is the hard cases."""
    cases = hard_cases()
    manifest = _manifest(cases)
    return encode_model(_NODES, cases.constants, manifest.inputs, manifest.outputs), manifest


@cache
def misrounded(card: int | None) -> tuple[str, ...]:
    """The operations that a GPU, or the CPU, gets wrong when it runs them as it would a model."""
    model, manifest = hard_model()
    inputs, expected = manifest.probe_rows()
    # Libraries pick one kernel for a single row, and another for many.
    sizes = [1, _ROWS]
    run = open_runner(model, manifest, sizes, card, threads=1).run
    wrong = set()
    for rows in map(slice, sizes):
        ours, right = run(take(inputs, rows)), take(expected, rows)
        wrong |= {name for name in right if changed_rows({name: ours[name]}, right).any()}
    return tuple(words for name, words in OPERATIONS.items() if name in wrong)


def _float64(**values: object) -> Tensors:
    return {name: np.asarray(value, np.float64) for name, value in values.items()}


def _manifest(cases: HardCases) -> Manifest:
    sides = cases.inputs, cases.expected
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
