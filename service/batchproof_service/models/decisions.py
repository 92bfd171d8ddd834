"""Recording answers before they are handed out, so that none reaches a client unrecorded."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from batchproof.audit.writer import Asked as Asked
from batchproof.audit.writer import Recorder, Writer
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import Tensors, join
from batchproof_service.errors import UnavailableError
from batchproof_service.logs import log
from batchproof_service.models.queue import Finished, real_rows

# It takes some requests, their rows and their outputs.
Record = Callable[[Sequence[Asked], Tensors, Tensors], None]


class DecisionLog:
    def __init__(self, folder: Path) -> None:
        self.writer = Writer(folder, log)

    @property
    def problem(self) -> str | None:
        """Why nothing can be recorded. `writer.sync` clears it once the disk works again."""
        return self.writer.problem

    def recorder(self, scorer: Scorer) -> Record:
        recorder = Recorder(scorer)

        def record(asked: Sequence[Asked], inputs: Tensors, outputs: Tensors) -> None:
            if not self.writer.write(recorder, asked, inputs, outputs):
                raise UnavailableError("The decision log cannot be written, so no answer is given.")

        return record

    def record(self, record: Record, finished: Finished) -> Finished:
        """The same outcomes or, if they cannot be written, a refusal in place of each answer."""
        done = [(job, o) for job, o in finished if job.open and not isinstance(o, Exception)]
        try:
            if done:
                record(
                    [Asked(j.request_id.decode(), j.real, check=not j.traffic) for j, _ in done],
                    join([real_rows(job, job.inputs) for job, _ in done]),
                    join([real_rows(job, outputs) for job, outputs in done]),
                )
        except UnavailableError as refusal:
            return [(job, o if isinstance(o, Exception) else refusal) for job, o in finished]
        return finished


def decision_log(settings: Settings) -> DecisionLog | None:
    """All the models of a process share one."""
    folder = settings.decision_log
    return _open(Path(folder).absolute(), os.getpid()) if folder else None


@cache
def _open(folder: Path, process: int) -> DecisionLog:
    return DecisionLog(folder)
