"""Merging jobs into runs. Rows are scored, recorded and counted a run at a time.

Nothing ever waits for a batch to fill: a run takes whatever arrived during the one before it. A
job costs no task and no future, and any number of event loops may share a batcher.
"""

import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from batchproof.errors import DeviceError, InputError
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import Tensors, count_rows, join, take
from batchproof_service.errors import UnavailableError
from batchproof_service.logs import guarded, log_failure
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Job, Outcome, Part, Queue, Run

# A run measured to be this quick is made on the event loop, which saves two thread switches.
_QUICK_SECONDS = 0.0015
# This many rows start the model's thread at once, so that it works while the loop reads more.
_EARLY_START_ROWS = 32
# Runs are kept to about this long, so that a request never waits long behind one.
_RUN_SECONDS = 0.1
_MOST_ROWS = 4096
# A run with more output values is not shared, since its answers are made all at once.
_SHARED_VALUES = 2**14


class RunSizes:
    """Run sizes follow the clock, which is safe: no answer depends on how rows are grouped."""

    def __init__(self, fewest: int, usual: int, *, may_be_quick: bool) -> None:
        self._fewest, self._most, self._may_be_quick = fewest, max(usual, _MOST_ROWS), may_be_quick
        self.run_rows = usual
        self.quick_rows = 0  # the largest run that is expected to be quick

    def update(self, rows: int, seconds: float, cpu_seconds: float) -> None:
        """Unlike `seconds`, `cpu_seconds` does not count a wait for the interpreter."""
        if cpu_seconds >= _QUICK_SECONDS or not self._may_be_quick:
            self.quick_rows = min(self.quick_rows, rows - 1)
        elif cpu_seconds < _QUICK_SECONDS / 4:
            self.quick_rows = max(self.quick_rows, 4 * rows)
        else:
            self.quick_rows = max(self.quick_rows, rows)

        if seconds > _RUN_SECONDS:
            self.run_rows = max(self._fewest, rows // 2)
        elif rows > self.run_rows // 2 and seconds < _RUN_SECONDS / 4:
            self.run_rows = min(2 * self.run_rows, self._most)


class Batcher:
    """`record` sees answers before they leave, and may refuse them. `on_run` hears of each run,
    with the longest wait and the run's duration. `on_depth` hears of changes in the queue's rows.
    """

    def __init__(
        self,
        scorer: Scorer,
        settings: Settings,
        *,
        on_run: Callable[[list[Part], Run, float, float], None],
        on_depth: Callable[[int], None],
        record: Callable[[list[RequestInfo], Tensors, Tensors], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        engine, manifest = scorer.engine, scorer.manifest
        self._run, self._record, self._clock = scorer.run, record, clock
        self._on_run, self._on_depth = guarded(on_run), guarded(on_depth)
        self._queue = Queue(manifest, settings)
        # With an open length, a count of rows says nothing of how long a run will take.
        fewest = engine.run_rows if manifest.length else engine.fewest_rows
        quick = engine.device == "cpu" and not manifest.length
        self._sizes = RunSizes(fewest, engine.run_rows, may_be_quick=quick)
        values = sum(spec.size for spec in manifest.outputs) or 1
        self._shared_rows = 0 if manifest.length else _SHARED_VALUES // values
        self._thread: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()  # over the queue and what follows
        self._running = False
        self._reported_depth = 0
        self._began: float | None = None

    @property
    def busy_seconds(self) -> float:
        """How long the run that is being made has taken so far."""
        began = self._began
        return 0.0 if began is None else self._clock() - began

    @property
    def job_rows(self) -> int:
        """The most rows that several requests may bring to one job."""
        return min(self._sizes.run_rows, self._shared_rows)

    def submit(self, job: Job) -> None:
        """Call this on the job's loop, and then `flush` once no more jobs are at hand."""
        with self._lock:
            self._queue.put(job, self._clock())
            rows = self._queue.rows
            if rows > self._sizes.quick_rows and rows >= _EARLY_START_ROWS and not self._running:
                self._start_thread(job.loop)

    def flush(self, loop: AbstractEventLoop) -> None:
        """Start on what is waiting: here and now if that is quick, or else in the thread."""
        with self._lock:
            if self._running or not self._queue.rows:
                return None
            if self._queue.rows > self._sizes.quick_rows:
                return self._start_thread(loop)
            self._running = True
        return self._run_on_loop(loop)

    def _start_thread(self, loop: AbstractEventLoop) -> None:
        self._running = True
        try:
            self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="model")
            self._thread.submit(self._run_in_thread)
        except RuntimeError:  # The system has no thread to give, so the loop makes the run.
            self._thread = None
            loop.call_soon(self._run_on_loop, loop)

    def _run_on_loop(self, loop: AbstractEventLoop) -> None:
        self._step(loop)
        with self._lock:
            self._running = False
            if self._queue.rows:
                self._start_thread(loop)
            elif self._reported_depth:
                self._report_depth(0)

    def _run_in_thread(self) -> None:
        while True:
            self._step(None)
            with self._lock:
                if not self._queue.rows:
                    self._running = False
                    return self._report_depth(0)

    def _step(self, here: AbstractEventLoop | None) -> None:
        """Make one run, and hand out what it finished. It never raises.

        `here` is the event loop that calls this, or None in the model's thread.
        """
        self._began = now = self._clock()
        parts: list[Part] = []
        try:
            with self._lock:
                waiting = self._queue.rows
                parts, expired = self._queue.take(self._sizes.run_rows, now)
                if here is None:
                    self._report_depth(waiting)
            for job in expired:
                _hand_out(job, UnavailableError("The request waited too long in the queue."), here)
            if parts:
                self._score(parts, here)
        except Exception as error:
            for job, _, _ in parts:
                _hand_out(job, error, here)
        self._began = None

    def _score(self, parts: list[Part], here: AbstractEventLoop | None) -> None:
        began, spent = self._clock(), time.thread_time()
        try:
            inputs = join([_inputs_of(*part) for part in parts])
            run = Run(inputs, self._run(inputs))
        except DeviceError:
            raise
        except Exception as error:
            if len(parts) == 1:
                job, start, _ = parts[0]
                own = error.shifted(start) if isinstance(error, InputError) else error
                return _hand_out(job, own, here)
            run = None
        if run is None:
            # Some row is to blame. Run apart, the others get the bits that they would have had.
            self._score(parts[: len(parts) // 2], here)
            return self._score(parts[len(parts) // 2 :], here)
        took = self._clock() - began
        rows = count_rows(inputs)
        self._sizes.update(rows, took, time.thread_time() - spent)
        waited = began - min([job.queued_at for job, _, _ in parts])
        finished = self._finish(parts, run, shared=len(parts) == 1 or rows <= self._shared_rows)
        # A client that has its answer must find it counted. On the loop, no request gets in
        # between the two, so there the answers can go first.
        if here is None:
            self._on_run(parts, run, waited, took)
        for job, outcome in finished:
            _hand_out(job, outcome, here)
        if here is not None:
            self._on_run(parts, run, waited, took)
        return None

    def _finish(
        self, parts: list[Part], run: Run, *, shared: bool
    ) -> list[tuple[Job, tuple[Run, int]]]:
        """The jobs whose last rows were in this run, once they are on record."""
        finished: list[tuple[Job, tuple[Run, int]]] = []
        first = 0
        for job, start, end in parts:
            if shared and end - start == job.rows:
                finished.append((job, (run, first)))
            else:
                job.outputs.append(take(run.outputs, slice(first, first + end - start)))
                if end == job.rows:
                    finished.append((job, (Run(job.inputs, join(job.outputs)), 0)))
                    job.outputs.clear()
            first += end - start
        if self._record and finished:
            requests, inputs, outputs = [], [], []
            for job, (own, first) in finished:
                requests += job.requests
                inputs.append(job.inputs)
                outputs.append(take(own.outputs, slice(first, first + job.rows)))
            self._record(requests, join(inputs), join(outputs))
        return finished

    def _report_depth(self, depth: int) -> None:
        self._on_depth(depth - self._reported_depth)
        self._reported_depth = depth


def _inputs_of(job: Job, start: int, end: int) -> Tensors:
    return job.inputs if end - start == job.rows else take(job.inputs, slice(start, end))


def _hand_out(job: Job, outcome: Outcome, here: AbstractEventLoop | None) -> None:
    if not job.open:
        return
    job.open = False
    if job.loop is here:
        _call_done(job, outcome)
    else:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            job.loop.call_soon_threadsafe(_call_done, job, outcome)


def _call_done(job: Job, outcome: Outcome) -> None:
    done, job.done = job.done, None  # It points back to the job.
    try:
        done(outcome)
    except Exception as error:
        log_failure("answer not delivered", error)
