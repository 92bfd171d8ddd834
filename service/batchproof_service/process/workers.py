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
        posts = [_Post(start, shared) for _ in range(count)]
        try:
            while not stopping:
                for post in posts:
                    post.tend(time.monotonic())
                if all(post.refused for post in posts) or any(
                    post.refused and post.starts == 1 for post in posts
                ):
                    raise BatchproofError("A worker could not start. The line above says why.")
                wait([post.worker.sentinel for post in posts if post.worker], timeout=0.05)
        finally:
            listener.close()
            workers = [post.worker for post in posts if post.worker]
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.join()


class _Post:
    """One worker's place, which is filled again whenever the worker ends."""

    def __init__(self, start: Callable[[], BaseProcess], shared: str) -> None:
        self._start, self._shared = start, shared
        self._backoff = Backoff(*_RESTART_SECONDS)
        self._since = time.monotonic()
        self.worker: BaseProcess | None = start()
        self.starts = 1
        self.refused = False  # whether it is empty because its last worker could not start

    def tend(self, now: float) -> None:
        if self.worker is None:
            if self._backoff.due(now):
                self._fill(now)
        elif (code := self.worker.exitcode) is not None:
            log("worker died", logging.ERROR, pid=self.worker.pid, exit_code=code)
            mark_process_dead(self.worker.pid, self._shared)  # type: ignore[no-untyped-call]
            self.worker, self.refused = None, code == _CANNOT_START
            if now - self._since > _SETTLED_SECONDS:
                self._backoff.reset()
            self._backoff.failed(now)

    def _fill(self, now: float) -> None:
        self.starts += 1
        try:
            self.worker, self.refused, self._since = self._start(), False, now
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
