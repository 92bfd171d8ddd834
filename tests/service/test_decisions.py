"""The decision log, as a real server keeps it."""

import json
import os
import resource
import shutil
import signal
import stat
import threading
from contextlib import suppress

import httpx
import pandas as pd
import pytest
from fastapi.testclient import TestClient

from batchproof.audit import writer
from batchproof.bundle.folder import open_bundle
from batchproof_service import create_app
from tests.decisions import lines
from tests.loans import loans, records
from tests.wire import DOORS, eventually, predict, serving, through

ROWS = records(loans(40, seed=9))
ROWS[3]["région"] = "nowhere"


@pytest.fixture(scope="module")
def served(models, text_models, tmp_path_factory):
    """A folder of models, the log of some traffic on every route, and the first answers."""
    folder = tmp_path_factory.mktemp("served")
    for name in ("batch-exact", "lookup", "sums"):
        shutil.copytree(models / name, folder / "models" / name)
    shutil.copytree(text_models, folder / "models", dirs_exist_ok=True)
    embedder = next(p.name for p in text_models.iterdir() if embeds(p))
    with serving(folder / "models", f"--decision-log={folder / 'log'}") as (_, client):
        client.headers["x-request-id"] = "first"
        answers = predict(client, "batch-exact", ROWS).json()["predictions"]
        client.headers["x-request-id"] = "other"
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [-0.0, 1e-40, 0.1]}
        responses = [
            client.post("/v2/models/sums/infer", json={"inputs": [tensor]}),
            predict(client, "lookup", [{"item": 3, "context": [1, 2, 3, 4]}]),
            client.post("/v1/embeddings", json={"model": embedder, "input": ["the loan", "a"]}),
            client.post("/v1/models/batch-exact:explain", json={"instances": ROWS[:2]}),
        ]
        assert [r.status_code for r in responses] == [200] * 4
        assert predict(client, "sums", [[1]]).status_code == 400
    return folder, answers


def embeds(model):
    return [spec.name for spec in open_bundle(model).manifest.outputs] == ["embedding"]


def test_pandas_reads_what_clients_got_and_only_the_owner_may(served):
    folder, answers = served
    (file,) = (folder / "log").iterdir()
    frame = pd.read_json(file, lines=True, precise_float=True)
    first = frame[frame.request_id == "first"]
    assert (len(frame), first.row.tolist()) == (46, list(range(40)))
    assert [o["probabilities"] for o in first.outputs] == [
        list(answer["probabilities"].values()) for answer in answers
    ]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (file.parent, file)] == [0o700, 0o600]


def test_every_route_replays_to_the_bit(served, cli):
    result = cli("replay", served[0] / "log", served[0] / "models")
    assert (result.status, "46 have the same bits, and 0 differ" in result.out) == (0, True)


def test_every_answer_that_a_client_got_outlives_a_kill(models, tmp_path, cli):
    received = []

    def ask(url, name):
        with httpx.Client(base_url=url, trust_env=False) as client, suppress(httpx.TransportError):
            for count in range(10**6):
                client.headers["x-request-id"] = f"{name}-{count}"
                if predict(client, "sums", [[count, 1, 2]]).is_success:
                    received.append(f"{name}-{count}")

    with serving(models / "sums", f"--decision-log={tmp_path}", workers=2) as (server, _):
        clients = [threading.Thread(target=ask, args=(server.url, n)) for n in range(8)]
        for client in clients:
            client.start()
        eventually(lambda: len(received) > 400)
        for pid in (server.process.pid, *(event["pid"] for event in server.events("serving"))):
            os.kill(pid, signal.SIGKILL)
        for client in clients:
            client.join()
    logged = {json.loads(line)["request_id"] for line in lines(tmp_path) if line.endswith(b'"}')}
    assert set(received) <= logged
    assert cli("replay", tmp_path, models).status == 0


def test_a_full_disk_gives_503_and_service_resumes_by_itself(models, tmp_path, cli):
    with serving(models / "batch-exact", f"--decision-log={tmp_path}") as (server, client):
        assert predict(client, "batch-exact", ROWS).is_success
        size, unlimited = next(tmp_path.iterdir()).stat().st_size, resource.RLIM_INFINITY
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size + 100, unlimited))
        assert [predict(client, "batch-exact", ROWS).status_code for _ in range(2)] == [503, 503]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert predict(client, "batch-exact", ROWS).is_success
    result = cli("replay", tmp_path, models)
    assert (result.status, "80 have the same" in result.out) == (0, True)


@pytest.mark.parametrize("door", DOORS)
def test_a_log_that_is_deleted_to_make_room_is_begun_again(door, models, tmp_path):
    with through(door, models / "sums", decision_log=tmp_path / "log") as (_, client):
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
