"""Recording answers before they are handed out, so that none reaches a client unrecorded."""

import logging
import os
from functools import cache
from pathlib import Path

from batchproof.audit.log import Writer
from batchproof.bundle.folder import Bundle
from batchproof.serving import Settings
from batchproof_service.errors import UnavailableError
from batchproof_service.logs import log
from batchproof_service.models.queue import Finished, real_rows


class DecisionLog:
    def __init__(self, folder: Path) -> None:
        self.writer = Writer(folder)
        self._failing = False

    def record(self, bundle: Bundle, finished: Finished) -> Finished:
        """The same outcomes or, if they cannot be written, a refusal in place of each answer."""
        decisions = [
            (job.request_id.decode(), real_rows(job, job.inputs), real_rows(job, outputs))
            for job, outputs in finished
            if job.open and not isinstance(outputs, Exception)
        ]
        if not decisions:
            return finished
        try:
            self.writer.write(bundle, decisions)
        except (OSError, MemoryError) as error:
            if not self._failing:
                log(
                    "decision log failed", logging.ERROR, error=getattr(error, "strerror", "memory")
                )
            self._failing = True
            refusal = UnavailableError("The decision log cannot be written, so no answer is given.")
            return [(job, o if isinstance(o, Exception) else refusal) for job, o in finished]
        if self._failing:
            log("decision log resumed")
            self._failing = False
        return finished


def decision_log(settings: Settings) -> DecisionLog | None:
    """All the models of a process share one."""
    folder = settings.decision_log
    return _open(Path(folder).absolute(), os.getpid()) if folder else None


@cache
def _open(folder: Path, process: int) -> DecisionLog:
    return DecisionLog(folder)
