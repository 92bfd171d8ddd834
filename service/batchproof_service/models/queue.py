"""Jobs that wait for a model, and which of their rows go into the next run."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.manifest import Length, Manifest
from batchproof.runtime.padding import fixed_width
from batchproof.schema.answers import Answer
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import Array, Tensors, row_lengths
from batchproof_service.errors import QueueFullError
from batchproof_service.models.decision_log import RequestInfo


class Run(msgspec.Struct):
    """Scored rows, which several requests may share."""

    inputs: Tensors
    outputs: Tensors
    # Each is made for the first request or count that needs it.
    _doubts: dict[int, Answer] | None = None
    _answers: list[Answer] | None = None

    def doubts(self, scorer: Scorer) -> dict[int, Answer]:
        if self._doubts is None:
            self._doubts = scorer.schema.doubts(self.inputs)
        return self._doubts

    def answers(self, scorer: Scorer) -> list[Answer]:
        if self._answers is None:
            self._answers = scorer.answers(self.inputs, self.outputs, self.doubts(scorer))
        return self._answers


Outcome = tuple[Run, int] | Exception  # The number is the job's first row in the run.


class Job(msgspec.Struct, eq=False):
    """The checked rows of one request, or of several small ones.

    `done` gets the outcome on `loop`, once, unless every request has been withdrawn by then.
    """

    requests: list[RequestInfo]
    inputs: Tensors
    rows: int
    loop: Any = None
    done: Any = None
    open: bool = True  # whether the outcome is still awaited
    withdrawn: int = 0
    queued_at: float = 0.0
    taken: int = 0  # rows handed to runs so far
    lengths: Array | None = None  # of each row, if the model has an open length
    outputs: list[Tensors] = []  # of the runs so far, if it takes several

    def withdraw_one(self) -> None:
        """The client of one of the requests has gone."""
        self.withdrawn += 1
        if self.withdrawn == len(self.requests):
            self.open = False


Part = tuple[Job, int, int]  # and the start and end of some of its rows


class Queue:
    def __init__(self, manifest: Manifest, settings: Settings) -> None:
        self._jobs: deque[Job] = deque()
        self._most_seconds = settings.max_queue_seconds
        self._length, self._open_inputs = manifest.length, manifest.open_inputs
        # Rows can be as large as images, so the queue is bounded in bytes too.
        specs, most_bytes = manifest.inputs, 4 * settings.max_body_bytes
        self._most_rows = min(
            settings.max_queue_rows, most_bytes // sum(s.row_bytes for s in specs)
        )
        self._most_places = most_bytes // (sum(s.row_bytes for s in specs if s.is_open) or 1)
        self._places = 0  # the lengths of the waiting rows, added up
        self.rows = 0  # that are waiting

    def put(self, job: Job, now: float) -> None:
        """An empty queue takes any one request, however large."""
        rows, places = self.rows + job.rows, self._places
        if self._length:
            job.lengths = row_lengths(job.inputs, self._open_inputs)
            places += int(job.lengths.sum())
        too_many = rows > self._most_rows or places > self._most_places
        if too_many and (self.rows or len(job.requests) > 1):
            raise QueueFullError("This model's queue is full. Try again shortly.")
        job.queued_at, self.rows, self._places = now, rows, places
        self._jobs.append(job)

    def take(self, room: int, now: float) -> tuple[list[Part], list[Job]]:
        """About `room` rows for one run, and the jobs that have waited too long to start.

        What is left of a large request goes to the back, so all take turns. A job of several
        requests is never cut, so if it fails, none of its rows has been counted yet.
        """
        parts: list[Part] = []
        expired: list[Job] = []
        jobs, oldest = self._jobs, now - self._most_seconds
        if self._length:
            live = [job for job in jobs if not self._drop(job, oldest, expired)]
            waiting = [job.lengths[job.taken :] for job in live if job.lengths is not None]
            order, room = next_run(waiting, self._length, room)
            jobs = self._jobs = deque(live[index] for index in order)
        while jobs and room > 0:
            job = jobs.popleft()
            if self._drop(job, oldest, expired):
                continue
            start, end = job.taken, job.rows
            if end > start + room and len(job.requests) == 1:
                end = start + room
                jobs.append(job)
            self._advance(job, end)
            parts.append((job, start, end))
            room -= end - start
        return parts, expired

    def _drop(self, job: Job, oldest: float, expired: list[Job]) -> bool:
        """Whether the job was withdrawn or has expired. If so, its rows no longer count."""
        if job.open and (job.taken or job.queued_at >= oldest):
            return False
        if job.open:
            expired.append(job)
        self._advance(job, job.rows)
        return True

    def _advance(self, job: Job, end: int) -> None:
        self.rows -= end - job.taken
        if job.lengths is not None:
            self._places -= int(job.lengths[job.taken : end].sum())
        job.taken = end


def next_run(waiting: Sequence[Array], length: Length, most_rows: int) -> tuple[list[int], int]:
    """For rows that differ in length: a new order for the queue, and how many rows to take.

    `waiting` has the lengths of each request's rows. The first request is joined by those of its
    width, up to a run's places. The rest of that width go to the back, so widths take turns, and
    many long rows hold a short one up for one run only.
    """
    widths = [fixed_width(int(sizes[0]), length) for sizes in waiting]
    chosen, other_widths, later = [], [], []
    rows, places, full = 0, length.run_places, False
    for index, sizes in enumerate(waiting):
        if widths[index] != widths[0]:
            other_widths.append(index)
            continue
        if full:
            later.append(index)
            continue
        needed = np.cumsum(sizes[: most_rows - rows])
        fit = int(np.searchsorted(needed, places, side="right"))
        if not rows:
            fit = max(fit, 1)  # A run has at least one row, however long.
        full = fit < len(sizes)
        if fit:
            chosen.append(index)
            rows, places = rows + fit, places - int(needed[fit - 1])
        else:
            later.append(index)
    return [*chosen, *other_widths, *later], rows
