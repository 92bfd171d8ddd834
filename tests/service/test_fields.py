"""A field that a route does not know is refused, and what its protocol defines is taken."""

import json

import msgspec
import pytest

from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol import embeddings, rerank
from batchproof_service.http.protocol.decoding import decode

ROWS = {"instances": [[1, 2, 3]]}
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
INFER, TENSORS = "/v2/models/sums/infer", {"inputs": [TENSOR]}


@pytest.mark.parametrize("size", [0, 2**20 + 1], ids=["small", "large"])
@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/models/sums:predict", ROWS | {"row_id": ["a"]}, "'row_id'. Is it 'row_ids'?"),
        ("/v1/models/sums:predict", {"Instances": [[1, 2, 3]]}, "Is it 'instances'?"),
        ("/v1/models/sums:predict", ROWS | {"class": 1}, "unknown field, 'class'"),
        ("/v1/models/batch-exact:explain", ROWS | {"clas": 1}, "Is it 'class'?"),
        (INFER, TENSORS | {"output": []}, "Is it 'outputs'?"),
        (INFER, {"inputs": [TENSOR | {"parameter": {}}]}, "Is it 'parameters'?"),
        (INFER, TENSORS | {"outputs": [{"name": "y", "binary": True}]}, "Is it 'binary_data'?"),
        (INFER, TENSORS | {"parameters": {"row_ids": ["a"]}}, "only for :predict"),
        (INFER, {"inputs": [TENSOR | {"parameters": {"content_type": "base64"}}]}, "base64"),
        (INFER, {"inputs": [TENSOR | {"parameters": {"shared_memory_region": "a"}}]}, "shared"),
    ],
)
def test_what_would_be_ignored_is_refused(client, path, body, words, size):
    response = client.post(path, content=json.dumps(body).ljust(size))
    assert (response.status_code, words in response.json()["error"]) == (400, True)


def test_the_index_takes_only_ready(client):
    assert client.post("/v2/repository/index", json={"ready": True}).is_success
    assert "'redy'" in client.post("/v2/repository/index", json={"redy": True}).json()["error"]


def test_what_tritons_kserves_and_mlservers_clients_add_is_taken(client):
    parameters = {"priority": 1, "timeout": 9, "content_type": "np", "trace": "a"}
    added = {"id": "a", "model_name": "sums", "parameters": parameters}
    plain, full = (client.post(INFER, json=body).json() for body in (TENSORS, TENSORS | added))
    assert full == plain | {"id": "a"}


@pytest.mark.parametrize(
    ("kind", "body", "slip", "meant"),
    [
        (embeddings.Request, {"input": "a", "user": "b"}, "dimension", "dimensions"),
        (rerank.RerankRequest, {"query": "a", "documents": [], "priority": 1}, "topN", "top_n"),
    ],
)
def test_openais_and_coheres_own_fields_are_taken_and_no_others(kind, body, slip, meant):
    body = body | {"model": "m"}
    assert decode(msgspec.json.encode(body), kind, None, Settings())[0].model == "m"
    with pytest.raises(HttpError, match=f"Is it '{meant}'"):
        decode(msgspec.json.encode(body | {slip: 1}), kind, None, Settings())
