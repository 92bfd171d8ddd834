import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchproof.errors import BatchproofError
from batchproof.serving import Settings
from batchproof_service import create_app
from batchproof_service.models.state import State
from tests.graphs import export, simple
from tests.wire import eventually


@pytest.mark.parametrize("stopped", [True, False])
def test_background_work_starts_once_and_ends_with_the_state(tmp_path, stopped):
    state, before = (
        State(tmp_path, Settings(device="cpu", poll_seconds=0.02)),
        threading.enumerate(),
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(State.start, [state] * 40))
    started = [thread for thread in threading.enumerate() if thread not in before]
    assert sorted(thread.name for thread in started) == ["digest_traffic", "refresh"]
    export(simple(1, "y = Neg(x)"), tmp_path / "m")
    repository = state.repository
    eventually(lambda: repository.serving("m", None))
    if stopped:
        state.stop()
    else:
        del state
        gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in started))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("max_rows", -1),
        ("max_rows", 1.5),
        ("max_rows", True),
        ("max_rows", None),
        ("threads", 0),
        ("max_body_bytes", "64"),
        ("poll_seconds", float("nan")),
        ("max_queue_seconds", 0),
        ("access_log", "no"),
        ("device", 0),
        ("root_path", "scoring"),
        ("root_path", "//elsewhere"),
    ],
)
def test_a_bad_option_is_refused_by_name(tmp_path, option, value):
    with pytest.raises(BatchproofError, match=f"{option} must be"):
        create_app(tmp_path, **{option: value})


@pytest.mark.parametrize(
    ("options", "in_a_run", "side_by_side"),
    [({}, 7, 8), ({"workers": 2}, 3, 4), ({"workers": 16}, 1, 1), ({"threads": 2}, 2, 2)],
)
def test_a_model_gets_its_workers_share_of_the_cores(options, in_a_run, side_by_side):
    settings = Settings(**options)
    assert settings.threads_for(8, whole_runs=False) == in_a_run
    assert settings.threads_for(8, whole_runs=True) == side_by_side
