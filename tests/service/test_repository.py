import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchproof_service import create_app
from tests.graphs import export, simple
from tests.wire import eventually, metric, predict, serving


def times(factor, out):
    return export(simple(1, "y = Mul(x, k)", k=float(factor)), out)


def ask(client, name="m"):
    answer = predict(client, name, [[1]]).raise_for_status().json()
    return answer["model_version"], answer["predictions"][0]["y"][0]


@pytest.fixture
def live(tmp_path):
    times(1, tmp_path / "models" / "m")
    with serving(tmp_path / "models", "--poll-seconds=0.05") as (_, client):
        yield client, tmp_path / "models" / "m"


def test_new_versions_take_over_with_no_request_dropped_and_old_ones_stay(live):
    client, model = live

    def until_the_last():
        seen = {ask(client)}
        eventually(lambda: seen.add(ask(client)) or ("7", 7) in seen)
        return seen

    with ThreadPoolExecutor(3) as pool:
        watchers = [pool.submit(until_the_last) for _ in range(3)]
        for factor in range(2, 8):
            times(factor, model)
    assert all(float(version) == value for w in watchers for version, value in w.result())
    for number in [*range(1, 8)] * 2:
        assert ask(client, f"m/versions/{number}") == (str(number), number)


def test_a_broken_version_is_reported_and_the_old_one_serves_until_it_is_mended(live, tmp_path):
    client, model = live
    good = times(2, tmp_path / "other").path
    broken = shutil.copytree(good, tmp_path / "2")
    (broken / "model.onnx").write_bytes(b"cut short")
    broken.rename(model / "2")
    eventually(lambda: metric(client, "batchproof_broken_versions") == 1)
    assert (
        "does not match the hash" in client.get("/v1/models").json()["models"][0]["problems"]["2"]
    )
    assert predict(client, "m/versions/2", [[1]]).status_code == 503
    assert (ask(client), client.get("/v2/health/ready").status_code) == (("1", 1), 200)

    shutil.copy(good / "model.onnx", model / "2")
    eventually(lambda: ask(client) == ("2", 2))


def test_an_empty_repository_is_not_ready_until_a_model_arrives(tmp_path):
    with serving(tmp_path, "--poll-seconds=0.05") as (_, client):
        assert client.get("/v2/health/ready").status_code == 503
        times(3, tmp_path / "crédit risk")
        eventually(lambda: client.get("/v2/health/ready").is_success)
        assert ask(client, "crédit risk") == ("1", 3)


@pytest.fixture
def two_versions(tmp_path):
    times(1, tmp_path / "m")
    file = times(2, tmp_path / "m").path / "model.onnx"
    return create_app(tmp_path, device="cpu").state.repository, file


def test_a_touched_version_is_loaded_again_once(two_versions):
    repository, file = two_versions
    os.utime(file, (0, 0))
    repository.refresh()
    reloaded = repository.entries["m"].current
    repository.refresh()
    assert repository.entries["m"].current is reloaded


def test_damage_on_disk_does_not_send_traffic_to_an_older_version(two_versions):
    repository, file = two_versions
    file.write_bytes(b"cut short")
    repository.refresh()
    assert repository.entries["m"].current.version == "2"
    assert "does not match the hash" in repository.entries["m"].problems["2"]
