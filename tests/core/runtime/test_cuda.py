"""onnxruntime's real CUDA provider over stub CUDA libraries, so that no card is needed.

It looks up its kernel table, binds buffers and captures graphs as it would on a card. No kernel
runs, and every output is zero: these tests say nothing of a GPU's bits.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import httpx
import onnxruntime
import pytest

from batchproof.bundle.folder import open_bundle, write_bundle
from batchproof.compiler import arithmetic
from batchproof.compiler.exact import quantize
from batchproof.compiler.operators import EXACT_OPERATORS
from batchproof.runtime import devices
from batchproof.serving import launch
from benchmarks.float64 import widened
from tests.graphs import export, simple
from tests.lengths import LONGEST, masked_mean, plain_mean
from tests.operators import CASES, NARROW_CASES

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"

HOST_ADDRESSES = (
    "The model cannot be captured as a CUDA graph, and runs uncaptured: "
    "its products copy addresses from the host."
)

OPEN_EACH = """
import json, pathlib, sys
from batchproof.bundle.folder import MODEL, open_bundle
from batchproof.runtime.cuda import CudaRunner
from batchproof.runtime.integers import for_device
found = {}
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    bundle = open_bundle(path)
    runner = CudaRunner(for_device(bundle.read(MODEL), 0), bundle.manifest, [1, 4], 0)
    options = runner.session.get_provider_options()["CUDAExecutionProvider"]
    found[path.name] = {"notes": runner.notes, **options}
