"""The promise, in the engine. Each check is also seen to fail where it should."""

import os
import platform
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import given

from batchproof.bundle.folder import open_bundle
from batchproof.compiler.judge.distance import NARROW
from batchproof.runtime.engine import Engine
from batchproof.schema import (
    TableInput,
)
from batchproof.tensors import changed_rows, join
from batchproof_training.demo import in_training_mode
from benchmarks.float64 import widened
from tests.batches import alone, batchings, changed
from tests.graphs import UNSTABLE, dense, export, plain, rows_for
from tests.operators import CASES

ARITHMETICS = ["exact", "float32"]
TRAINED = [f"{norm}-{a}" for norm in ("batch", "layer", "none") for a in ARITHMETICS]


def with_extremes(rows, huge):
    """The rows, and some neighbours that are huge, tiny or zero."""
    scales = (huge, -huge, 1e-40, 0)
    extremes = [{name: x[:2] * np.float32(scale) for name, x in rows.items()} for scale in scales]
    return join([rows, *extremes])


@cache
def trained(path, device):
    bundle = open_bundle(path)
    rows = with_extremes(
        TableInput.trained(bundle.manifest.table, stats=bundle.stats().columns).generate(56), 1e30
    )
    engine = Engine(bundle, device=device)
    return engine, rows, alone(engine.run, rows)


@pytest.mark.parametrize("name", [*TRAINED, "loss", "breast-cancer"])
@given(batches=batchings(64))
def test_a_trained_model_gives_the_same_bytes_in_any_batch(models, device, name, batches):
    engine, rows, expected = trained(models / name, device)
    assert changed(engine.run, rows, batches, expected) == 0


@pytest.mark.parametrize("name", ["batch-exact", "batch-float32"])
def test_a_batch_larger_than_a_run_keeps_its_bytes(models, device, name):
    engine, rows, expected = trained(models / name, device)
    batch = np.random.default_rng(0).integers(0, 64, 2 * engine.run_rows + 5)
    assert changed(engine.run, rows, [batch], expected) == 0


def test_control_training_mode_batch_norm_fails_the_check(models):
    _, rows, _ = trained(models / "batch-exact", "cpu")
    live = in_training_mode(onnx.load(models / "batch-exact/1/source.onnx"))
    assert changed(plain(live), rows) > 55


@pytest.mark.parametrize("case", UNSTABLE)
def test_control_plain_float32_fails_the_check(case):
    build, settings = UNSTABLE[case]
    assert changed(plain(build(), **settings), rows_for(build())) > 0


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("case", UNSTABLE)
def test_what_breaks_plain_float32_keeps_its_bytes(case, arithmetic, device, tmp_path):
    model = UNSTABLE[case][0]()
    bundle = export(model, tmp_path, arithmetic=arithmetic)
    rows = with_extremes(rows_for(model), 1e25)
    expected = alone(Engine(bundle, device=device, threads=1).run, rows)
    engine = Engine(bundle, device=device, threads=2)

    @given(batchings(56))
    def check(batches):
        assert changed(engine.run, rows, batches, expected) == 0

    check()


@pytest.mark.parametrize("case", UNSTABLE)
def test_exact_bytes_depend_on_no_thread_count_device_or_runtime_setting(case, device, tmp_path):
    model = UNSTABLE[case][0]()
    bundle, rows = export(model, tmp_path, arithmetic="exact"), rows_for(model)
    expected = alone(Engine(bundle, device="cpu", threads=1).run, rows)
    served = onnx.load(bundle.path / "model.onnx")
    runs = [Engine(bundle, device=device, threads=threads).run for threads in (1, 3, 8)]
    runs += [plain(served, optimise=True), plain(served, **{"session.disable_prepacking": "1"})]
    assert [changed(run, rows, expected=expected) for run in runs] == [0] * 5


def float64_changes(bundle, rows, device):
    wide = widened(bundle)
    expected = alone(Engine(wide, device="cpu", threads=1).run, rows)
    return changed(Engine(wide, device=device, threads=2).run, rows, expected=expected)


@pytest.mark.parametrize("name", ["batch-exact", "layer-exact", "loss", "breast-cancer"])
def test_every_float64_value_of_a_trained_model_is_the_cpus(models, device, name):
    engine, rows, _ = trained(models / name, "cpu")
    assert float64_changes(engine.bundle, rows, device) == 0


# On the CPU, the tests of export compare the same cases.
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_every_float64_value_of_each_operator_is_the_cpus(device, tmp_path):
    found = {}
    for number, (name, build) in enumerate(CASES.items()):
        bundle = export(build(), tmp_path / str(number), arithmetic="exact")
        found[name] = float64_changes(bundle, rows_for(build()), device)
    assert {name: count for name, count in found.items() if count} == {}


ON_ANOTHER_PROCESSOR = """
import sys, numpy, onnxruntime
from batchproof.runtime import integers
rows = {"x": numpy.load(sys.argv[1])}
for path in sys.argv[2:]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    numpy.save(path + ".npy", session.run(None, rows)[0])
print(len(integers.failures(None, ())), len(integers.failures(None, (integers.RIGHT,))))
"""


@pytest.mark.parametrize("processor", ["Nehalem", "Haswell"])
def test_exact_bytes_are_the_same_on_an_emulated_processor(program, processor, tmp_path):
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("this Python is not an x86-64 Linux program")
    model = dense()
    model.graph.node[-1].output[0] = "logits"
    model.graph.node.append(onnx.helper.make_node("Softmax", ["logits"], ["y"]))
    rows = rows_for(model, 32)
    np.save(tmp_path / "rows.npy", rows["x"])
    kinds = {a: {"arithmetic": a} for a in ARITHMETICS} | {p: {"precision": p} for p in NARROW}
    files = {k: export(model, tmp_path / k, **x).path / "model.onnx" for k, x in kinds.items()}
    emulator = [program("qemu-x86_64"), "-cpu", processor, sys.executable]
    script = ["-c", ON_ANOTHER_PROCESSOR, tmp_path / "rows.npy", *files.values()]
    env = os.environ | {"OPENBLAS_CORETYPE": processor}  # numpy's own guess can crash its import.
    stored, signed = map(int, subprocess.check_output([*emulator, *script], env=env).split())
    differing = {
        name: changed_rows({"y": np.load(f"{file}.npy")}, plain(onnx.load(file))(rows)).sum()
        for name, file in files.items()
    }
    assert [differing["exact"], differing["int16"], differing["int8"], stored] == [0] * 4
    if processor == "Nehalem":  # The control: it has no fused multiply-add.
        assert differing["float32"] > 16
    else:  # The control: its kernel for signed bytes saturates, and the check sees that.
        assert signed == 2
