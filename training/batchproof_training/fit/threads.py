"""How many threads BLAS gets. No result depends on it, so it is chosen by the clock."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import ThreadpoolController

from batchproof.runtime.session import usable_cores


class Threads:
    """Gives each epoch every core or one, whichever was quicker when it was last tried.

    BLAS's threads wait for each other in every product, so on a busy machine they are far slower
    than one thread alone.
    """

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        allowed = max((pool["num_threads"] for pool in self._blas.info()), default=1)
        # BLAS counts the host's cores, of which a container may have been given few.
        self._seconds = dict.fromkeys([1, min(allowed, usable_cores())], 0.0)

    @contextmanager
    def epoch(self) -> Iterator[None]:
        count, began = min(self._seconds, key=self._seconds.__getitem__), time.perf_counter()
        with self._blas.limit(limits=count):
            yield
        self._seconds[count] = time.perf_counter() - began
