"""Whole runs made side by side. Each keeps to one thread, so its sums keep their order."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from batchproof.tensors import Tensors

T = TypeVar("T")

# A quicker run is spent mostly in the interpreter, which threads would only fight over.
_WORTH_A_THREAD = 0.0002


class ParallelRuns:
    """The caller's thread is one of `count`. Callers that overlap share the others, the helpers."""

    def __init__(self, count: int) -> None:
        self._helpers = count - 1
        self._pool = ThreadPoolExecutor(count - 1, "run") if count > 1 else None
        # Whether the last runs were too quick for a thread. No bit depends on it.
        self._quick = False

    def map(self, run: Callable[[T], Tensors], parts: Sequence[T]) -> list[Tensors]:
        if self._pool is None or len(parts) == 1:
            return [run(part) for part in parts]
        waiting = deque(enumerate(parts))
        outputs: dict[int, Tensors] = {}

        def work() -> int:
            """Take runs until none is left, and count them."""
            made = 0
            while True:
                try:
                    index, part = waiting.popleft()
                except IndexError:
                    return made
                try:
                    outputs[index] = run(part)
                except BaseException:
                    waiting.clear()
                    raise
                made += 1

        wanted = 0 if self._quick else min(self._helpers, len(parts) - 1)
        helpers = []
        with suppress(RuntimeError):  # If no thread can start, the caller makes the runs itself.
            for _ in range(wanted):
                helpers.append(self._pool.submit(work))
        began = time.thread_time()
        if made := work():
            self._quick = time.thread_time() - began < made * _WORTH_A_THREAD
        for helper in helpers:
            if not helper.cancel():  # A thread that is still busy elsewhere is not waited for.
                helper.result()
        return [outputs.pop(index) for index in range(len(parts))]
