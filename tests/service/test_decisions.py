"""The decision log, as a real server keeps it."""

import json
import math
import os
import resource
import shutil
import signal
import stat
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

import pandas as pd
import pytest
from fastapi.testclient import TestClient

from batchproof import replay
from batchproof.audit import writer
from batchproof_service import create_app
from tests.decisions import Desk, files, lines
from tests.loans import loans, records
from tests.wire import eventually, instances, predict, serving, through

ROWS = records(loans(40, seed=9))
ROWS[3]["région"] = "nowhere"
PRIVATE = [ROWS[0] | {"ssn": "078"}, ROWS[1] | {"ssn": "078", "Note": "kept"}]

PERSON = {"age": 56.5, "net_pay": 31.2, "job": "astronaut", "town": "007", "zone": 2**60 + 1}
# Over a megabyte, on many lines and with Python's NaN, so that its rows are logged as text.
LARGE = json.dumps(
    {"instances": [ROWS[3] | {"income": math.nan, "note": "x" * 2**15, "ssn": "078"}] * 40},
    indent=1,
)


def tensors(row):
    types = {float: "FP32", str: "BYTES", int: "INT64"}
    each = ((name, types[type(value)], value) for name, value in row.items())
    return {
        "inputs": [{"name": n, "datatype": t, "shape": [1, 1], "data": [v]} for n, t, v in each]
    }


@pytest.fixture(scope="module")
def served(root, models, tmp_path_factory):
    """A folder with models and the logs of some traffic on every route, and the first answers."""
    folder = tmp_path_factory.mktemp("served")
    for name in ("batch-exact", "lookup", "sums"):
        shutil.copytree(models / name, folder / "models" / name)
    for name in ("pipeline", "text"):
        shutil.copytree(root / "tests/stored/format-2" / name, folder / "models" / name)
    odd = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [-0.0, 1e-40, 0.1]}
    requests = {
        "first": ("v1/models/batch-exact:predict", {"instances": ROWS, "row_ids": [*range(40)]}),
        "why": ("v1/models/batch-exact:explain", {"instances": PRIVATE, "row_ids": ["Zoë", "b"]}),
        "large": ("v1/models/batch-exact:predict", LARGE),
        "odd": ("v2/models/sums/infer", {"inputs": [odd]}),
        "words": ("v2/models/pipeline/infer", tensors(PERSON)),
        "inputs": (
            "v1/models/lookup:predict",
            {"instances": [{"item": 3, "context": [1] * 4, "ssn": "078"}]},
        ),
        "texts": ("v1/embeddings", {"model": "text", "input": ["the loan", "paid " * 99]}),
    }
    with serving(
        folder / "models",
        f"--decision-log={folder / 'log'}",
        "--log-column=note",
        "--log-column=other",
    ) as (server, client):
        answers = {}
        for id, (path, body) in requests.items():
            content = body if isinstance(body, str) else json.dumps(body)
            response = client.post(f"/{path}", content=content, headers={"x-request-id": id})
            answers[id] = response.raise_for_status().json()
        assert predict(client, "sums", [[1]]).status_code == 400
        client.headers["x-batchproof-check"] = "1"
        assert predict(client, "sums", [[1, 2, 3]]).is_success
        server.process.terminate()
        server.process.wait()
        shutil.copy(server.log, folder / "server.log")
    return folder, answers


def test_pandas_reads_what_clients_sent_and_got_and_only_the_owner_may(served):
    folder, answers = served
    (file,) = (folder / "log").iterdir()
    frame = pd.read_json(file, lines=True, precise_float=True)
    first = frame[frame.request_id == "first"]
    assert (len(frame), first.row_id.tolist(), first.sent.tolist()) == (88, [*range(40)], ROWS)
    assert [o["probabilities"] for o in first.outputs] == [
        list(answer["probabilities"].values()) for answer in answers["first"]["predictions"]
    ]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (file.parent, file)] == [0o700, 0o600]


def test_only_the_models_columns_and_those_asked_for_are_kept(served):
    text = b"\n".join(lines(served[0] / "log"))
    assert (b"ssn" in text, text.count(b'"note"'), text.count(b'"Note":"kept"')) == (False, 40, 1)


def test_a_version_that_is_not_in_service_is_marked(models, tmp_path):
    model = shutil.copytree(models / "sums", tmp_path / "m")
    shutil.copytree(model / "1", model / "2")
    with TestClient(create_app(model, device="cpu", decision_log=tmp_path / "log")) as client:
        for name in ("m", "m/versions/2", "m/versions/1", "m/versions/1"):
            assert predict(client, name, [[1, 2, 3]]).is_success
    marks = [json.loads(line).get("in_service") for line in lines(tmp_path / "log")]
    assert marks == [None, None, False, False]


