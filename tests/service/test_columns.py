"""An imported pipeline over HTTP."""

import json
from functools import partial

import httpx
import onnx
import pytest
from sklearn.preprocessing import OneHotEncoder

from batchproof import load
from batchproof.compiler.export import export_model
from tests.pipelines import people, pipeline
from tests.wire import metric, predict, serving

ROW = {"age": None, "net_pay": 30.5, "job": "élève", "town": "Bergen", "zone": 2**60 + 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    onnx.save(pipeline(partial(OneHotEncoder, handle_unknown="ignore"))[1], folder / "in.onnx")
    people().to_csv(folder / "rows.csv", index=False)
    export_model(folder / "in.onnx", folder / "models" / "m", calibrate=folder / "rows.csv")
    return folder / "models"


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as (_, client):
        yield client


def tensors(client):
    return [
        tensor | {"shape": [1, 1], "data": [ROW[tensor["name"]]]}
        for tensor in client.get("/v2/models/m").json()["inputs"]
    ]


def infer_binary(client, blob):
    inputs = tensors(client)
    inputs[2] |= {"data": None, "parameters": {"binary_data_size": len(blob)}}
    header = json.dumps({"inputs": inputs}).encode()
    headers = {"inference-header-content-length": str(len(header))}
    return client.post("/v2/models/m/infer", content=header + blob, headers=headers)


def test_text_and_missing_values_give_one_answer_on_every_route(client, folder):
    (answer,) = load(folder / "m").predict(ROW)
    assert predict(client, "m", [ROW]).json()["predictions"] == [answer]
    assert [t["datatype"] for t in tensors(client)] == ["FP32", "FP32", "BYTES", "BYTES", "INT64"]
    plain = client.post("/v2/models/m/infer", json={"inputs": tensors(client)})
    for response in (plain, infer_binary(client, b"\7\0\0\0" + ROW["job"].encode())):
        assert response.json()["outputs"][1]["data"] == answer["output_probability"]


def test_a_text_that_is_not_utf_8_is_not_taken_for_an_unseen_category(client):
    response = infer_binary(client, b"\4\0\0\0" + "café".encode("latin-1"))
    assert (response.status_code, "not UTF-8" in response.text) == (400, True)


def test_a_vector_is_taken_for_a_column(client):
    flat = [tensor | {"shape": [1]} for tensor in tensors(client)]
    assert flat != tensors(client)
    answers = [
        client.post("/v2/models/m/infer", json={"inputs": x}) for x in (flat, tensors(client))
    ]
    assert answers[0].json()["outputs"] == answers[1].json()["outputs"]


@pytest.mark.parametrize("blob", [b"", b"\1\0", b"\5\0\0\0cook", b"\3\0\0\0cook"])
def test_texts_of_the_wrong_length_are_refused(client, blob):
    assert "says 1 texts" in infer_binary(client, blob).json()["error"]


def test_drift_covers_numbers_texts_and_codes(client):
    rows = json.loads(
        people(500, 3).assign(job="spy", zone=2**60, age=79).to_json(orient="records")
    )
    predict(client, "m", rows)
    findings = client.get("/v1/models/m/stats").json()["drift"]["columns"]
    assert [finding["name"] for finding in findings if finding["flagged"]] == ["age", "job", "zone"]
    assert metric(client, "batchproof_unseen_categories_total", column="job") == 500


def test_verify_sends_a_text_column_its_own_categories(client, cli, monkeypatch):
    bodies, send = [], httpx.Client.send

    def recording(self, request, **options):
        if request.method == "POST":
            bodies.append(json.loads(request.content))
        return send(self, request, **options)

    monkeypatch.setattr(httpx.Client, "send", recording)
    result = cli("verify", client.base_url.join("/v2/models/m"), "--json")
    assert json.loads(result.out)["same"]
    jobs = [x for body in bodies for x in body["inputs"] if x["name"] == "job"]
    assert {tensor["datatype"] for tensor in jobs} == {"BYTES"}
    assert {text for tensor in jobs for text in tensor["data"]} >= set(people().job)
