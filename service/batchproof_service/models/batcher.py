"""Merging requests into runs. Rows are encoded, checked, scored and recorded a run at a time.

Nothing ever waits for a batch to fill: a run takes whatever arrived during the one before it. A
request costs no task and no future, and any number of event loops may share a batcher.
"""

import threading
import time
from asyncio import AbstractEventLoop
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby

from batchproof.errors import DeviceError, InputError
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import Tensors, count_rows, join, take
from batchproof_service.errors import UnavailableError
from batchproof_service.logs import guarded, log_failure
from batchproof_service.models.decisions import Asked
from batchproof_service.models.queue import Job, Outcome, Part, Queue, Run

# A run measured to be this quick is made on the event loop, which saves two thread switches.
_QUICK_SECONDS = 0.0015
# This many rows start the model's thread at once, so that it works while the loop reads more.
_WORTH_A_RUN = 32
# Runs are kept to about this long, so that a request never waits long behind one.
_RUN_SECONDS = 0.1
_MOST_ROWS = 1024
# A run with more output values is not shared, since its answers are made all at once.
_SHARED_VALUES = 2**14


class Pace:
    """Run sizes follow the clock, which is safe: no answer depends on how rows are grouped."""

    def __init__(self, fewest: int, usual: int, *, may_be_quick: bool) -> None:
        self._fewest, self._most, self._may_be_quick = fewest, max(usual, _MOST_ROWS), may_be_quick
        self.run_rows = usual
        self.quick_rows = 0  # the largest run that is known to be quick

    def learn(self, rows: int, seconds: float, busy: float) -> None:
        """`busy` is the processor's time, to which a wait for the interpreter does not add."""
        if busy < _QUICK_SECONDS and self._may_be_quick:
            self.quick_rows = max(self.quick_rows, rows * 4 if busy < _QUICK_SECONDS / 4 else rows)
        else:
            self.quick_rows = min(self.quick_rows, rows - 1)
        if seconds > _RUN_SECONDS:
            self.run_rows = max(self._fewest, rows // 2)
        elif rows == self.run_rows and seconds < _RUN_SECONDS / 4:
            self.run_rows = min(2 * rows, self._most)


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
        record: Callable[[list[Asked], Tensors, Tensors], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        engine, manifest = scorer.engine, scorer.manifest
        self._run, self._record, self._clock = scorer.run, record, clock
        self._on_run, self._on_depth = guarded(on_run), guarded(on_depth)
        self._queue = Queue(manifest, settings)
        # With an open length, a count of rows says nothing of how long a run will take.
        fewest = engine.run_rows if manifest.length else engine.fewest_rows
        quick = engine.device == "cpu" and not manifest.length
        self._pace = Pace(fewest, engine.run_rows, may_be_quick=quick)
        values = sum(spec.size for spec in manifest.outputs) or 1
        self._shared_rows = 0 if manifest.length else _SHARED_VALUES // values
        self._thread: ThreadPoolExecutor | None = None
        self._lock = threading.Lock()  # over the queue and what follows
        self._running = False
        self._turn: AbstractEventLoop | None = None  # the loop that is about to start a run
        self._reported = 0
        self._began: float | None = None

    @property
    def busy_seconds(self) -> float:
        """How long the run that is being made has taken so far."""
        began = self._began
        return 0.0 if began is None else self._clock() - began

    def submit(self, job: Job) -> None:
        """Call this on the job's loop."""
        with self._lock:
            self._queue.put(job, self._clock())
            rows = self._queue.rows
            if rows > self._pace.quick_rows and rows >= _WORTH_A_RUN and not self._running:
                self._start_thread(job.loop)
            elif self._turn is not job.loop:
                # The requests that were read in this turn of the loop all get here before it ends.
                self._turn = job.loop
                job.loop.call_soon(self._end_turn, job.loop)

    def _end_turn(self, loop: AbstractEventLoop) -> None:
        with self._lock:
            self._turn = None
            if self._running or not self._queue.rows:
                return None
            if self._queue.rows > self._pace.quick_rows:
                return self._start_thread(loop)
            self._running = True
        return self._step_on(loop)

    def _start_thread(self, loop: AbstractEventLoop) -> None:
        self._running = True
        try:
            self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="model")
            self._thread.submit(self._work)
        except RuntimeError:  # The system has no thread to give, so the loop makes the run.
            self._thread = None
            loop.call_soon(self._step_on, loop)

    def _step_on(self, loop: AbstractEventLoop) -> None:
        self._step(loop)
        with self._lock:
            self._running = False
            if self._queue.rows:
                self._start_thread(loop)
            elif self._reported:
                self._report_depth(0)

    def _work(self) -> None:
        while True:
            self._step(None)
            with self._lock:
                if not self._queue.rows:
                    self._running = False
                    return self._report_depth(0)

    def _step(self, here: AbstractEventLoop | None) -> None:
        """Make one run, and hand out what it finished. It never raises."""
        self._began = now = self._clock()
        parts: list[Part] = []
        try:
            with self._lock:
                waiting = self._queue.rows
                parts, expired = self._queue.take(self._pace.run_rows, now)
                if here is None:
                    self._report_depth(waiting)
            if expired:
                late = UnavailableError("The request waited too long in the queue.")
                _hand_out(((job, late) for job in expired), here)
            if parts:
                self._score(parts, here)
        except Exception as error:
            _hand_out(((job, error) for job, _, _ in parts), here)
        self._began = None

    def _score(self, parts: list[Part], here: AbstractEventLoop | None) -> None:
        began, spent = self._clock(), time.thread_time()
        try:
            inputs = _inputs(parts)
            run = Run(inputs, self._run(inputs))
        except DeviceError:
            raise
        except Exception as error:
            if len(parts) == 1:
                job, start, _ = parts[0]
                own = error.shifted(start) if isinstance(error, InputError) else error
                return _hand_out([(job, own)], here)
            run = None
        if run is None:
            # Some row is to blame. Run apart, the others get the bits that they would have had.
            self._score(parts[: len(parts) // 2], here)
            return self._score(parts[len(parts) // 2 :], here)
        rows, took = count_rows(inputs), self._clock() - began
        self._pace.learn(rows, took, time.thread_time() - spent)
        finished = self._finish(parts, run, shared=rows <= self._shared_rows)
        # A client that has its answer finds it counted: the loop takes no request in between.
        if here:
            _hand_out(finished, here)
        self._on_run(parts, run, began - min([job.queued_at for job, _, _ in parts]), took)
        return None if here else _hand_out(finished, here)

    def _finish(self, parts: list[Part], run: Run, *, shared: bool) -> list[tuple[Job, Outcome]]:
        """The jobs whose last rows were in this run, once they are on record."""
        finished: list[tuple[Job, tuple[Run, slice]]] = []
        at, whole = 0, True
        for job, start, end in parts:
            rows = slice(at, at := at + end - start)
            if shared and end - start == job.asked.rows:
                finished.append((job, (run, rows)))
                continue
            whole = False
            job.outputs.append(take(run.outputs, rows))
            if end == job.asked.rows:
                finished.append((job, (Run(job.tensors(), join(job.outputs)), slice(0, end))))
                job.outputs.clear()
        if self._record and finished:
            if not whole:
                run = Run(
                    join([take(own.inputs, rows) for _, (own, rows) in finished]),
                    join([take(own.outputs, rows) for _, (own, rows) in finished]),
                )
            self._record([job.asked for job, _ in finished], run.inputs, run.outputs)
        return [*finished]

    def _report_depth(self, depth: int) -> None:
        self._on_depth(depth - self._reported)
        self._reported = depth


def _inputs(parts: list[Part]) -> Tensors:
    """The values of neighbours that came in one form are encoded in one call."""
    each = (
        (job.encode, job.values)
        if end - start == job.asked.rows
        else (join, [take(job.tensors(), slice(start, end))])
        for job, start, end in parts
    )
    groups = groupby(each, lambda pair: pair[0])
    return join([encode([x for _, values in group for x in values]) for encode, group in groups])


def _hand_out(finished: Iterable[tuple[Job, Outcome]], here: AbstractEventLoop | None) -> None:
    """Each loop is woken once, for all of its jobs."""
    by_loop = defaultdict[AbstractEventLoop, list[tuple[Job, Outcome]]](list)
    for pair in finished:
        if (job := pair[0]).open:
            job.open = False
            by_loop[job.loop].append(pair)
    for loop, theirs in by_loop.items():
        if loop is here:
            _tell(theirs)
        else:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_tell, theirs)


def _tell(finished: list[tuple[Job, Outcome]]) -> None:
    for job, outcome in finished:
        try:
            done, job.done = job.done, None  # It points back to the job.
            done(outcome)
        except Exception as error:
            log_failure("answer not delivered", error)
