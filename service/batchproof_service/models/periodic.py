"""Work that is repeated on a thread of its own, whatever event loops come and go."""

import threading
from collections.abc import Callable

from batchproof_service.logs import log_failure


class PeriodicTask:
    def __init__(self, work: Callable[[], None], seconds: float) -> None:
        self._work, self._seconds = work, min(seconds, threading.TIMEOUT_MAX)
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Does nothing if it runs already. After a fork it does not, and is started again."""
        if self._runs():
            return
        with self._lock:
            if not self._runs():
                self._cancelled.clear()
                self._thread = threading.Thread(
                    target=self._repeat, name=self._work.__name__, daemon=True
                )
                self._thread.start()

    def cancel(self) -> None:
        """Let the thread end, without waiting for it."""
        self._cancelled.set()

    def stop(self) -> None:
        with self._lock:
            self.cancel()
            if self._thread and self._runs():
                self._thread.join()

    def _runs(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _repeat(self) -> None:
        failing = False
        while not self._cancelled.wait(self._seconds):
            try:
                self._work()
                failing = False
            except Exception as error:  # Serving goes on with what it has, and this is tried again.
                if not failing:
                    log_failure("background work failed", error, work=self._work.__name__)
                failing = True
