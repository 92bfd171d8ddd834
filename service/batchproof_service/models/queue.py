"""Requests that wait for a model, and which of their rows go into the next run."""

from asyncio import AbstractEventLoop
from collections import deque
from collections.abc import Callable

from batchproof.bundle.manifest import Manifest
from batchproof.serving import Settings
from batchproof.tensors import Array, Tensors, count_rows, row_lengths, take
from batchproof_service.errors import QueueFullError
from batchproof_service.models.scheduler import next_run

Outcome = Tensors | Exception


class Job:
    """Checked rows. `done` gets their outcome on `loop`, once, unless they are withdrawn."""

    __slots__ = (
        "done",
        "inputs",
        "lengths",
        "loop",
        "open",
        "outputs",
        "queued_at",
        "real",
        "request_id",
        "rows",
        "taken",
        "traffic",
    )

    def __init__(
        self,
        inputs: Tensors,
        request_id: bytes,
        loop: AbstractEventLoop,
        done: Callable[[Outcome], None],
        real: int | None = None,
        check: bool = False,
    ) -> None:
        self.inputs, self.request_id, self.loop, self.done = inputs, request_id, loop, done
        self.rows = count_rows(inputs)
        # Rows after these were made up to explain them. They are neither traffic nor decisions.
        self.real = real or self.rows
        # A check asks about the server, so its rows say nothing of what the model meets in use.
        self.traffic = 0 if check else self.real
        self.taken = 0  # rows handed to runs so far
        self.open = True  # until it has its outcome, or is withdrawn
        self.queued_at = 0.0
        self.lengths: Array | None = None  # of each row, if the model has an open length
        self.outputs: list[Tensors] = []


Part = tuple[Job, int, int]  # and the start and end of some of its rows
Finished = list[tuple[Job, Outcome]]


def real_rows(job: Job, tensors: Tensors) -> Tensors:
    return tensors if job.real == job.rows else take(tensors, slice(job.real))


class Queue:
    def __init__(self, manifest: Manifest, settings: Settings) -> None:
        self._jobs: deque[Job] = deque()
        self._patience = settings.max_queue_seconds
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
        places = self._places
        if self._length:
            job.lengths = row_lengths(job.inputs, self._open_inputs)
            places += int(job.lengths.sum())
        if self.rows and (self.rows + job.rows > self._most_rows or places > self._most_places):
            raise QueueFullError("This model's queue is full. Try again shortly.")
        job.queued_at, self.rows, self._places = now, self.rows + job.rows, places
        self._jobs.append(job)

    def take(self, room: int, now: float) -> tuple[list[Part], list[Job]]:
        """Up to `room` rows for one run, and the jobs that have waited too long to start.

        What is left of a large request goes to the back, so all take turns.
        """
        parts: list[Part] = []
        expired: list[Job] = []
        jobs, oldest = self._jobs, now - self._patience
        if self._length:
            live = [job for job in jobs if not self._drop(job, oldest, expired)]
            waiting = [job.lengths[job.taken :] for job in live if job.lengths is not None]
            order, room = next_run(waiting, self._length, room)
            jobs = self._jobs = deque(live[index] for index in order)
        while jobs and room:
            job = jobs.popleft()
            if (not job.open or job.queued_at < oldest) and self._drop(job, oldest, expired):
                continue
            start = job.taken
            self._advance(job, min(job.rows, start + room))
            parts.append((job, start, job.taken))
            room -= job.taken - start
            if job.taken < job.rows:
                jobs.append(job)
        return parts, expired

    def _drop(self, job: Job, oldest: float, expired: list[Job]) -> bool:
        if job.open and (job.taken or job.queued_at >= oldest):
            return False
        expired += [job] * job.open
        self._advance(job, job.rows)
        return True

    def _advance(self, job: Job, end: int) -> None:
        self.rows -= end - job.taken
        if job.lengths is not None:
            self._places -= int(job.lengths[job.taken : end].sum())
        job.taken = end
