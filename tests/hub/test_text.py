"""An embedding model, a reranker and a classifier from Hugging Face."""

import json

import numpy as np
import pytest

from batchproof import load
from batchproof.compiler.export import export_file
from tests.bert import WORDS
from tests.graphs import error
from tests.wire import flood, instances, metric, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def minilm(folder_in, tmp_path_factory):
    folder, out = folder_in("BATCHPROOF_HUB") / "minilm", tmp_path_factory.mktemp("hub") / "minilm"
    tokenizer = folder / "tokenizer.json"
    export_file(folder / "model.onnx", out, tokenizer=tokenizer, pooling="mean", normalize=True)
    return out


def check_against_pytorch(path, folder):
    model, rows = load(path, device="cpu"), json.loads((folder / "rows.json").read_text())
    together = model.predict(rows["texts"])
    ours = np.array([answer["prediction"] for answer in together])
    assert model.arithmetic == "exact"
    assert error(ours, np.array(rows["expected"])) < 1e-5
    assert together == [model.predict([text])[0] for text in rows["texts"]]


def test_minilm_as_published_is_exact_and_agrees_with_pytorch(minilm, folder_in):
    check_against_pytorch(minilm, folder_in("BATCHPROOF_HUB") / "minilm")


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["reranker", "sentiment"])
def test_a_classifier_is_exact_and_agrees_with_pytorch(name, exporter, cli, folder_in, tmp_path):
    folder = folder_in("BATCHPROOF_HUB") / name
    source, tokenizer = folder / f"{exporter}.onnx", folder / "tokenizer.json"
    result = cli("export", source, "--out", tmp_path, "--tokenizer", tokenizer)
    assert result.status == 0, result.err
    check_against_pytorch(tmp_path, folder)


def test_a_thousand_texts_from_64_clients_get_the_bits_that_they_get_alone(minilm):
    # Each word is a token and each client keeps to its own length, so a shared run mixes lengths.
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, 1 + n % 64)) for n in range(1000)]
    with serving(minilm.parent, "--max-queue-seconds=60") as (server, client):
        requests = [("/v1/models/minilm:predict", instances([text])) for text in texts]
        answers = flood(server.url, requests, clients=64)
        runs = metric(client, "batchproof_batch_rows_count")
    model = load(minilm, device="cpu")
    for text, (status, body) in zip(texts, answers, strict=True):
        assert status == 200, body
        assert json.loads(body)["predictions"] == model.predict([text])
    assert runs < len(texts) / 2
