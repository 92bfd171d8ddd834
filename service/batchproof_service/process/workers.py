"""Several serving processes on one socket."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from prometheus_client.multiprocess import mark_process_dead

from batchproof.errors import BatchproofError
from batchproof.serving.settings import Settings
from batchproof_service.logs import log, log_to_stderr
from batchproof_service.metrics import SHARED_FOLDER
from batchproof_service.process.server import run_server

_CANNOT_START = 2


def run_workers(
    listener: socket.socket, models: Path, settings: Settings, drain_seconds: int, count: int
) -> None:
    """Keep `count` workers running until a signal says to stop, or one of them cannot start."""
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
        workers = [start() for _ in range(count)]
        try:
            while not stopping:
                wait([worker.sentinel for worker in workers], timeout=0.05)
                for index, worker in enumerate(workers):
                    if worker.exitcode == _CANNOT_START:
                        raise BatchproofError("A worker could not start. The line above says why.")
                    if worker.exitcode is not None and not stopping:
                        log("worker died", logging.ERROR, pid=worker.pid, exit_code=worker.exitcode)
                        mark_process_dead(worker.pid, shared)  # type: ignore[no-untyped-call]
                        time.sleep(0.5)
                        workers[index] = start()
        finally:
            listener.close()
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.join()


def _work(
    listener: socket.socket, models: Path, settings: Settings, drain_seconds: int, parent: int
) -> None:
    try:
        run_server(listener, models, settings, drain_seconds, parent)
    except BatchproofError as error:
        log("cannot start", logging.ERROR, error=str(error))
        sys.exit(_CANNOT_START)
