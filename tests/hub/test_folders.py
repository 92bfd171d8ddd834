"""A hub model's files are followed or refused, wherever they come from."""

import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

from batchproof import BatchproofError, export, load
from batchproof.compiler.frontend.download import download
from batchproof.compiler.frontend.settings import class_names
from batchproof.compiler.frontend.sources import import_source
from batchproof.options.exporting import ExportOptions
from tests.bert import WIDTH, bert
from tests.graphs import plain
from tests.hub.folders import EMBEDDER, MODULES, folder_of

SETTINGS = "config_sentence_transformers.json"
COMMIT = "5" * 40


def modules(*kinds):
    rest = [{"path": f"{i}_{kind}", "type": MODULES + kind} for i, kind in enumerate(kinds, 1)]
    return {"modules.json": [{"path": "", "type": f"{MODULES}Transformer"}, *rest]}


def with_dense(**config):
    weights = {"linear.weight": np.ones((2, WIDTH), "f4"), "linear.bias": np.ones(2, "f4")}
    files = {"2_Dense/config.json": config, "2_Dense/model.safetensors": weights}
    return modules("Pooling", "Dense") | files


def test_a_cross_encoders_modules_give_its_score(tmp_path):
    rng = np.random.default_rng(0)
    first, branch = rng.normal(size=(2, 5, WIDTH)).astype("f4")
    scale, shift, last = rng.normal(size=(3, 5)).astype("f4")
    files = modules("Pooling", "Dense", "LayerNorm", "Dropout", "Dense") | {
        "config.json": {"architectures": ["BertModel"], "max_position_embeddings": 8},
        SETTINGS: {"model_type": "CrossEncoder"},
        "1_Pooling/config.json": {"pooling_mode": "cls"},
        "2_Dense/config.json": {
            "bias": False,
            "use_residual": True,
            "activation_function": "torch.nn.modules.activation.GELU",
        },
        "2_Dense/model.safetensors": {"linear.weight": first, "residual.weight": branch},
        "3_LayerNorm/model.safetensors": {"norm.weight": scale, "norm.bias": shift},
        "5_Dense/config.json": {
            "activation_function": "torch.nn.modules.linear.Identity",
            "module_output_name": "scores",
        },
        "5_Dense/model.safetensors": {"linear.weight": last[None], "linear.bias": shift[:1]},
    }
    model = load(export(folder_of(tmp_path / "a", bert(), files), out=tmp_path / "o"))
    ids, types = np.array([[2, 4, 3, 6, 3]]), np.array([[0, 0, 0, 1, 1]])
    rows = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": types}
    x = plain(bert())(rows)["last_hidden_state"][0, 0]
    x = np.array([y * (1 + math.erf(y / math.sqrt(2))) / 2 for y in first @ x]) + branch @ x
    logit = ((x - x.mean()) / np.sqrt(x.var() + 1e-5) * scale + shift) @ last + shift[0]
    (answer,) = model.predict([["the", "card"]])
    assert model.arithmetic == "exact"
    assert answer == {"prediction": pytest.approx(1 / (1 + math.exp(-logit)), rel=1e-4)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modules.json": [{"path": "", "type": "custom_st.Transformer"}]}, "is never run"),
        ({"modules.json": {"a": 1}}, "Cannot read the files"),
        (modules("LogitScore"), "models.LogitScore"),
        (modules("Dense"), "not in that place: sentence_transformers.models.Dense"),
        (modules("Pooling", "Normalize", "LayerNorm"), "not in that place"),
        (modules("Pooling", "Dense"), "2_Dense has no safetensors"),
        (with_dense(gated=True), "2_Dense has a setting .* gated = True"),
        (with_dense(module_input_name="token_embeddings"), "module_input_name = 'token_emb"),
        (with_dense(module_output_name="other"), "module_output_name = 'other'"),
        (with_dense(module_output_name="scores"), "only if, it is a CrossEncoder"),
        (with_dense(activation_function="torch.nn.Mish"), "torch.nn.Mish"),
        (with_dense(use_residual=True), "no 'residual.weight'"),
        ({"1_Pooling/config.json": {"pooling_mode": "weightedmean"}}, "pools by weightedmean"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "max"]}}, r"pools by cls\+max"),
        ({"1_Pooling/config.json": {"pooling_mode": "cls", "include_prompt": False}}, "its prompt"),
        ({"1_Pooling/config.json": {"pooling_mode": "cls", "skip": 1}}, "skip = 1"),
        ({"2_Normalize/config.json": {"module_input_name": "x"}}, "module_input_name = 'x'"),
        ({"sentence_bert_config.json": {"query_length": 8}}, "query_length = 8"),
        ({"sentence_bert_config.json": {"model_args": {"a": 1}}}, "model_args"),
        ({"sentence_bert_config.json": {"transformer_task": "fill-mask"}}, "'fill-mask'"),
        ({SETTINGS: {"model_type": "SparseEncoder"}}, "model_type = 'SparseEncoder'"),
        ({SETTINGS: {"model_type": "CrossEncoder"}}, "must end in scores"),
        ({SETTINGS: {"query_prefix": "[Q]"}}, "query_prefix"),
    ],
)
def test_what_export_cannot_follow_is_refused_by_name(change, message, tmp_path):
    with pytest.raises(BatchproofError, match=message):
        export(folder_of(tmp_path / "a", bert(), EMBEDDER | change), out=tmp_path / "o")


