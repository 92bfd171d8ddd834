"""What earlier releases wrote. The files under tests/stored are never regenerated."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from batchproof import load

STORED = Path(__file__).parents[1] / "stored"
MODELS = {f"{path.parent.name}/{path.name}": path for path in sorted(STORED.glob("*/*"))}
EXACT = [name for name in MODELS if not name.endswith("float32")]


def recorded(name):
    return json.loads((MODELS[name] / "answers.json").read_bytes())


@pytest.mark.parametrize("name", EXACT)
def test_a_stored_exact_bundle_gives_the_bits_it_gave(name, device):
    if (name, device) == ("format-1/imported", "cuda"):
        device = "auto"  # Its graph does not check its indices, so it stays on the CPU.
    model, then = load(MODELS[name], device=device), recorded(name)
    assert model.model_hash == then["hash"]
    assert json.dumps(model.predict(then["rows"])) == json.dumps(then["answers"])


def test_a_stored_float32_bundle_gives_the_values_it_gave(device):
    then = recorded("format-1/float32")
    answers = load(MODELS["format-1/float32"], device=device).predict(then["rows"])
    for now, before in zip(answers, then["answers"], strict=True):
        assert now == before | {"probabilities": pytest.approx(before["probabilities"], rel=1e-5)}


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_bundle_can_be_inspected_and_verified(name, cli):
    assert recorded(name)["hash"] in cli("inspect", MODELS[name]).out
    assert cli("verify", MODELS[name]).status == 0


def test_a_stored_float32_bundle_of_an_open_length_gives_the_values_it_gave():
    then = recorded("format-2/signal-float32")
    answers = load(MODELS["format-2/signal-float32"]).predict(then["rows"])
    for now, before in zip(answers, then["answers"], strict=True):
        assert now["y"] == pytest.approx(before["y"], rel=1e-5)


def test_a_stored_source_can_be_exported_again(cli, tmp_path):
    source = MODELS["format-1/categories"] / "1/source.onnx"
    then = recorded("format-1/categories")
    assert cli("export", source, "--out", tmp_path).status == 0
    for now, before in zip(load(tmp_path).predict(then["rows"]), then["answers"], strict=True):
        assert now == before | {"probabilities": pytest.approx(before["probabilities"], rel=1e-5)}


@pytest.mark.parametrize("name", [n for n in MODELS if (MODELS[n] / "model.pickle").exists()])
def test_a_stored_pickle_gives_the_bits_it_gave(name):
    model, then = pickle.loads((MODELS[name] / "model.pickle").read_bytes()), recorded(name)
    assert json.dumps(model.predict(then["rows"])) == json.dumps(then["answers"])


def test_the_oldest_pickle_loads_in_a_process_that_has_imported_nothing():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).model_hash)"
    stored = (MODELS["format-1/categories"] / "model.pickle").read_bytes()
    printed = subprocess.check_output([sys.executable, "-c", script], input=stored)
    assert printed.decode().strip() == recorded("format-1/categories")["hash"]


@pytest.mark.parametrize("name", [name for name in MODELS if "reasons" in recorded(name)])
def test_a_stored_bundle_gives_the_reasons_it_gave(name):
    then = recorded(name)
    assert json.dumps(load(MODELS[name]).explain(then["rows"][:3])) == json.dumps(then["reasons"])


def test_a_stored_history_keeps_its_promotion_and_its_numbers(cli, tmp_path):
    model = shutil.copytree(MODELS["format-2/promoted"], tmp_path / "model")
    assert load(model).version == "1"
    shutil.rmtree(model / "2")
    assert f"Wrote {model / '3'}" in cli("export", model / "1/source.onnx").out
    assert load(model).version == "1"


def test_a_stored_log_replays_on_the_bundles_that_wrote_it(cli):
    result = cli("replay", STORED.parent / "logs/format-1-of-bundles-2", STORED / "format-2")
    assert result.status == 0
    assert "22 decisions: 22 have the same bits" in result.out
