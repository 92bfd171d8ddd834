"""Merging requests into runs.

Nothing ever waits for a batch to fill: a run takes whatever arrived during the one before it.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from batchproof.errors import InputError
from batchproof.scoring.scorer import Scorer
from batchproof.serving.settings import Settings
from batchproof.tensors import Array, Tensors, count_rows, join, row_lengths, take
from batchproof_service.errors import HttpError
from batchproof_service.models.turns import next_turn

# A run measured to be this quick is made on the event loop, which saves two thread switches.
_QUICK_SECONDS = 0.0005
# Up to this many runs are handed to the model's thread ahead of time, so that it works while the
# event loop reads more requests. Such a run has at least this many rows, or it would be wasteful.
_RUNS_AHEAD = 3
_WORTH_A_RUN = 32
# Runs are kept to about this long, so that a request never waits long behind one.
_RUN_SECONDS = 0.1
_MOST_ROWS = 1024


@dataclass(slots=True)
class _Job:
    inputs: Tensors
    rows: int
    answer: asyncio.Future[Tensors]
    queued_at: float
    lengths: Array | None  # of each row, if the model has an open length
    taken: int = 0  # rows handed to runs so far
    outputs: list[Tensors] = field(default_factory=list)

    def places(self, start: int, rows: int) -> int:
        return 0 if self.lengths is None else int(self.lengths[start : start + rows].sum())


@dataclass(slots=True)
class _Part:
    job: _Job
    start: int
    rows: int
    inputs: Tensors


@dataclass(slots=True)
class Run:
    """What the batcher reports after each run."""

    inputs: Tensors
    waited: float
    took: float


Outcome = Tensors | Exception


class Batcher:
    def __init__(
        self,
        scorer: Scorer,
        settings: Settings,
        on_run: Callable[[Run], None],
        on_depth: Callable[[int], None],
    ) -> None:
        self._scorer = scorer
        self._on_run, self._on_depth = on_run, on_depth
        self._patience = settings.max_queue_seconds
        # Rows can be as large as images, so the queue is bounded in bytes too.
        specs, most_bytes = scorer.manifest.inputs, 4 * settings.max_body_bytes
        self._capacity = min(settings.max_queue_rows, most_bytes // sum(s.row_bytes for s in specs))
        self._length, self._open = scorer.manifest.length, scorer.manifest.open_inputs
        self._most_places = most_bytes // (sum(s.row_bytes for s in specs if s.is_open) or 1)
        self._places = 0  # the lengths of the rows queued or running, added up
        self._queue: deque[_Job] = deque()
        self._depth = 0  # rows queued or running
        self._reported = 0
        self._scheduled = False
        self._waiting = 0  # rows not yet in a run
        self._running = 0  # runs handed to the thread
        self._slow = True  # until a run shows otherwise
        self._on_cpu = scorer.engine.device == "cpu"
        self._quick_rows = 0  # the largest run that is known to be quick
        self._run_rows = scorer.engine.run_rows
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="model")

    @property
    def backlogged(self) -> bool:
        """Whether a request may wait long enough for it to matter that its client has left."""
        return self._depth > _MOST_ROWS or (self._slow and self._running > 0)

    def submit(self, inputs: Tensors) -> asyncio.Future[Tensors]:
        """Queue checked rows. Cancelling the future withdraws those that have not run."""
        rows = count_rows(inputs)
        lengths = row_lengths(inputs, self._open) if self._length else None
        places = self._places + (0 if lengths is None else int(lengths.sum()))
        if self._depth and (self._depth + rows > self._capacity or places > self._most_places):
            raise HttpError(429, "This model's queue is full. Try again shortly.")
        loop = asyncio.get_running_loop()
        job = _Job(inputs, rows, loop.create_future(), time.monotonic(), lengths)
        self._places = places
        self._queue.append(job)
        self._depth += rows
        self._waiting += rows
        if self._waiting > self._quick_rows and self._waiting >= _WORTH_A_RUN and self._has_room():
            self._start_run()
        elif not self._scheduled:
            # The requests that were read in this turn of the loop all get here before it starts.
            self._scheduled = True
            loop.call_soon(self._end_turn)
        return job.answer

    def _has_room(self) -> bool:
        return self._running < (1 if self._slow else _RUNS_AHEAD)

    def _end_turn(self) -> None:
        self._scheduled = False
        if not self._running or (self._waiting >= _WORTH_A_RUN and self._has_room()):
            self._start_run()
        self._report_depth()

    def _start_run(self) -> None:
        parts = self._take()
        if not parts:
            return
        if not self._running and sum(part.rows for part in parts) <= self._quick_rows:
            self._finish_run(parts, *self._compute(parts))
        else:
            self._running += 1
            self._report_depth()
            self._thread.submit(self._run_in_thread, parts, asyncio.get_running_loop())

    def _run_in_thread(self, parts: list[_Part], loop: asyncio.AbstractEventLoop) -> None:
        def finish() -> None:
            self._running -= 1
            self._finish_run(parts, *results)

        results = self._compute(parts)
        loop.call_soon_threadsafe(finish)

    def _take(self) -> list[_Part]:
        """Rows for one run. What is left of a large request goes to the back, so all take turns."""
        parts: list[_Part] = []
        room, expired = self._run_rows, time.monotonic() - self._patience
        if self._length:
            jobs = [job for job in self._queue if not self._drop(job, expired)]
            waiting = [job.lengths[job.taken :] for job in jobs if job.lengths is not None]
            order, room = next_turn(waiting, self._length, _MOST_ROWS)
            self._queue = deque(jobs[index] for index in order)
        while self._queue and room:
            job = self._queue.popleft()
            if self._drop(job, expired):
                continue
            start, rows = job.taken, min(room, job.rows - job.taken)
            inputs = (
                job.inputs if rows == job.rows else take(job.inputs, slice(start, start + rows))
            )
            parts.append(_Part(job, start, rows, inputs))
            job.taken += rows
            room -= rows
            self._waiting -= rows
            if job.taken < job.rows:
                self._queue.append(job)
        return parts

    def _drop(self, job: _Job, expired: float) -> bool:
        """Give up the rest of a job if it has expired, failed or been withdrawn."""
        if not job.taken and job.queued_at < expired and not job.answer.done():
            job.answer.set_exception(HttpError(503, "The request waited too long in the queue."))
        if not job.answer.done():
            return False
        left = job.rows - job.taken
        self._depth -= left
        self._waiting -= left
        self._places -= job.places(job.taken, left)
        return True

    def _compute(self, parts: list[_Part]) -> tuple[list[Outcome], Run, float]:
        """Each part's outcome, and the processor time that they took. It never raises."""
        began, spent = time.monotonic(), time.thread_time()
        inputs: Tensors = {}
        outcomes: list[Outcome] = []
        try:
            inputs = join([part.inputs for part in parts])
            outputs, start = self._scorer.run(inputs), 0
            for part in parts:
                outcomes.append(take(outputs, slice(start, start := start + part.rows)))
        except InputError:
            # Some row is to blame. Run apart, the others get the bits that they would have had.
            outcomes = [self._compute_alone(part) for part in parts]
        except Exception as error:
            outcomes = [error] * len(parts)
        waited = began - min(part.job.queued_at for part in parts)
        return outcomes, Run(inputs, waited, time.monotonic() - began), time.thread_time() - spent

    def _compute_alone(self, part: _Part) -> Outcome:
        try:
            return self._scorer.run(part.inputs)
        except InputError as error:
            return error.shifted(part.start)
        except Exception as error:
            return error

    def _finish_run(
        self, parts: list[_Part], outcomes: list[Outcome], run: Run, spent: float
    ) -> None:
        rows = 0
        for part, outcome in zip(parts, outcomes, strict=True):
            job, rows = part.job, rows + part.rows
            self._places -= job.places(part.start, part.rows)
            if job.answer.done():
                continue
            if isinstance(outcome, Exception):
                job.answer.set_exception(outcome)
                continue
            job.outputs.append(outcome)
            if part.start + part.rows == job.rows:
                job.answer.set_result(join(job.outputs))
        self._depth -= rows
        self._learn_speed(rows, spent if self._on_cpu else run.took)
        loop = asyncio.get_running_loop()
        if self._queue and not self._scheduled:
            self._scheduled = True
            loop.call_soon(self._end_turn)
        self._report_depth()
        if run.inputs:
            loop.call_soon(self._on_run, run)  # after the answers have gone out

    def _learn_speed(self, rows: int, seconds: float) -> None:
        """Sizes follow the clock here, which is safe: no answer depends on how rows are grouped."""
        # With an open length, a count of rows says nothing of how long the next run will take.
        if seconds < _QUICK_SECONDS and self._on_cpu and not self._length:
            likely = rows * 4 if seconds < _QUICK_SECONDS / 4 else rows
            self._quick_rows = max(self._quick_rows, likely)
        else:
            self._quick_rows = min(self._quick_rows, rows - 1)
        self._slow = seconds > _RUN_SECONDS / 4
        unit = self._scorer.engine.run_rows
        if seconds > _RUN_SECONDS:
            self._run_rows = max(self._scorer.engine.fewest_rows, rows // 2)
        elif rows == self._run_rows and not self._slow:
            self._run_rows = min(2 * rows, max(unit, _MOST_ROWS))

    def _report_depth(self) -> None:
        if self._depth != self._reported:
            self._on_depth(self._depth - self._reported)
            self._reported = self._depth
