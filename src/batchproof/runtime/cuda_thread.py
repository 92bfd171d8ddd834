"""The one thread that captures, runs and frees models on every card.

onnxruntime keeps a captured graph with the thread that captured it, and freeing memory on any other
thread spoils a capture in progress.
"""

import atexit
import ctypes
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

from batchproof.runtime.devices import RUNTIME

T = TypeVar("T")

# Not an executor: a finaliser may post while its own thread holds the executor's lock.
_JOBS: SimpleQueue[tuple[int | None, Callable[[], Any], Future[Any]]] = SimpleQueue()


def call(card: int, job: Callable[[], T]) -> T:
    return post(card, job).result()


def post(card: int | None, job: Callable[[], T]) -> Future[T]:
    """Queue a job behind the others. Safe in a finaliser."""
    future: Future[T] = Future()
    _JOBS.put((card, job, future))
    return future


@cache
def start() -> None:
    runtime = ctypes.CDLL(RUNTIME)
    threading.Thread(target=_work, args=(runtime,), name="cuda", daemon=True).start()
    atexit.register(_drain, os.getpid())


@contextmanager
def releasing_frames() -> Iterator[None]:
    """Keep an error's traceback from carrying a session to whichever thread drops it."""
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _work(runtime: ctypes.CDLL) -> None:
    while True:
        _do(runtime, *_JOBS.get())


def _do(runtime: ctypes.CDLL, card: int | None, job: Callable[[], T], future: Future[T]) -> None:
    try:
        # A replay selects no card, and waits for its inputs on whichever was selected last.
        if card is not None and (status := runtime.cudaSetDevice(card)):
            raise RuntimeError(f"CUDA failure {status}: cannot select GPU {card}")
        with releasing_frames():
            future.set_result(job())
    except Exception as error:
        future.set_exception(error)


def _drain(owner: int) -> None:
    """The interpreter must not stop the thread inside onnxruntime. A forked child has none."""
    if os.getpid() == owner:
        post(None, lambda: None).result()
