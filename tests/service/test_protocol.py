"""The Open Inference Protocol, mostly through Triton's own client."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from batchproof import load
from tests.wire import eventually, predict

FEATURES = np.float32([[30_000.5, 40, 3.25, 1, 2], [np.nan, 19, 0.7, 0, 3]])
NAMED = [[30_000.5, 40, 3.25, "south", 2], [None, 19, 0.7, "north", "3+"]]


@pytest.fixture
def peer(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def given_as(name, array, **options):
    tensor = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return tensor.set_data_from_numpy(array, **options)


def test_health_and_metadata(peer):
    assert peer.is_server_live() and peer.is_server_ready()  # noqa: PT018
    asked = [("sums", ""), ("sums", "1"), ("sums", "2"), ("absent", "")]
    assert [peer.is_model_ready(*model) for model in asked] == [True, True, False, False]
    assert "binary_tensor_data" in peer.get_server_metadata()["extensions"]
    metadata = peer.get_model_metadata("sums")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert (metadata["versions"], metadata["arithmetic"]) == (["1"], "exact")
    assert metadata["precision"] == "full"
    assert peer.get_model_config("sums")["input"][0]["dims"] == [3]


def test_the_repository_is_listed_and_requests_are_counted(peer):
    def counts(stats):
        (sums,) = (x for x in stats["model_stats"] if x["name"] == "sums")
        return np.array([sums["inference_count"], sums["inference_stats"]["success"]["count"]])

    assert {"name": "sums", "version": "1", "state": "READY"} in peer.get_model_repository_index()
    before = counts(peer.get_inference_statistics())
    peer.infer("sums", [given_as("x", np.ones((5, 3), "f"))])
    for version in ("", "1"):
        eventually(
            lambda v=version: (
                (counts(peer.get_inference_statistics("sums", v)) - before).tolist() == [5, 1]
            )
        )


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_binary_json_and_predict_give_the_same_bits(doors, peer, models, compression):
    _, client = doors
    model = load(models / "batch-exact", device="cpu")
    result = peer.infer(
        "batch-exact",
        [given_as("features", FEATURES)],
        request_id="abc",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    found = [result.as_numpy("probabilities")]
    nested = np.where(np.isnan(FEATURES), None, FEATURES.astype(float))
    for data in (nested.tolist(), nested.ravel().tolist()):
        inputs = [{"name": "features", "datatype": "FP32", "shape": [2, 5], "data": data}]
        answer = client.post("/v2/models/batch-exact/versions/1/infer", json={"inputs": inputs})
        found.append(answer.json()["outputs"][0]["data"])
    named = predict(client, "batch-exact", NAMED).json()
    found.append([[*row["probabilities"].values()] for row in named["predictions"]])
    expected = model.run({"features": FEATURES})["probabilities"].tobytes()
    assert [np.float32(values).tobytes() for values in found] == [expected] * 4

    head = result.get_response()
    assert (head["id"], head["model_version"], named["model_version"]) == ("abc", "1", "1")
    assert head["parameters"]["model_hash"] == named["model_hash"] == model.model_hash


def test_inputs_may_mix_forms_and_outputs_may_be_chosen(peer):
    context = np.float32([[0, 0, 50, 0], [50, 0, 0, 0]])
    inputs = [given_as("context", context), given_as("item", np.int64([3, 4]), binary_data=False)]
    result = peer.infer("lookup", inputs, outputs=[triton.InferRequestedOutput("best", False)])
    assert (result.as_numpy("best").tolist(), result.as_numpy("vector")) == ([2, 0], None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([("x", np.ones((1, 3)))], "takes FP32, not 'FP64'"),
        ([("x", np.ones((1, 4), "f"))], r"takes the shape \[-1, 3\], and was sent as \[1, 4\]"),
        ([("x", np.float32([[1, np.nan, 3]]))], "not a finite number"),
        ([("z", np.ones((1, 3), "f"))], "takes the inputs"),
        ([("x", np.ones((1, 3), "f"))] * 2, "each once"),
    ],
)
def test_errors_reach_the_client_in_the_protocols_shape(peer, arrays, message):
    with pytest.raises(InferenceServerException, match=rf"\[400\].*{message}"):
        peer.infer("sums", [given_as(*pair) for pair in arrays])


@given(
    rows=st.integers(-1, 3),
    size=st.integers(-12, 36),
    sent=st.integers(0, 36),
    off=st.integers(-2, 2),
)
def test_a_binary_body_is_accepted_only_when_every_length_agrees(doors, rows, size, sent, off):
    _, client = doors
    for declared, length in ((size, sent), (12 * rows, sent), (12 * rows, max(0, 12 * rows))):
        tensor = {"name": "x", "datatype": "FP32", "shape": [rows, 3]}
        head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": declared}}]})
        response = client.post(
            "/v2/models/sums/infer",
            content=head.encode() + bytes(length),
            headers={"inference-header-content-length": str(len(head) + off)},
        )
        agree = off == 0 and 0 < 12 * rows == declared == length
        assert response.status_code == (200 if agree else 400)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text('[parameters]\nname = "sums"\nversion = "1"\n')
    options = "--checks=not_a_server_error --max-examples=30 --seed=1 --phases=coverage,fuzzing"
    script = "from schemathesis.cli import schemathesis; schemathesis()"
    command = [sys.executable, "-c", script, "run", f"{server.url}/openapi.json", *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert not server.events("request failed")
