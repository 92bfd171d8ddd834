"""The batcher alone: no HTTP, and a clock and a loop that the test turns."""

import threading

import pytest

from batchproof import InputError
from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import take
from batchproof_service.errors import QueueFullError, UnavailableError
from batchproof_service.models.batcher import Batcher, RunSizes
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Job, Queue


class Bench:
    """A batcher, and the event loop that it is given."""

    def __init__(self, path, hooks=(), **options):
        self.now, self.runs, self.outcomes = 0.0, [], {}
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

    def submit(self, name, rows):
        def done(outcome):
            if not isinstance(outcome, Exception):
                run, first = outcome
                outcome = take(run.outputs, slice(first, first + len(rows)))
            self.outcomes[name] = outcome

        job = Job([RequestInfo("id", len(rows))], self.scorer.encode(rows), len(rows), self, done)
        self.batcher.submit(job)
        return job

    def turn_until(self, count):
        self.batcher.flush(self)
        while len(self.outcomes) < count:
            assert self._woken.acquire(timeout=60)
            self._calls.pop(0)()


@pytest.fixture
def bench(models):
    return Bench(models / "sums", max_queue_rows=20, max_queue_seconds=5)


def test_the_jobs_of_one_turn_share_a_run_and_each_gets_its_own_rows(bench):
    for n in range(1, 5):
        bench.submit(n, [[n, 0, 0]] * n)
    bench.turn_until(4)
    assert bench.runs == [10]
    assert {n: o["y"].tolist() for n, o in bench.outcomes.items()} == {
        n: [[4 * n, n]] * n for n in range(1, 5)
    }


def test_a_row_that_overflows_fails_only_its_own_job(bench):
    for n in range(8):
        bench.submit(n, [[1, 0, 0], [3e38] * 3] if n == 5 else [[n, 0, 0]])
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
    bench.submit("withdrawn", [[1, 0, 0]] * 3).withdraw_one()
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
        queue.put(Job([RequestInfo(name, rows)], {}, rows), 0)
    runs = [queue.take(4, 0)[0] for _ in range(3)]
    turns = [[(job.requests[0].request_id, a, b) for job, a, b in parts] for parts in runs]
    assert turns == [[(b"large", 0, 4)], [(b"small", 0, 1), (b"large", 4, 7)], [(b"large", 7, 10)]]


def test_a_job_of_several_requests_is_run_whole_while_one_of_them_waits(models):
    queue = Queue(open_bundle(models / "sums").manifest, Settings())
    jobs = [Job([RequestInfo("a", 3), RequestInfo("b", 3)], {}, 6) for _ in range(2)]
    for job in jobs:
        queue.put(job, 0)
        job.withdraw_one()
    jobs[0].withdraw_one()
    assert queue.take(4, 0) == ([(jobs[1], 0, 6)], [])


def test_runs_follow_the_speed_of_the_model():
    def settle(row_seconds):
        for _ in range(20):
            seconds = sizes.run_rows * row_seconds
            sizes.update(sizes.run_rows, seconds, seconds)
        return sizes.run_rows

    sizes = RunSizes(4, 64, may_be_quick=True)
    assert 64 < settle(1e-8) <= sizes.quick_rows
    assert 0.01 < settle(1e-3) * 1e-3 < 0.5, "a request would wait long, or runs would be tiny"
    assert 4 == settle(60) > sizes.quick_rows
