import asyncio
import os
import resource
import shutil
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from batchproof.bundle.folder import versions
from batchproof.serving import Settings
from batchproof_service import create_app
from batchproof_service.errors import HttpError
from batchproof_service.metrics import Metrics
from batchproof_service.models.repository import Repository
from tests.graphs import export, simple
from tests.wire import eventually, metric, predict, serving, through


def times(factor, out):
    return export(simple(1, "y = Mul(x, k)", k=float(factor)), out)


def ask(client, name="m"):
    answer = predict(client, name, [[1]]).raise_for_status().json()
    return answer["model_version"], answer["predictions"][0]["y"][0]


@pytest.fixture
def live(tmp_path):
    times(1, tmp_path / "models" / "m")
    with through("ASGI door", tmp_path / "models", poll_seconds=0.05) as (_, client):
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


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def repository_of(root, clock):
    return Repository(root, Settings(device="cpu"), Metrics(), clock)


@contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_version_that_failed_for_want_of_descriptors_is_tried_again_ever_later(tmp_path):
    times(1, tmp_path / "m")
    times(2, tmp_path / "m")
    repository = repository_of(tmp_path, clock := Clock())

    async def refused_at(now):
        clock.now = now
        with pytest.raises(HttpError, match="Too many open files"):
            await repository.find("m", "1")

    async def story():
        with no_descriptors():
            await refused_at(0)
            await refused_at(1)
            with suppress(OSError):
                repository.refresh()
        assert repository.serving("m", None).version == "2"
        await refused_at(2.9)
        clock.now = 3
        assert (await repository.find("m", "1")).version == "1"

    asyncio.run(story())
    assert repository.entries["m"].problems == {}


def test_a_new_version_that_failed_takes_over_once_the_cause_has_passed(tmp_path):
    times(1, tmp_path / "m")
    repository = repository_of(tmp_path, clock := Clock())
    file = times(2, tmp_path / "m").path / "model.onnx"
    content = file.read_bytes()
    for written in (bytes(len(content)), content):  # The folder looks the same both times.
        file.write_bytes(written)
        os.utime(file, (0, 0))
        repository.refresh()
        assert repository.serving("m", None).version == "1"
    clock.now = 1
    repository.refresh()
    assert repository.serving("m", None).version == "2"


@pytest.mark.parametrize(("megabytes", "kept"), [(0, "1456"), (30, "16")])
def test_only_the_older_versions_used_last_stay_in_memory(tmp_path, megabytes, kept):
    first = times(1, tmp_path / "m").path
    for number in "234567":
        shutil.copytree(first, first.with_name(number))
    for folder in versions(first.parent):
        with (folder / "ballast").open("wb") as file:
            file.truncate(megabytes * 2**20)
    repository, engines = repository_of(tmp_path, clock := Clock()), {}
    for number in "1213141516":
        clock.now += 1
        engines[number] = weakref.ref(asyncio.run(repository.find("m", number)).scorer.engine)
    assert "".join(number for number, engine in engines.items() if engine()) == kept
    assert "".join(number for number in "123456" if repository.serving("m", number)) == kept
    assert repository.serving("m", "8") is repository.serving("other", None) is None


def test_a_worker_that_cannot_be_replaced_does_not_take_the_healthy_one_down(tmp_path):
    file = times(1, tmp_path / "m").path / "model.onnx"
    content = file.read_bytes()
    with serving(tmp_path, workers=2) as (server, client):
        file.write_bytes(b"cut short")
        os.kill(server.events("serving")[0]["pid"], signal.SIGKILL)
        eventually(lambda: len(server.events("worker died")) >= 2)
        assert ask(client) == ("1", 1)
        file.write_bytes(content)
        eventually(lambda: len(server.events("serving")) == 3)
        assert server.process.poll() is None