def test_an_embedder_that_began_as_a_classifier_is_an_embedder(tmp_path):
    files = EMBEDDER | {"config.json": {"architectures": ["BertForSequenceClassification"]}}
    imported = import_source(folder_of(tmp_path, bert(), files), ExportOptions())
    assert (imported.options["pooling"], imported.answers_alone) == ("last", False)


def test_classes_that_share_a_name_are_kept_apart():
    config = {"id2label": {"10": "crane", "2": "crane", "0": "tench"}}
    assert class_names(config) == ["tench", "crane (1)", "crane (2)"]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The snapshot of own/model in a cache, offline. Its files are links, as the hub makes them."""
    repository = tmp_path / "cache/models--own--model"
    blobs, snapshot = repository / "blobs", repository / "snapshots" / COMMIT
    folder_of(blobs, bert(), EMBEDDER)
    outside = {"save_as_external_data": True, "location": "model.onnx_data", "size_threshold": 200}
    onnx.save(bert(), blobs / "model.onnx", **outside)
    for blob in filter(lambda path: path.is_file(), blobs.rglob("*")):
        link = snapshot / blob.relative_to(blobs)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return snapshot


def test_a_cached_model_with_linked_weights_exports_offline(cached, cli, tmp_path):
    assert (cached / "model.onnx_data").stat().st_size
    assert cli("export", "own/model", "--out", tmp_path / "o").status == 0
    assert f"own/model at revision {COMMIT[:7]}" in cli("inspect", tmp_path / "o").out


def test_a_revision_pins_the_files(cached):
    (source,) = import_source(f"own/model@{COMMIT}", ExportOptions()).inputs
    assert (source.name, source.revision) == ("own/model", COMMIT)
    with pytest.raises(BatchproofError, match="own/model@refs/pr/1, and it is not in the cache"):
        import_source("own/model@refs/pr/1", ExportOptions())


def test_weights_linked_from_outside_the_cache_are_refused(cached, tmp_path):
    weights = cached / "model.onnx_data"
    weights.resolve().rename(tmp_path / "private")
    weights.unlink()
    weights.symlink_to(tmp_path / "private")
    with pytest.raises(BatchproofError, match="plain file inside the model's folder"):
        export("own/model", out=tmp_path / "o")


def test_a_cache_that_may_lack_the_pooling_is_not_guessed_at(cached, tmp_path):
    (cached / "modules.json").unlink()
    with pytest.raises(BatchproofError, match="does not show how own/model pools"):
        export("own/model", out=tmp_path / "o")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "RepoNotFound", "gives no such model. Check the spelling"),
        (403, "GatedRepo", "own/model is gated"),
        (404, "RevisionNotFound", "has no branch, tag or commit 'v9'"),
    ],
)
def test_the_hubs_refusals_are_plain(status, code, message, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(BatchproofError, match=message):
            download("own/model@v9", with_weights=False)