def test_every_route_replays_to_the_bit_up_to_the_published_head(served):
    folder, _ = served
    found = replay(folder / "log", folder / "models", heads=folder / "server.log", against=1)
    assert (found.status, found.same, found.checks) == (0, 88, 1)
    assert sum(challenge.rows for challenge in found.challenges) == 87
    assert {challenge.largest_change for challenge in found.challenges} == {0}


def test_a_row_id_finds_what_was_sent_and_answered(served):
    folder, answers = served
    (why,), (words,) = (
        replay(folder / "log", folder / "models", id=id).decisions for id in ("Zoë", "words")
    )
    assert why.then == why.now == answers["why"]["predictions"][0]
    assert (why.row, words.row["job"]) == (ROWS[0], ["astronaut"])


def test_every_answer_that_a_client_got_outlives_a_kill(models, tmp_path, cli):
    received, log = [], tmp_path / "log"

    def ask(url, name):
        connection = HTTPConnection(url.removeprefix("http://"), timeout=60)
        with closing(connection), suppress(OSError, HTTPException):
            for count in range(10**6):
                id, body = f"{name}-{count}", instances([[count, 1, 2]])
                connection.request("POST", "/v1/models/sums:predict", body, {"x-request-id": id})
                if b"predictions" in connection.getresponse().read():
                    received.append(id)

    with serving(models / "sums", f"--decision-log={log}", workers=2) as (server, _):
        clients = [threading.Thread(target=ask, args=(server.url, n)) for n in range(8)]
        for client in clients:
            client.start()
        eventually(lambda: len(received) > 400)
        for pid in (server.process.pid, *(event["pid"] for event in server.events("serving"))):
            os.kill(pid, signal.SIGKILL)
        for client in clients:
            client.join()
        first = shutil.copy(server.log, tmp_path / "first.log")
    logged = {json.loads(line)["request_id"] for line in lines(log) if line.endswith(b'"}')}
    assert set(received) <= logged
    assert cli("replay", log, models).status == 0
    assert cli("replay", log, models, "--heads", first).status == 2
    eventually(lambda: Desk(log) and not any(log.glob(".*")))  # A killed process takes a moment.
    heads = "--heads", first, "--heads", tmp_path / "server.log"
    assert cli("replay", log, models, *heads).status == 0


def test_a_full_disk_gives_503_and_service_resumes_by_itself(models, tmp_path, cli):
    with serving(models / "batch-exact", f"--decision-log={tmp_path}") as (server, client):
        assert predict(client, "batch-exact", ROWS).is_success
        size, unlimited = files(tmp_path)[0].stat().st_size, resource.RLIM_INFINITY
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size + 100, unlimited))
        assert predict(client, "batch-exact", ROWS).is_success  # in a new file
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size // 2, unlimited))
        assert [predict(client, "batch-exact", ROWS).status_code for _ in range(2)] == [503, 503]
        time.sleep(1.2)  # The server tries the disk each second, and part of a write must not do.
        assert "log cannot be written" in client.get("/v2/health/ready").text
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        eventually(lambda: client.get("/v2/health/ready").is_success)
        assert predict(client, "batch-exact", ROWS).is_success
    result = cli("replay", tmp_path, models)
    assert (result.status, "120 have the same" in result.out, len(files(tmp_path))) == (0, True, 3)


def test_a_log_that_is_deleted_to_make_room_is_begun_again(models, tmp_path):
    with through("ASGI door", models / "sums", decision_log=tmp_path / "log") as (_, client):
        predict(client, "sums", [[1, 2, 3]])
        shutil.rmtree(tmp_path / "log")
        predict(client, "sums", [[4, 5, 6]])
    assert [json.loads(line)["sent"] for line in lines(tmp_path / "log")] == [[4, 5, 6]]


def test_files_rotate(models, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 700)
    with through("ASGI door", models / "sums", decision_log=tmp_path) as (_, client):
        for _ in range(6):
            predict(client, "sums", [[1, 2, 3]])
    assert (len(list(tmp_path.iterdir())), len(lines(tmp_path))) == (3, 6)


def test_a_running_server_syncs_what_it_has_written(models, tmp_path, monkeypatch):
    synced, sync = {}, os.fsync

    def watched(descriptor):
        sync(descriptor)
        synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", watched)
    with TestClient(create_app(models / "sums", device="cpu", decision_log=tmp_path)) as client:
        assert predict(client, "sums", [[1, 2, 3]]).status_code == 200
        (file,) = tmp_path.glob("*.jsonl")
        eventually(lambda: synced.get(file.stat().st_ino) == file.stat().st_size)
        assert tmp_path.stat().st_ino in synced  # or the file itself could vanish
