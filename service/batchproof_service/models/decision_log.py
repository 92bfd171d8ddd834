"""Recording answers before they are handed out, so that none reaches a client unrecorded."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from batchproof.audit.recorder import Recorder
from batchproof.audit.recorder import RequestInfo as RequestInfo
from batchproof.audit.writer import Writer
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import Tensors
from batchproof_service.errors import UnavailableError
from batchproof_service.logs import log

# It takes some requests, their rows and their outputs.
Record = Callable[[Sequence[RequestInfo], Tensors, Tensors], None]


class DecisionLog:
    def __init__(self, folder: Path) -> None:
        self.writer = Writer(folder, log)

    @property
    def problem(self) -> str | None:
        """Why nothing can be recorded. `writer.sync` clears it once the disk works again."""
        return self.writer.problem

    def recorder(self, scorer: Scorer, log_columns: Sequence[str]) -> Record:
        recorder = Recorder(scorer, log_columns)

        def record(requests: Sequence[RequestInfo], inputs: Tensors, outputs: Tensors) -> None:
            if not self.writer.write(recorder, requests, inputs, outputs):
                raise UnavailableError("The decision log cannot be written, so no answer is given.")

        return record


def decision_log(settings: Settings) -> DecisionLog | None:
    """All the models of a process share one."""
    folder = settings.decision_log
    return _open(Path(folder).absolute(), os.getpid()) if folder else None


@cache
def _open(folder: Path, process: int) -> DecisionLog:
    return DecisionLog(folder)
