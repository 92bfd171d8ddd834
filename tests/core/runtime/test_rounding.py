"""The check that a device rounds float64 as written, and the faults that it must see."""

import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import onnxruntime
import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.folder import MODEL, open_bundle
from batchproof.runtime import session
from batchproof.runtime.rounding import (
    CHECK,
    OPERATIONS,
    constants,
    hard_cases,
    misrounded,
)
from batchproof.tensors import changed_rows
from benchmarks.float64 import widened
from benchmarks.gpu import check
from tests.core.runtime import faults

FAULTS = {
    faults.fuse_multiply_add: ["multiply_add", "multiply_subtract"],
    faults.divide_by_reciprocal: ["divide", "divide_by_row", "divide_by_constant"],
    faults.root_by_reciprocal: ["root"],
    faults.cancel_add_and_subtract: ["round_to_grid"],
    faults.sum_in_52_bits: ["matmul", "gemm", "batched", "sum"],
    faults.move_through_float32: ["largest", "transpose", "transpose_heads"],
    faults.keep_float32_wide: ["narrow", "narrow_multiply_subtract", "narrow_divide"],
}


@pytest.fixture
def runtime(monkeypatch):
    """Gives this process an onnxruntime that has a fault, or its optimiser always on."""

    def install(fault=None):
        def faulty(model, options, **rest):
            if fault is None:
                options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
            else:
                model = faults.with_fault(model, fault)
            return onnxruntime.InferenceSession(model, options, **rest)

        monkeypatch.setattr(session, "Session", faulty)
        misrounded.cache_clear()

    yield install
    misrounded.cache_clear()


def test_the_device_rounds_as_written(device):
    assert misrounded(0 if device == "cuda" else None) == ()


def test_the_stored_graph_is_the_one_that_the_code_describes():
    assert CHECK.file.read_bytes() == CHECK.build()


def test_the_expected_values_are_the_rationals_rounded_once_an_operation():
    inputs, expected = hard_cases()
    exact = np.vectorize(Fraction, otypes=[object])
    x = {name: exact(array) for name, array in (inputs | constants()).items()}

    def rounded(values):
        return exact(values.astype(float))

    def narrow(values):
        return rounded(values.astype(float).astype(np.float32))

    a, b, product = x["a"], x["b"], x["whole"] @ x["weights"]
    sums = {"matmul": product, "gemm": product + x["bias"], "sum": x["terms"].sum(1, keepdims=True)}
    sums["batched"] = x["heads"] @ x["head_weights"]
    truth = {
        "multiply_add": rounded(a * b) + x["minus_near_ab"],
        "multiply_subtract": rounded(a * b) - x["near_ab"],
        "multiply_near_one": a * x["near_one"],
        "divide": a / b,
        "divide_by_row": a / x["per_row"],
        "divide_by_constant": a / 7,
        "multiply_by_reciprocal": rounded(1 / b) * a,
        "root": np.vectorize(lambda v: Fraction(math.isqrt(int(v * 4**200)), 2**200))(a),
        "round_to_grid": rounded(a + x["large"]) - x["large"],
        **sums,
        "largest": a.max(1, keepdims=True),
        "transpose": a,
        "transpose_heads": x["heads"].transpose(0, 3, 1, 2),
        "narrow": narrow(a),
        "narrow_multiply_subtract": narrow(narrow(narrow(a) * narrow(b)) - narrow(a)),
        "narrow_divide": narrow(narrow(a) / narrow(b)),
    }
    assert truth.keys() == OPERATIONS.keys() == expected.keys()
    assert not changed_rows({n: v.astype(float) for n, v in truth.items()}, expected).any()
    for total in sums.values():
        assert {int(value).bit_length() for value in total.flat} == {53}


@pytest.mark.parametrize("fault", FAULTS)
def test_control_a_faulty_runtime_serves_no_stored_exact_bundle(runtime, ready, root, fault):
    runtime(fault)
    assert misrounded(None) == tuple(OPERATIONS[name] for name in FAULTS[fault])
    with pytest.raises(BatchproofError, match="The CPU does not round as IEEE 754 says"):
        load(ready, device="cpu")
    assert load(root / "tests/stored/format-1/float32", device="cpu").arithmetic == "float32"


def test_control_onnxruntimes_own_optimiser_fails_the_check(runtime):
    runtime()
    assert OPERATIONS["multiply_by_reciprocal"] in misrounded(None)


@pytest.mark.parametrize("fault", [faults.fuse_multiply_add, faults.divide_by_reciprocal])
def test_control_the_cast_to_float32_hides_what_float64_values_show(root, fault):
    bundle = open_bundle(root / "tests/stored/format-1/layer-norm")
    wide = widened(bundle)
    rows, in_float64 = wide.manifest.probe_rows()
    _, in_float32 = bundle.manifest.probe_rows()
    faulty = session.open_session(faults.with_fault(wide.read(MODEL), fault))
    outputs = session.run_session(faulty, rows)
    assert not changed_rows(in_float32, outputs).any()
    assert changed_rows(in_float64, outputs).any()


@pytest.mark.parametrize("fault", [faults.fuse_multiply_add, faults.divide_by_reciprocal])
def test_control_the_gpu_check_fails_on_a_faulty_runtime(runtime, fault, tmp_path, capsys):
    runtime(fault)
    assert not check("cpu", tmp_path, budget=0)
    assert OPERATIONS[FAULTS[fault][0]] in capsys.readouterr().out


def test_a_model_is_checked_and_loaded_without_the_onnx_package(ready):
    script = "import sys, batchproof; sys.modules['onnx'] = None; batchproof.load(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, ready], check=True)
