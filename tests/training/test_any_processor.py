"""The same data, options and libraries give the same model hash, wherever it is made."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from threadpoolctl import threadpool_limits

from batchproof import load
from batchproof_training import train
from tests.core.runtime.test_arm import emulator  # noqa: F401
from tests.graphs import rows_for, simple
from tests.loans import OUTCOME, loans

# A constant that is computed, a live norm behind a product, and a norm that folds forward.
IMPORTED = """
    low_rank = MatMul(left, right); wave = Sin(low_rank); w1 = Exp(wave);
    a = Gemm(x, w1); live, mean, variance = BatchNormalization<training_mode=1>(a, g, b, m, v);
    t = Tanh(live); n = BatchNormalization(t, g, b, m, v); y = Gemm(n, w2)
"""


def rebuild(python, folder, root, **env):
    env |= {"PYTHONPATH": f"{root / 'src'}:{root / 'training'}", "ORT_DISABLE_TELEMETRY": "1"}
    script = Path(__file__).with_name("rebuild.py")
    return json.loads(subprocess.check_output([*python, script, folder], env=env))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    loans().to_csv(folder / "loans.csv", index=False)
    model = simple(40, IMPORTED, left=(40, 30), right=(30, 24), w2=(24, 3), norm=24)
    onnx.save(model, folder / "imported.onnx")
    np.save(folder / "imported.npy", rows_for(model)["x"])
    return folder


@pytest.fixture(scope="module")
def native(folder, root):
    return rebuild([sys.executable], folder, root, **os.environ)


def differing(ours, theirs):
    return {name for name in ours if ours[name] != theirs[name]}


def test_the_thread_count_does_not_change_the_hash(tmp_path):
    def trained(threads):
        # Batches of 128 through layers of 176 are large enough for BLAS to share out.
        # The first epoch always runs on one thread.
        options = OUTCOME | {"hidden": (176, 176), "epochs": 2}
        with threadpool_limits(threads):
            return load(train(loans(2300), out=tmp_path, **options).path).model_hash

    assert trained(1) == trained(2)


@pytest.mark.slow
def test_an_old_x86_processor_makes_the_same_models(program, folder, root, native):
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("this Python is not an x86-64 Linux program")
    python = [program("qemu-x86_64"), "-cpu", "Nehalem", sys.executable]
    emulated = rebuild(python, folder, root, OPENBLAS_CORETYPE="Nehalem")
    # The control trains with BLAS's own float32 products, and Nehalem has no fused multiply-add.
    assert differing(native, emulated) == {"control"}


@pytest.mark.slow
def test_an_arm_processor_makes_the_same_models(emulator, folder, root, native):  # noqa: F811
    assert differing(native, rebuild(emulator, folder, root)) == {"control"}
