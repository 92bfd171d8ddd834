import asyncio
import json
import os

import httpx
import pytest

from batchproof_service import create_app
from tests.wire import connect, predict, raw, read_answer, serving

KEY = {"authorization": "Bearer s3cret"}


@pytest.fixture
def locked(models):
    env = os.environ | {"BATCHPROOF_API_KEY": "s3cret"}
    with serving(models / "sums", "--access-log", env=env) as pair:
        yield pair


def test_everything_but_health_needs_the_key(locked):
    _, client = locked
    documented = client.get("/openapi.json", headers=KEY).json()["paths"]
    routes = [(method, path) for path, methods in documented.items() for method in methods]
    for method, path in [*routes, ("get", "/"), ("get", "/docs"), ("get", "/openapi.json")]:
        url = path.format(name="sums", version=1)
        for wrong in ("", "Bearer", "Bearer s3cre", "Bearer s3cret2", "Basic s3cret"):
            status = client.request(method, url, headers={"authorization": wrong}).status_code
            assert status == (200 if "health" in path else 401), url
        status = client.request(method, url, headers=KEY).status_code
        assert status == (200 if method == "get" or "index" in path else 400), url


def test_logs_are_json_with_a_request_id_and_no_row(locked):
    server, client = locked
    for row in ([271828, 1, 2], ["Ada Lovelace", 1, 2]):
        headers = KEY | {"x-request-id": "trace-7"}
        response = client.post(
            "/v1/models/sums:predict", json={"instances": [row]}, headers=headers
        )
        assert response.headers["x-request-id"] == "trace-7"
    text = server.log.read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    assert [x["status"] for x in lines if x.get("request_id") == "trace-7"] == [200, 400]
    assert not any(secret in text for secret in ("271828,", "Lovelace", "s3cret"))


def test_no_request_names_a_path_or_a_label(server, client):
    for name in ("marker", "..%2Fsums", "sums/versions/..%2F1", "sums/versions/marker", "%00"):
        with connect(server.url) as connection, connection.makefile("rb") as file:
            connection.sendall(raw(f"/v1/models/{name}:predict", b"{}"))
            assert read_answer(file)[0] == 404
    assert predict(client, "batch-exact", [[1, 2, 3, "marker", 1]]).is_success
    assert "marker" not in client.get("/metrics").text


def test_the_default_address_is_loopback(cli):
    assert "(default: 127.0.0.1)" in " ".join(cli("serve", "--help").out.split())


def test_the_app_runs_under_any_asgi_host(models):
    async def ask():
        transport = httpx.ASGITransport(create_app(models / "sums", device="cpu", max_rows=1))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            return [await predict(client, "sums", [[1, 0, 0]] * count) for count in (1, 2)]

    one, two = asyncio.run(ask())
    assert (one.json()["predictions"][0]["y"], two.status_code) == ([4, 1], 413)
