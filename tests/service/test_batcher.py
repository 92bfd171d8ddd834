"""The batcher alone: no HTTP, and a clock and a loop that the test turns."""

import threading

import pytest

from batchproof import InputError
from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import join, take
from batchproof_service.errors import QueueFullError, UnavailableError
from batchproof_service.models.batcher import Batcher, Pace
from batchproof_service.models.decisions import Asked
from batchproof_service.models.queue import Job, Queue


class Bench:
    """A batcher, and the event loop that it is given."""

    def __init__(self, path, hooks=(), **options):
        self.now, self.runs, self.encodings, self.outcomes = 0.0, [], [], {}
        self._calls, self._woken = [], threading.Semaphore(0)
        self.scorer = Scorer(Engine(open_bundle(path), device="cpu"))
        own = {"on_run": lambda *_: None, "on_depth": lambda _: None, "clock": lambda: self.now}
        self.batcher = Batcher(self.scorer, Settings(**options), **own | dict(hooks))
        run = self.batcher._run
        self.batcher._run = lambda inputs: (self.runs.append(len(inputs["x"])), run(inputs))[1]

    def call_soon(self, function, *arguments):
        self._calls.append(lambda: function(*arguments))
        self._woken.release()

    call_soon_threadsafe = call_soon

    def encode(self, rows):
        self.encodings.append(len(rows))
        return self.scorer.encode(rows)

    def submit(self, name, rows):
        def done(outcome):
            failed = isinstance(outcome, Exception)
            self.outcomes[name] = outcome if failed else take(outcome[0].outputs, outcome[1])

        self.batcher.submit(job := Job(Asked("id", len(rows)), rows, self.encode, self, done))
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
    assert bench.encodings == bench.runs == [10]
    assert {n: o["y"].tolist() for n, o in bench.outcomes.items()} == {
        n: [[4 * n, n]] * n for n in range(1, 5)
    }


@pytest.mark.parametrize("bad", [[3e38, 3e38, 3e38], [1, "a", 0], [1, 2]])
def test_a_bad_row_fails_only_its_own_request(bench, bad):
    for n in range(8):
        bench.submit(n, [[1, 0, 0], bad] if n == 5 else [[n, 0, 0]])
    bench.turn_until(8)
    error = bench.outcomes.pop(5)
    assert (type(error), error.row) == (InputError, 1)
    assert all(o["y"].tolist() == [[4 * n, n]] for n, o in bench.outcomes.items())


def fail(*_):
    raise OSError(24, "Too many open files")


@pytest.mark.parametrize("hook", ["on_run", "on_depth", "record"])
def test_a_hook_that_raises_does_not_stop_later_runs(models, hook):
    bench = Bench(models / "sums", {hook: fail})
    for n in range(3):  # The first run is made in the thread, and later ones on the loop.
        bench.submit(n, [[n, 0, 0]])
        bench.turn_until(n + 1)
        assert isinstance(bench.outcomes[n], OSError if hook == "record" else dict)


def test_a_request_that_fails_on_its_answer_does_not_cost_others_theirs(bench):
    bench.submit("first", [[1, 0, 0]]).done = fail
    bench.submit("second", [[2, 0, 0]])
    bench.turn_until(1)
    assert bench.outcomes["second"]["y"].tolist() == [[8, 2]]


def test_with_no_thread_to_be_had_the_loop_makes_the_run(bench):
    usual = threading.stack_size(2**50)
    try:
        bench.submit("only", [[1, 0, 0]])
        bench.turn_until(1)
    finally:
        threading.stack_size(usual)
    assert bench.outcomes["only"]["y"].tolist() == [[4, 1]]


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
        queue.put(Job(Asked(name, rows), [], join), 0)
    turns = [[(job.asked.request_id, a, b) for job, a, b in queue.take(4, 0)[0]] for _ in range(3)]
    assert turns == [[(b"large", 0, 4)], [(b"small", 0, 1), (b"large", 4, 7)], [(b"large", 7, 10)]]


def test_runs_grow_while_they_are_quick_and_shrink_when_they_are_slow():
    pace = Pace(16, 64, may_be_quick=True)
    pace.learn(64, 0.0001, 0.0001)
    assert (pace.run_rows, pace.quick_rows) == (128, 256)
    pace.learn(128, 0.3, 0.3)
    assert (pace.run_rows, pace.quick_rows) == (64, 127)
    pace.learn(20, 0.3, 0.3)
    assert pace.run_rows == 16
