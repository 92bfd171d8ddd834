"""Limits, overload and shutting down."""

import gzip
import os
import re
import resource
import signal
from contextlib import ExitStack
from pathlib import Path
from threading import Event

import httpx
import pytest

from batchproof_service import create_app
from tests.wire import (
    DOORS,
    connect,
    eventually,
    flood,
    hosted,
    instances,
    metric,
    predict,
    raw,
    read_answer,
    serving,
    through,
)

SUMS, SLOW = "/v1/models/sums:predict", "/v1/models/slow:predict"


@pytest.fixture(scope="module", params=DOORS)
def strict(slow_models, request):
    limits = {"max_rows": 5, "max_body_bytes": 2000, "max_depth": 6}
    with through(request.param, slow_models / "sums", **limits) as pair:
        yield pair


def test_an_option_may_be_a_variable(slow_models):
    with serving(slow_models / "sums", env=os.environ | {"BATCHPROOF_MAX_ROWS": "1"}) as (
        _,
        client,
    ):
        assert predict(client, "sums", [[1, 2, 3]] * 2).status_code == 413


@pytest.mark.parametrize(
    ("body", "encoding", "status", "message"),
    [
        (instances([[1, 2, 3]] * 5).ljust(2000), None, 200, "predictions"),
        (b" " * 2001, None, 413, "over the limit of 2000 bytes"),
        (gzip.compress(b" " * 10**6), "gzip", 413, "over the limit of 2000 bytes"),
        (gzip.compress(b"{}")[:-3], "gzip", 400, "not one whole gzip stream"),
        (b"{}", "br", 415, "gzip or deflate"),
        (instances([[1, 2, 3]] * 6), None, 413, "6 rows, over the limit of 5"),
        (b'{"instances":' + b"[" * 900, None, 400, "nested more than 6 deep"),
        (b'{"instances":[[1,2,3]],"row_ids":["\\"[[[[[[[[["]}', None, 200, "predictions"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_each_limit_has_its_refusal(strict, body, encoding, status, message):
    headers = {"content-encoding": encoding} if encoding else {}
    response = strict[1].post(SUMS, content=body, headers=headers)
    assert (response.status_code, message in response.text) == (status, True)


@pytest.mark.parametrize(
    "rest", [b"content-length: 9999999999\r\n\r\n", b"transfer-encoding: chunked\r\n\r\nffffff\r\n"]
)
def test_a_body_over_the_limit_is_refused_before_it_has_arrived(strict, rest):
    with connect(strict[0].url) as connection, connection.makefile("rb") as file:
        connection.sendall(f"POST {SUMS} HTTP/1.1\r\n".encode() + rest + b" " * 3000)
        assert read_answer(file)[0] == 413


@pytest.mark.parametrize("ids", [[1], [1, 2, 3], [1, 2.5], [1, None], [1, ""], [1, True], "ab"])
def test_row_ids_are_one_key_for_each_row(strict, ids):
    refused = strict[1].post(SUMS, json={"instances": [[1, 2, 3]] * 2, "row_ids": ids})
    assert (refused.status_code, bool(re.search("row.id", refused.text))) == (400, True)


def occupy(stack, server, client, rows):
    """A connection whose request keeps the slow model busy."""
    connection = stack.enter_context(connect(server.url))
    connection.sendall(raw(SLOW, instances([[1]] * rows)))
    eventually(lambda: metric(client, "batchproof_queue_rows", model="slow") > 0)
    return connection


@pytest.mark.parametrize("door", DOORS)
def test_a_full_queue_refuses_while_others_serve_and_a_client_that_leaves_frees_it(
    door, slow_models
):
    with through(door, slow_models, max_queue_rows=60000) as (server, client), ExitStack() as stack:
        busy = occupy(stack, server, client, 60_000)
        refused = predict(client, "slow", [[1]] * 30_000)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert client.get("/v2/health/ready").is_success
        assert predict(client, "sums", [[1, 2, 3]]).is_success
        assert predict(client, "slow", [[1]]).is_success, "a small request does not get its turn"

        busy.close()
        eventually(lambda: metric(client, "batchproof_queue_rows") == 0)
        assert metric(client, "batchproof_batch_rows_sum", model="slow") < 30_000


@pytest.mark.parametrize("door", DOORS)
def test_a_request_that_waits_too_long_is_refused_and_never_run(door, slow_models):
    with through(door, slow_models, max_queue_seconds=0.01) as (server, client):
        statuses = [status for status, _ in flood(server.url, [(SLOW, instances([[1]] * 9))] * 64)]
        assert set(statuses) == {200, 503}
        assert metric(client, "batchproof_batch_rows_sum") == 9 * statuses.count(200)


def test_running_out_of_descriptors_before_the_first_answer_stops_nothing(slow_models):
    """With several workers, a metric's first count opens a file."""
    with serving(slow_models / "sums", workers=2) as (server, client):
        client.get("/v2").raise_for_status()
        pids = [event["pid"] for event in server.events("serving")]
        usual = [resource.prlimit(pid, resource.RLIMIT_NOFILE) for pid in pids]
        for limits in ([(3, hard) for _, hard in usual], usual):
            for pid, limit in zip(pids, limits, strict=True):
                resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)
            for rows in (1, 1, 500):
                assert predict(client, "sums", [[1, 2, 3]] * rows).status_code == 200
        assert server.events("bookkeeping failed")


def test_a_model_that_makes_no_progress_is_not_ready(slow_models):
    app, gate = create_app(slow_models / "sums", device="cpu", max_queue_seconds=0.1), Event()
    engine = app.state.repository.serving("sums", None).scorer.engine
    run, engine.run = engine.run, lambda inputs: (gate.wait(60), run(inputs))[1]
    with hosted(app) as (server, client), connect(server.url) as connection:

        def readiness():
            return {client.get(f"/v2/{x}/ready").status_code for x in ("health", "models/sums")}

        connection.sendall(raw(SUMS, instances([[1, 2, 3]])))
        eventually(lambda: readiness() == {503})
        assert client.get("/v2/health/live").is_success
        gate.set()
        eventually(lambda: readiness() == {200})


def test_disconnects_do_not_flood_the_log(slow_models):
    with serving(slow_models) as (server, client):
        for _ in range(500):
            with connect(server.url) as connection:
                connection.sendall(raw(SUMS, b" " * 99)[:-9])
        eventually(lambda: metric(client, "batchproof_requests_total", status="499") == 500)
        assert len(server.log.read_text().splitlines()) < 250


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_turns_readiness_off_answers_what_was_accepted_and_leaves_nothing(
    slow_models, workers
):
    with (
        serving(slow_models, "--drain-seconds=2", workers=workers) as (server, client),
        ExitStack() as stack,
    ):
        waiting = [occupy(stack, server, client, 600)]
        server.process.send_signal(signal.SIGTERM)
        ready = f"{server.url}/v2/health/ready"
        eventually(lambda: httpx.get(ready, trust_env=False).status_code == 503)
        waiting.append(stack.enter_context(connect(server.url)))
        waiting[1].sendall(raw(SLOW, instances([[1]] * 50)))
        answers = [read_answer(stack.enter_context(c.makefile("rb"))) for c in waiting]
        assert [status for status, _ in answers] == [200, 200]
        assert server.process.wait(60) == 0
        assert not any(Path(f"/proc/{event['pid']}").exists() for event in server.events("serving"))
