"""What earlier releases wrote. The files under tests/stored are never regenerated."""

import json
import pickle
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


def test_a_stored_source_can_be_exported_again(cli, tmp_path):
    source = MODELS["format-1/categories"] / "1/source.onnx"
    then = recorded("format-1/categories")
    assert cli("export", source, "--out", tmp_path).status == 0
    for now, before in zip(load(tmp_path).predict(then["rows"]), then["answers"], strict=True):
        assert now == before | {"probabilities": pytest.approx(before["probabilities"], rel=1e-5)}


def test_a_stored_pickle_gives_the_bits_it_gave():
    model = pickle.loads((MODELS["format-1/categories"] / "model.pickle").read_bytes())
    then = recorded("format-1/categories")
    assert json.dumps(model.predict(then["rows"])) == json.dumps(then["answers"])
