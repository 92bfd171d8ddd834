"""Several serving processes on one socket."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from batchproof.errors import BatchproofError
from batchproof.serving import Settings
from batchproof_service.logs import log, log_to_stderr
from batchproof_service.metrics import SHARED_FOLDER
from batchproof_service.models.backoff import Backoff
from batchproof_service.process.server import run_server

_CANNOT_START = 2
_RESTART_SECONDS = 0.5, 30.0
# A worker that lived this long is replaced as promptly as the first.
_SETTLED_SECONDS = 60


def run_workers(
    listener: socket.socket, models: Path, settings: Settings, drain_seconds: int, count: int
) -> None:
    """Keep `count` workers running until a signal says to stop.

    It is an error if one of the first cannot start, or if a later one cannot and no other is left.
    """
    log_to_stderr()
    stopping: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: stopping.append(received))

    def start() -> BaseProcess:
        # Spawned, not forked: neither CUDA nor onnxruntime's threads survive a fork.
        arguments = listener, models, settings, drain_seconds, os.getpid()
        process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        process.start()
        return process

    with tempfile.TemporaryDirectory(prefix="batchproof-") as shared:
        os.environ[SHARED_FOLDER] = shared
        workers = [_Worker(start, shared) for _ in range(count)]
        try:
            while not stopping:
                for worker in workers:
                    worker.restart_if_dead(time.monotonic())
                if all(worker.refused for worker in workers) or any(
                    worker.refused and worker.starts == 1 for worker in workers
                ):
                    raise BatchproofError("A worker could not start. The line above says why.")
                wait(
                    [worker.process.sentinel for worker in workers if worker.process], timeout=0.05
                )
        finally:
            listener.close()
            processes = [worker.process for worker in workers if worker.process]
            for process in processes:
                process.terminate()
            for process in processes:
                process.join()


class _Worker:
    """A serving process, which is started again whenever it ends."""

    def __init__(self, start: Callable[[], BaseProcess], shared: str) -> None:
        self._start, self._shared = start, shared
        self._backoff = Backoff(*_RESTART_SECONDS)
        self._since = time.monotonic()
        self.process: BaseProcess | None = start()
        self.starts = 1
        self.refused = False  # whether its last process could not start

    def restart_if_dead(self, now: float) -> None:
        if self.process is None:
            if self._backoff.due(now):
                self._restart(now)
        elif (code := self.process.exitcode) is not None:
            log("worker died", logging.ERROR, pid=self.process.pid, exit_code=code)
            mark_process_dead(self.process.pid, self._shared)  # type: ignore[no-untyped-call]
            self.process, self.refused = None, code == _CANNOT_START
            if now - self._since > _SETTLED_SECONDS:
                self._backoff.reset()
            self._backoff.failed(now)

    def _restart(self, now: float) -> None:
        self.starts += 1
        try:
            self.process, self.refused, self._since = self._start(), False, now
        except OSError as error:  # The system is short of memory, processes or descriptors.
            log("cannot start", logging.ERROR, error=error.strerror)
            self.refused = True
            self._backoff.failed(now)


def _work(
    listener: socket.socket, models: Path, settings: Settings, drain_seconds: int, parent: int
) -> None:
    try:
        run_server(listener, models, settings, drain_seconds, parent)
    except BatchproofError as error:
        log("cannot start", logging.ERROR, error=str(error))
        sys.exit(_CANNOT_START)