print(json.dumps(found))
"""

PLACE = """
import pathlib, sys
from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
engine = Engine(open_bundle(pathlib.Path(sys.argv[1])), device="auto")
print(engine.device, *engine.notes)
"""


@pytest.fixture(scope="module")
def stored(root):
    return root / "tests/stored/format-1"


@pytest.fixture(scope="module")
def stubs(program, root, tmp_path_factory):
    if not PROVIDER.exists():
        pytest.skip("this onnxruntime has no CUDA provider for Linux")
    if (Path(onnxruntime.__file__).parents[1] / "nvidia").exists():
        pytest.skip("the real CUDA libraries are installed, and would be loaded instead")
    folder, source = tmp_path_factory.mktemp("stubs"), (root / "tests/stub_cuda.c").read_text()
    linked = subprocess.check_output([program("nm"), "-D", "--undefined-only", PROVIDER], text=True)
    looked_up = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())
    names = {"cuInit", *re.findall(r" (_*cu\w+)", linked), *map(bytes.decode, looked_up)}
    names -= set(re.findall(r"(\w+)\(", source))
    (folder / "all.c").write_text(source + "".join(f"long {n}() {{ return 0; }}\n" for n in names))
    subprocess.run([program("gcc"), "-c", "-fPIC", "all.c"], cwd=folder, check=True)
    for name in (devices.DRIVER, *devices.LIBRARIES):
        link = ["gcc", "-shared", f"-Wl,-soname,{name},--default-symver", "-o", name, "all.o"]
        subprocess.run(link, cwd=folder, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def open_each(models, env):
    return json.loads(subprocess.check_output([sys.executable, "-c", OPEN_EACH, models], env=env))


def placed(model, env):
    """The device that `auto` picks, and the notes."""
    printed = subprocess.check_output([sys.executable, "-c", PLACE, model], env=env, text=True)
    return printed.strip().partition(" ")[::2]


def failure(model, env, device="cuda"):
    command = [sys.executable, "-m", "batchproof", "serve", model, "--port=0", f"--device={device}"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_trained_models_are_captured_with_tf32_off(stubs, models):
    found = open_each(models, stubs)
    settings = {(str(m["notes"]), m["enable_cuda_graph"], m["use_tf32"]) for m in found.values()}
    assert settings == {("[]", "1", "0")}


def test_an_open_length_is_captured_only_if_it_can_be_padded(stubs, tmp_path):
    export(masked_mean(), tmp_path / "masked", max_length=LONGEST)
    export(plain_mean(), tmp_path / "plain", max_length=LONGEST, arithmetic="float32")
    found = open_each(tmp_path, stubs)
    assert [(m["notes"], m["enable_cuda_graph"]) for m in found.values()] == [([], "1"), ([], "0")]


@pytest.mark.slow
def test_every_operator_that_export_emits_has_a_cuda_kernel(stubs, tmp_path):
    graphs = {name: build() for name, build in CASES.items()}
    assert EXACT_OPERATORS.keys() <= {
        node.op_type for model in graphs.values() for node in model.graph.node
    }
    for name, model in graphs.items():
        export(model, tmp_path / name, arithmetic="exact")
    export(simple(4, "y = Atan(x)"), tmp_path / "control")  # CUDA has no Atan.
    noted = {name: m["notes"] for name, m in open_each(tmp_path, stubs).items() if m["notes"]}
    assert "no CUDA kernel" in noted.pop("control")[-1]
    others = [name for name, notes in noted.items() if notes != [HOST_ADDRESSES]]
    # Trees have no kernel, and onnxruntime counts row numbers on the CPU.
    assert [name for name in others if "tree" not in name.lower()] == ["each row's own token"]


def test_an_exact_convolution_is_never_captured(stubs, tmp_path):
    export(CASES["Conv 2-D"](), tmp_path / "m")
    found = open_each(tmp_path, stubs)["m"]
    assert (found["notes"], found["enable_cuda_graph"]) == ([HOST_ADDRESSES], "0")
    # The control: a capture would record a copy from the host, which only the stubs refuse.
    unguarded = "from batchproof.runtime import cuda\ncuda._broadcasts_weights = lambda _: 0\n"
    command = [sys.executable, "-c", unguarded + OPEN_EACH, tmp_path]
    (note,) = json.loads(subprocess.check_output(command, env=stubs))["m"]["notes"]
    assert "CUDA failure 901" in note


def test_products_of_bytes_are_captured_wholly_on_a_card(stubs, tmp_path):
    for name, build in NARROW_CASES.items():
        export(build(), tmp_path / name, precision="int16")
    found = open_each(tmp_path, stubs).values()
    assert [(m["notes"], m["enable_cuda_graph"]) for m in found] == [([], "1")] * len(NARROW_CASES)


def test_control_a_product_of_bytes_that_is_not_padded_fails(stubs, monkeypatch, tmp_path):
    monkeypatch.setattr(quantize, "_GROUP", 1)
    export(NARROW_CASES["odd sizes"](), tmp_path / "m", precision="int8")
    with pytest.raises(subprocess.CalledProcessError):
        open_each(tmp_path, stubs)


def test_a_card_that_cannot_multiply_bytes_is_passed_over(stubs, root):
    model = root / "tests/stored/format-3/int16"
    device, note = placed(model, stubs | {"STUB_NO_BYTES": "1"})
    assert (device, "fails on a small test graph" in note) == ("cpu", True)


def test_a_model_with_many_checks_is_captured(stubs, monkeypatch, tmp_path):
    roots = "".join(f"t{i + 1} = Sqrt(t{i}); " for i in range(40))
    model = simple(4, f"t0 = Abs(x); {roots} y = Neg(t40)")
    export(model, tmp_path / "nested")
    monkeypatch.setattr(arithmetic, "nest_concats", lambda graph: None)
    export(model, tmp_path / "control")
    captured = {name: m["enable_cuda_graph"] for name, m in open_each(tmp_path, stubs).items()}
    assert captured == {"nested": "1", "control": "0"}


def test_the_graphs_that_check_a_card_run_wholly_on_it(stubs, ready, tmp_path):
    wide = widened(open_bundle(ready))
    write_bundle(tmp_path / "wide", wide.manifest, wide.held)
    assert open_each(tmp_path, stubs)["wide"]["notes"] == []
    script = (
        "from batchproof.runtime import integers, rounding, runners\n"
        "for check in rounding.CHECK, integers.CHECK:\n"
        "    graph = integers.for_device(check.file.read_bytes(), 0), check.manifest()\n"
        "    print(runners.open_runner(*graph, [1], 0, threads=1).notes)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], env=stubs) == b"[]\n[]\n"


def test_a_graph_that_cannot_be_captured_runs_uncaptured_and_says_so(stubs, ready, tmp_path):
    shutil.copytree(ready, tmp_path / "model" / "1")
    model = open_each(tmp_path, stubs | {"STUB_NO_CAPTURE": "1"})["model"]
    assert model["enable_cuda_graph"] == "0"
    (note,) = model["notes"]
    assert note.endswith("runs uncaptured: CUDA failure 901: a failure.")


def test_a_device_that_gives_other_bits_serves_no_exact_model(stubs, ready):
    assert "GPU 0 does not round as IEEE 754 says" in failure(ready.parent, stubs)
    device, note = placed(ready, stubs)
    assert (device, "does not round as" in note) == ("cpu", True)


def test_a_card_that_onnxruntime_has_no_code_for_is_passed_over(stubs, stored):
    env = stubs | {"STUB_NO_CODE": "1"}
    assert placed(stored / "float32", stubs)[0] == "cuda:0"
    device, note = placed(stored / "float32", env)
    assert device == "cpu"
    assert re.match(r"Running on the CPU\. onnxruntime \S+ has no code for GPU 0: CUDA", note)
    assert "has no code for GPU 0" in failure(stored / "float32", env)


def test_a_stored_model_that_cannot_check_its_indices_stays_off_the_card(stubs, stored):
    device, note = placed(stored / "imported", stubs)
    assert (device, "Export it again" in note) == ("cpu", True)
    assert "out of range. Export it again" in failure(stored / "imported", stubs)


@pytest.fixture(scope="module")
def heard(stubs, stored):
    """For each step of `stub_listener.py`, the calls made, as (call, card, thread)."""
    script = Path(__file__).with_name("stub_listener.py")
    env = stubs | {"CUBLAS_EMULATE_DOUBLE_PRECISION": "1"}
    command = [sys.executable, script, stored / "float32"]
    return json.loads(subprocess.check_output(command, env=env, timeout=120))


def test_other_models_are_served_while_one_loads(heard):
    calls = [call for call, _, _ in heard["load beside requests"]]
    opening, *between, _ = " ".join(calls).split("capture")
    assert "answered" in opening
    assert ["answered" in part for part in between] == [True, True]


@pytest.mark.parametrize("step", ["drop", "fail to capture"])
def test_sessions_are_freed_on_the_cuda_thread(heard, step):
    assert {thread for call, _, thread in heard[step] if call.startswith("free")} == {"cuda"}


def test_each_of_two_cards_waits_for_its_own_inputs(heard):
    cards = [card for call, card, _ in heard["alternate"] if call == "synchronise"]
    assert [card for card, _ in groupby(cards)] == [0, 1, 0, 1]


def test_cublas_is_kept_from_emulating_float64(heard):
    assert {call for call, _, _ in heard["load"] if "float64" in call} == {"native float64"}


def test_each_usual_mistake_gets_its_cause_and_its_fix(stubs, ready, tmp_path):
    old = failure(ready.parent, stubs | {"STUB_VERSION": "12040"})
    assert "supports CUDA 12.4, and onnxruntime needs CUDA 13. Install driver 580" in old
    assert "There is no GPU 3: the driver sees 2" in failure(ready.parent, stubs, "cuda:3")
    assert "no memory left. Stop other" in failure(ready.parent, stubs | {"STUB_FULL": "1"})
    shutil.copytree(stubs["LD_LIBRARY_PATH"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "libcudnn.so.9").unlink()
    missing = failure(ready.parent, stubs | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert "missing (libcudnn.so.9). Run: pip install" in missing


@pytest.mark.skipif(not PROVIDER.exists(), reason="onnxruntime-gpu is not installed")
def test_the_cpu_build_installed_over_the_gpu_build_is_named(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    problem = devices.cuda_problem.__wrapped__(0)
    assert "installed over onnxruntime-gpu. Run: pip uninstall" in problem


def test_a_lost_device_turns_health_off(stubs, tmp_path):
    export(simple(2, "y = Relu(x)"), tmp_path / "models" / "m", arithmetic="float32")
    env = stubs | {"STUB_LOST_IF_EXISTS": str(tmp_path / "lost")}
    with (
        launch(tmp_path / "models", "--device=auto", env=env) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):

        def statuses():
            asked = client.post("/v1/models/m:predict", json={"instances": [[1, 2]]})
            health = [client.get(f"/v2/health/{kind}") for kind in ("live", "ready")]
            return [response.status_code for response in (asked, *health)]

        assert client.get("/v2/models/m").json()["device"] == "cuda:0"
        assert statuses() == [200] * 3
        (tmp_path / "lost").touch()
        assert statuses() == [503] * 3
