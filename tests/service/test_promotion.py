import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from batchproof import BatchproofError
from batchproof.bundle.folder import PROMOTED, open_bundle, promote
from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.metrics import Metrics
from batchproof_service.models.repository import Repository
from tests.graphs import export, simple
from tests.wire import eventually, predict, serving

DAMAGE = {
    "is missing": lambda model: shutil.rmtree(model / "2"),
    "does not match the hash": lambda model: (model / "2/model.onnx").write_bytes(b"cut short"),
    "holds another model": lambda model: shutil.copytree(
        model / "3", model / "2", dirs_exist_ok=True
    ),
    "Cannot read": lambda model: (model / "history.json").write_text("{"),
}


def times(factor, model):
    return export(simple(1, "y = Mul(x, k)", k=float(factor)), model)


def ask(client, name="m"):
    answer = predict(client, name, [[1]]).raise_for_status().json()
    assert float(answer["model_version"]) == answer["predictions"][0]["y"][0]
    return answer["model_version"]


def repository_of(model):
    return Repository(model.parent, Settings(device="cpu"), Metrics())


@pytest.fixture
def model(tmp_path):
    for factor in (1, 2, 3):
        times(factor, tmp_path / "m")
    promote(tmp_path / "m", "2")
    return tmp_path / "m"


def test_every_worker_follows_promotions_with_no_request_dropped(model):
    done = Event()
    with serving(model.parent, "--poll-seconds=0.05", workers=2) as (server, client):

        def traffic():
            seen = {ask(client)}
            while not done.is_set():
                seen.add(ask(client))
            return seen

        def followed(version):
            return sum(e["version"] == version for e in server.events("promotion followed")) == 2

        with ThreadPoolExecutor(3) as pool:
            callers = [pool.submit(traffic) for _ in range(3)]
            try:
                waiting = times(4, model)
                for version in "31":
                    promote(model, version)
                    eventually(lambda version=version: followed(version))
                    assert ask(client) == version
            finally:
                done.set()
        assert set().union(*(caller.result() for caller in callers)) <= {"1", "2", "3"}

        (listed,) = client.get("/v1/models").json()["models"]
        assert (listed["promoted"], listed["waiting"], listed["problems"]) == ("1", ["4"], {})
        for wanted in ("4", waiting.model_hash, waiting.model_hash[:8]):
            assert ask(client, f"m/versions/{wanted}") == "4"
            assert client.get(f"/v2/models/m/versions/{wanted}").json()["model_version"] == "4"
        for wanted in (waiting.model_hash[:7], "0" * 64):
            assert predict(client, f"m/versions/{wanted}", [[1]]).status_code == 404


@pytest.mark.parametrize("problem", [*DAMAGE, "no longer records"])
def test_damage_to_a_promotion_is_reported_and_moves_no_traffic(model, problem):
    repository = repository_of(model)
    held = repository.serving("m", None)
    DAMAGE.get(problem, lambda model: (model / "history.json").unlink())(model)
    for _ in range(2):
        repository.refresh()
        for wanted in (None, "2", held.model_hash):
            assert repository.serving("m", wanted) is held
        assert problem in repository.entries["m"].problems["2"]


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_server_that_starts_on_a_damaged_promotion_serves_no_other_version(model, problem):
    first = open_bundle(model / "1").model_hash
    DAMAGE[problem](model)
    with pytest.raises(BatchproofError, match=problem):
        repository_of(model)

    times(1, model.with_name("other"))
    repository = repository_of(model)
    assert asyncio.run(repository.find("m", first)).version == "1"
    with pytest.raises(HttpError, match=problem):
        asyncio.run(repository.find("m", None))
    assert not repository.ready


@pytest.mark.parametrize("marked", [True, False], ids=["a new model", "one that was seen before"])
def test_a_copy_that_brings_the_history_last_is_not_served_until_then(model, marked):
    copy = model.parent / "served" / "m"
    shutil.copytree(model, copy.with_name("other" if marked else "m"))
    repository = repository_of(copy)
    shutil.rmtree(copy, ignore_errors=True)
    repository.refresh()

    later = ["history.json", *[PROMOTED] * (not marked)]
    shutil.copytree(model, copy, ignore=shutil.ignore_patterns(*later))
    repository.refresh()
    with pytest.raises(HttpError, match="being copied"):
        asyncio.run(repository.find("m", None))
    if marked:
        with pytest.raises(BatchproofError, match="being copied"):
            open_bundle(copy)

    shutil.copy(model / "history.json", copy)
    repository.refresh()
    assert repository.serving("m", None).version == "2"


@pytest.mark.parametrize("version", "134", ids=["older", "rolled back", "written since"])
def test_a_version_that_is_copied_ahead_of_all_else_waits_for_the_history(model, version):
    times(4, model)
    copy = model.parent / "served" / "m"
    copy.mkdir(parents=True)
    repository = repository_of(copy)
    shutil.copytree(model / version, copy / version)
    repository.refresh()
    with pytest.raises(HttpError, match="being copied"):
        asyncio.run(repository.find("m", None))
    with pytest.raises(BatchproofError, match="being copied"):
        open_bundle(copy)

    shutil.copytree(model, copy, dirs_exist_ok=True)
    repository.refresh()
    assert repository.serving("m", None).version == "2"


def test_a_waiting_version_gets_no_traffic_from_a_copy_whose_history_is_behind(tmp_path):
    model, copy = tmp_path / "m", tmp_path / "served" / "m"
    times(1, model)
    repository = repository_of(shutil.copytree(model, copy))
    promote(model, "1")
    shutil.copytree(times(2, model).path, copy / "2")
    repository.refresh()
    assert repository.serving("m", None).version == "1"

    promote(copy, "2")
    repository.refresh()
    assert repository.serving("m", None).version == "2"


def test_damage_to_a_version_that_waits_is_found_before_its_promotion(model):
    (times(4, model).path / "model.onnx").write_bytes(b"cut short")
    assert "does not match the hash" in repository_of(model).entries["m"].problems["4"]
