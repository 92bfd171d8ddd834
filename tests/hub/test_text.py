"""Models from Hugging Face with no option given, against their own libraries."""

import json
import subprocess

import numpy as np
import pytest

import batchproof
from batchproof import load
from tests.bert import WORDS
from tests.wire import flood, instances, metric, serving

pytestmark = pytest.mark.slow


def saved(folder):
    if not folder.exists():
        pytest.skip(f"{folder.name} was not fetched")
    return json.loads((folder / "rows.json").read_text())


@pytest.fixture(scope="module")
def minilm(folder_in, tmp_path_factory):
    """It has an ONNX file, so this needs no PyTorch."""
    source = saved(folder_in("BATCHPROOF_HUB") / "minilm")["source"]
    return batchproof.export(source, out=tmp_path_factory.mktemp("hub") / "minilm").parent


def check_against_its_library(path, rows):
    model = load(path, device="cpu")
    together = model.predict(rows["texts"])
    ours = [
        list(x["probabilities"].values()) if "probabilities" in x else x["prediction"]
        for x in together
    ]
    truth = np.reshape(rows["expected"], (len(ours), -1))
    errors = np.sqrt(np.mean((np.reshape(ours, truth.shape) - truth) ** 2, 1) / np.mean(truth**2))
    assert (model.arithmetic, together[-1]["truncated"]) == ("exact", True)
    assert errors.max() < 2e-5
    assert together[:-1] == [model.predict([text])[0] for text in rows["texts"][:-1]]
    return together


@pytest.mark.parametrize("name", ["reranker", "sentiment", "e5", "mpnet", "multilingual"])
def test_a_hub_name_matches_its_own_library(name, hub_python, cli, folder_in, tmp_path):
    rows = saved(folder_in("BATCHPROOF_HUB") / name)
    subprocess.run(
        [hub_python, "-m", "batchproof", "export", rows["source"], "--out", tmp_path], check=True
    )
    answers, shown = check_against_its_library(tmp_path, rows), cli("inspect", tmp_path).out
    assert f"{rows['source']} at revision " in shown
    assert "transformers" in shown.partition("Made by")[0]
    assert name != "sentiment" or answers[4]["prediction"] == "POSITIVE"


IN_PYTORCH = """
import sys, numpy as np, torch, batchproof
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling
out, nn = sys.argv[1], torch.nn

module = nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Linear(9, 3)).eval()
x = torch.randn(40, 5)
model = batchproof.load(batchproof.export(module, out=out + "/module", calibrate=x[:20]))
ours = [answer["prediction"] for answer in model.predict(x)]
np.testing.assert_allclose(ours, module(x).detach(), atol=1e-6)
for rows in (x.clone().requires_grad_(), list(x), {"input": x}, [{"input": row} for row in x]):
    assert model.predict(rows) == model.predict(x.numpy())

name, small = "sentence-transformers/all-MiniLM-L6-v2", {"num_hidden_layers": 1}
first = SentenceTransformer(name, config_kwargs=small)[0]
steps = [first, Pooling(384, "lasttoken"), Dense(384, 32, use_residual=True), Normalize()]
prompts = {"a": "Ask: ", "b": "Bid: "}
own = SentenceTransformer(modules=steps, prompts=prompts, default_prompt_name="a")
own.save(out + "/saved")
model = batchproof.load(batchproof.export(out + "/saved", out=out + "/text", max_length=32))
for name in (None, "b"):
    ours = [answer["prediction"] for answer in model.predict(["No.", "A card"], prompt_name=name)]
    np.testing.assert_allclose(ours, own.encode(["No.", "A card"], prompt_name=name), atol=2e-6)

head = [Dense(384, 384, False, nn.GELU(), use_residual=True), LayerNorm(384)]
score = Dense(384, 1, activation_function=None, module_output_name="scores")
own = CrossEncoder(modules=[first, Pooling(384, "cls"), *head, score])
own.save(out + "/pairs")
model = batchproof.load(batchproof.export(out + "/pairs", out=out + "/reranker", max_length=16))
pairs = [["A card?", "No."], ["When?", "In a week."]]
ours = [answer["prediction"] for answer in model.predict(pairs)]
np.testing.assert_allclose(ours, own.predict(pairs), atol=2e-6)
"""


def test_a_module_an_embedder_and_a_reranker_with_layers_match_pytorch(hub_python, tmp_path):
    subprocess.run([hub_python, "-W", "ignore", "-c", IN_PYTORCH, tmp_path], check=True)


def test_minilm_takes_its_length_limit_from_its_own_files(minilm, folder_in):
    check_against_its_library(minilm, saved(folder_in("BATCHPROOF_HUB") / "minilm"))


def test_texts_from_64_clients_get_the_bits_that_they_get_alone(minilm):
    # Each word is a token and each client keeps to its own length, so a shared run mixes lengths.
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 1 + n % 64)) for n in range(256)]
    with serving(minilm.parent, "--max-queue-seconds=60") as (server, client):
        requests = [("/v1/models/minilm:predict", instances([text])) for text in texts]
        answers = flood(server.url, requests, clients=64)
        runs = metric(client, "batchproof_batch_rows_count")
    model = load(minilm, device="cpu")
    for text, (status, body) in zip(texts, answers, strict=True):
        assert status == 200, body
        assert json.loads(body)["predictions"] == model.predict([text])
    assert runs < len(texts) / 2
