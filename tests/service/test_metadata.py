import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from batchproof_service import create_app
from tests.graphs import export, simple
from tests.wire import eventually, predict, serving


def test_a_model_is_probed_as_in_kserves_first_protocol(client):
    for path in ("sums", "sums/versions/1"):
        assert client.get(f"/v1/models/{path}").json() == {"name": "sums", "ready": True}
    assert client.get("/v1/models/absent").status_code == 404


@pytest.mark.parametrize("path", ["health/live", "health/ready", "models/sums/ready"])
def test_health_answers_head(client, path):
    answer = client.head(f"/v2/{path}")
    assert (answer.status_code, answer.content) == (200, b"")
    assert client.get(f"/v2/{path}").is_success


def test_a_very_long_name_is_not_found(client):
    name = "m" * 1100
    answers = [client.get(f"/v{n}/models/{name}") for n in (1, 2)] + [predict(client, name, [[1]])]
    assert [(a.status_code, len(a.text) < 200) for a in answers] == [(404, True)] * 3


def test_config_gives_scalar_rows_as_triton_does(client):
    config = client.get("/v2/models/lookup/config").json()
    item, context = config["input"]
    assert (item["dims"], item["reshape"]) == ([1], {"shape": []})
    assert (context["dims"], "reshape" in context, config["tokenizer"]) == ([4], False, False)


def test_a_client_may_send_the_shapes_that_config_gives(client):
    inputs = [
        {"name": "item", "datatype": "INT64", "shape": [1, 1], "data": [3]},
        {"name": "context", "datatype": "FP32", "shape": [1, 4], "data": [0, 0, 0, 0]},
    ]
    client.post("/v2/models/lookup/infer", json={"inputs": inputs}).raise_for_status()


def test_the_docs_name_the_prefix_that_a_proxy_strips(models):
    with serving(models / "sums", "--root-path=/scoring/") as (_, client):
        assert "'/scoring/openapi.json'" in client.get("/docs").text
        assert client.get("/openapi.json").json()["servers"] == [{"url": "/scoring"}]
        assert predict(client, "sums", [[1, 2, 3]]).is_success


def test_mounted_in_another_app_it_sees_new_versions(tmp_path):
    export(simple(1, "y = Neg(x)"), tmp_path / "m")
    host, app = FastAPI(), create_app(tmp_path, device="cpu", poll_seconds=0.02)
    host.mount("/scoring", app)
    client = TestClient(host, base_url="http://testserver/scoring")
    assert "'/scoring/openapi.json'" in client.get("/docs").text
    assert "<title>batchproof" in client.get("/").text
    export(simple(1, "y = Abs(x)"), tmp_path / "m")
    eventually(lambda: predict(client, "m", [[1]]).json()["model_version"] == "2")
    app.state.stop()
