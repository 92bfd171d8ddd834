"""The batcher alone: no HTTP, and a clock and a loop that the test turns."""

import threading

import numpy as np
import pytest

from batchproof import InputError
from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof_service.errors import QueueFullError, UnavailableError
from batchproof_service.models.batcher import Batcher, Pace
from batchproof_service.models.queue import Job, Queue


class Bench:
    """A batcher, and the event loop that it is given."""

    def __init__(self, path, **options):
        self.now, self.runs, self.outcomes, self.jobs = 0.0, [], {}, []
        self._calls, self._woken = [], threading.Semaphore(0)
        self.batcher = Batcher(
            Scorer(Engine(open_bundle(path), device="cpu")),
            Settings(**options),
            on_run=lambda run: None,
            on_depth=lambda change: None,
            clock=lambda: self.now,
        )
        run = self.batcher._run
        self.batcher._run = lambda inputs: (self.runs.append(len(inputs["x"])), run(inputs))[1]

    def call_soon(self, function, *arguments):
        self._calls.append(lambda: function(*arguments))
        self._woken.release()

    call_soon_threadsafe = call_soon

    def submit(self, name, rows):
        job = Job({"x": np.float32(rows)}, b"id", self, lambda o: self.outcomes.update({name: o}))
        self.batcher.submit(job)
        return job

    def turn_until(self, count):
        while len(self.outcomes) < count:
            assert self._woken.acquire(timeout=60)
            self._calls.pop(0)()


@pytest.fixture
def bench(models):
    return Bench(models / "sums", max_queue_rows=20, max_queue_seconds=5)


def test_the_requests_of_one_turn_share_a_run_and_each_gets_its_own_rows(bench):
    for n in range(1, 5):
        bench.submit(n, [[n, 0, 0]] * n)
    bench.turn_until(4)
    assert bench.runs == [10]
    assert {n: o["y"].tolist() for n, o in bench.outcomes.items()} == {
        n: [[4 * n, n]] * n for n in range(1, 5)
    }


def test_a_bad_row_fails_only_its_own_request(bench):
    bench.submit("good", [[1, 0, 0]])
    bench.submit("bad", [[1, 0, 0], [3e38, 3e38, 3e38]])
    bench.turn_until(2)
    assert bench.outcomes["good"]["y"].tolist() == [[4, 1]]
    assert (type(bench.outcomes["bad"]), bench.outcomes["bad"].row) == (InputError, 1)


def test_what_has_expired_or_been_withdrawn_is_never_run(bench):
    bench.submit("old", [[1, 0, 0]] * 7)
    bench.now = 4
    bench.submit("withdrawn", [[1, 0, 0]] * 3).open = False
    bench.submit("new", [[1, 0, 0]])
    bench.now = 6
    bench.turn_until(2)
    assert (bench.runs, sorted(bench.outcomes)) == ([1], ["new", "old"])
    assert isinstance(bench.outcomes["old"], UnavailableError)


def test_a_full_queue_refuses(bench):
    bench.submit("first", [[1, 0, 0]] * 20)
    with pytest.raises(QueueFullError):
        bench.submit("second", [[1, 0, 0]])


def test_a_large_request_takes_turns_with_a_small_one(models):
    queue = Queue(open_bundle(models / "sums").manifest, Settings())
    for name, rows in ((b"large", 10), (b"small", 1)):
        queue.put(Job({"x": np.zeros((rows, 3))}, name, None, None), 0)
    turns = [[(job.request_id, a, b) for job, a, b in queue.take(4, 0)[0]] for _ in range(3)]
    assert turns == [[(b"large", 0, 4)], [(b"small", 0, 1), (b"large", 4, 7)], [(b"large", 7, 10)]]


def test_runs_grow_while_they_are_quick_and_shrink_when_they_are_slow():
    pace = Pace(16, 64, may_be_quick=True)
    pace.learn(64, 0.0001, 0.0001)
    assert (pace.run_rows, pace.quick_rows) == (128, 256)
    pace.learn(128, 0.3, 0.3)
    assert (pace.run_rows, pace.quick_rows) == (64, 127)
    pace.learn(20, 0.3, 0.3)
    assert pace.run_rows == 16
