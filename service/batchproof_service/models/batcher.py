"""Merging requests into runs.

Nothing ever waits for a batch to fill: a run takes whatever arrived during the one before it. A
request costs no task and no future, and any number of event loops may share a batcher.
"""

import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from batchproof.errors import InputError
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import Tensors, join, take
from batchproof_service.errors import UnavailableError
from batchproof_service.models.queue import Finished, Job, Outcome, Part, Queue

# A run measured to be this quick is made on the event loop, which saves two thread switches.
_QUICK_SECONDS = 0.0015
# This many rows start the model's thread at once, so that it works while the loop reads more.
_WORTH_A_RUN = 32
# Runs are kept to about this long, so that a request never waits long behind one.
_RUN_SECONDS = 0.1
_MOST_ROWS = 1024


@dataclass(slots=True)
class Run:
    """What the batcher reports of each run."""

    rows: int
    traffic: Tensors  # the rows that clients sent, other than in checks
    waited: float
    took: float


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
    def __init__(
        self,
        scorer: Scorer,
        settings: Settings,
        *,
        on_run: Callable[[Run], None],
        on_depth: Callable[[int], None],
        record: Callable[[Finished], Finished] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        engine, manifest = scorer.engine, scorer.manifest
        self._run, self._on_run, self._on_depth, self._clock = scorer.run, on_run, on_depth, clock
        self._record = record
        self._queue = Queue(manifest, settings)
        # With an open length, a count of rows says nothing of how long a run will take.
        fewest = engine.run_rows if manifest.length else engine.fewest_rows
        quick = engine.device == "cpu" and not manifest.length
        self._pace = Pace(fewest, engine.run_rows, may_be_quick=quick)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._lock = threading.Lock()  # over the queue and what follows
        self._running = False
        self._turn: AbstractEventLoop | None = None  # the loop that is about to start a run
        self._reported = 0

    def submit(self, job: Job) -> None:
        """Call this on the job's loop. To withdraw the rows that have not run, clear `job.open`."""
        with self._lock:
            self._queue.put(job, self._clock())
            if not self._running and self._queue.rows >= max(
                _WORTH_A_RUN, self._pace.quick_rows + 1
            ):
                self._start_thread()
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
                return self._start_thread()
            self._running = True
        self._step(loop)
        with self._lock:
            self._running = False
            return self._start_thread() if self._queue.rows else None

    def _start_thread(self) -> None:
        self._running = True
        self._thread.submit(self._work)

    def _work(self) -> None:
        while True:
            self._step(None)
            with self._lock:
                if not self._queue.rows:
                    self._running = False
                    return self._report_depth(0)

    def _step(self, here: AbstractEventLoop | None) -> None:
        """Make one run, and hand out what it finished. It never raises."""
        began, spent = self._clock(), time.thread_time()
        with self._lock:
            parts, expired = self._queue.take(self._pace.run_rows, began)
            rows = sum(end - start for _, start, end in parts)
            if here is None:
                self._report_depth(rows)
        late = UnavailableError("The request waited too long in the queue.")
        finished: Finished = [(job, late) for job in expired]
        inputs = self._compute(parts, finished) if parts else None
        took, busy = self._clock() - began, time.thread_time() - spent
        _hand_out(self._record(finished) if self._record else finished, here)
        if inputs:
            self._pace.learn(rows, took, busy)
            waited = began - min(job.queued_at for job, _, _ in parts)
            self._on_run(Run(rows, _traffic(parts, inputs), waited, took))

    def _compute(self, parts: list[Part], finished: Finished) -> Tensors | None:
        inputs = None
        try:
            inputs = join([_rows_of(*part) for part in parts])
            outputs, at = self._run(inputs), 0
            for job, start, end in parts:
                _collect(job, end, take(outputs, slice(at, at := at + end - start)), finished)
        except InputError:
            # Some row is to blame. Run apart, the others get the bits that they would have had.
            for job, start, end in parts:
                _collect(job, end, self._alone(job, start, end), finished)
        except Exception as error:
            finished += [(job, error) for job, _, _ in parts]
        return inputs

    def _alone(self, job: Job, start: int, end: int) -> Outcome:
        try:
            return self._run(_rows_of(job, start, end))
        except Exception as error:
            return _blamed(job, error.shifted(start)) if isinstance(error, InputError) else error

    def _report_depth(self, running: int) -> None:
        depth = self._queue.rows + running
        self._on_depth(depth - self._reported)
        self._reported = depth


def _rows_of(job: Job, start: int, end: int) -> Tensors:
    return job.inputs if end - start == job.rows else take(job.inputs, slice(start, end))


def _traffic(parts: list[Part], inputs: Tensors) -> Tensors:
    if all(job.traffic >= end for job, _, end in parts):
        return inputs
    return join([_rows_of(job, start, min(end, job.traffic)) for job, start, end in parts])


def _blamed(job: Job, error: InputError) -> InputError:
    """A made-up row's failure, as that of the row that it was made from."""
    if error.row is None or error.row < job.real:
        return error
    row = (error.row - job.real) * job.real // (job.rows - job.real)
    return InputError(
        f"The model refuses a mixture of this row and the reference row. {error.problem}", row
    )


def _collect(job: Job, end: int, outcome: Outcome, finished: Finished) -> None:
    if isinstance(outcome, Exception) or not (job.outputs or end < job.rows):
        finished.append((job, outcome))
        return
    job.outputs.append(outcome)
    if end == job.rows:
        finished.append((job, join(job.outputs)))


def _hand_out(finished: Finished, here: AbstractEventLoop | None) -> None:
    """Each loop is woken once, for all of its jobs."""
    by_loop: dict[AbstractEventLoop, Finished] = {}
    for pair in finished:
        if (job := pair[0]).open:
            job.open = False
            by_loop.setdefault(job.loop, []).append(pair)
    for loop, theirs in by_loop.items():
        if loop is here:
            _tell(theirs)
        else:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(_tell, theirs)


def _tell(finished: Finished) -> None:
    for job, outcome in finished:
        job.done(outcome)
