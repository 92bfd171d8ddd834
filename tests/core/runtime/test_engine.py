import base64
import json
import shutil

import numpy as np
import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.folder import MODEL, open_bundle
from batchproof.runtime.binding import BoundRunner
from batchproof.runtime.devices import cuda_problem, has_card
from batchproof.runtime.engine import Engine, padded_sizes
from batchproof.runtime.session import open_session
from batchproof.schema import (
    TableInput,
)
from tests.batches import changed
from tests.graphs import export, rows_for, simple


@pytest.fixture
def copy(ready, tmp_path):
    return shutil.copytree(ready, tmp_path / "model" / "1")


def edit_manifest(path, change):
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", ["model.onnx", "stats.json", "source.onnx", "norms.onnx"])
def test_a_changed_file_is_refused(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes() + b" ")
    with pytest.raises(BatchproofError, match=f"{name} does not match the hash"):
        load(copy)


def test_an_exact_model_that_misses_its_probe_by_one_bit_is_refused(copy):
    def flip(manifest):
        outputs = manifest["probe"]["outputs"]
        data = bytearray(base64.b64decode(outputs["probabilities"]))
        data[-4] ^= 1
        outputs["probabilities"] = base64.b64encode(data).decode()

    edit_manifest(copy, flip)
    with pytest.raises(BatchproofError, match="gives other bits"):
        load(copy)


def test_swapped_class_names_are_refused(copy):
    edit_manifest(copy, lambda manifest: manifest["table"]["classes"].reverse())
    with pytest.raises(BatchproofError, match="not those of its model"):
        load(copy)


def test_the_binding_and_padding_of_the_gpu_path_keep_the_bytes_on_the_cpu(ready):
    bundle = open_bundle(ready)
    sizes = padded_sizes(bundle.manifest.run_rows)
    runner = BoundRunner(open_session(bundle.read(MODEL)), bundle.manifest, sizes)
    rows = TableInput.trained(bundle.manifest.table, stats=bundle.stats().columns).generate(1024)
    batches = [np.arange(count)[::-1] for count in (1024, 1, 2, 4, 5, 17, 257, 3)]
    assert any(len(batch) not in sizes for batch in batches)  # so that some runs are padded
    assert changed(runner, rows, batches, Engine(bundle, device="cpu").run(rows)) == 0


def test_float32_runs_rows_singly_and_says_so_when_their_place_matters(tmp_path):
    model = simple(13, "y = Elu(x)")
    engine = Engine(export(model, tmp_path, arithmetic="float32", run_rows=3), device="cpu")
    assert engine.run_rows == 1
    assert "rows run singly" in engine.notes[0]
    assert changed(engine.run, rows_for(model)) == 0


@pytest.mark.skipif(not cuda_problem(0), reason="there is a GPU")
def test_without_a_gpu_auto_advises_only_about_a_card_that_is_there_and_cuda_fails(ready):
    engine = Engine(open_bundle(ready))
    advice = [f"Running on the CPU. {cuda_problem(0)}"] if has_card() else []
    assert (engine.device, engine.notes) == ("cpu", advice)
    with pytest.raises(BatchproofError, match=r"Cannot use cuda\. .* pass --device cpu"):
        load(ready, device="cuda")
