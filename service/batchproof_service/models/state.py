"""What the routes share, and the background work that keeps it current."""

import asyncio
import logging
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from batchproof.serving import Settings
from batchproof_service.logs import log, log_failure
from batchproof_service.metrics import Metrics
from batchproof_service.models.decision_log import decision_log
from batchproof_service.models.repository import Repository
from batchproof_service.models.served import ServedModel

_DRIFT_SECONDS = _SYNC_SECONDS = 1.0
# A model is stuck once a run has lasted this many times as long as a request may wait.
_STUCK_WAITS = 3


class State:
    def __init__(self, models: Path, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self._decisions = decision_log(settings)
        self.repository = Repository(models, settings, self.metrics)
        self.draining = False
        self.lost_device: str | None = None
        # Apart, so that drift is kept up while a large version loads. None refers to the state,
        # which lets it be collected.
        self._tasks = [
            PeriodicTask(self.repository.refresh, settings.poll_seconds),
            PeriodicTask(self.repository.digest_traffic, _DRIFT_SECONDS),
        ]
        if self._decisions:
            self._tasks.append(PeriodicTask(self._decisions.writer.sync, _SYNC_SECONDS))
        for task in self._tasks:
            weakref.finalize(self, task.cancel)

    def lose_device(self, reason: str) -> None:
        """Turn liveness off, so that whatever supervises the process restarts it."""
        if self.lost_device is None:
            log("device lost", logging.CRITICAL, error=reason)
        self.lost_device = reason

    def why_not_ready(self) -> str | None:
        if self.draining:
            return "The server is shutting down."
        if not self.repository.ready:
            return "A model failed to load, or there is none. See /v1/models."
        for entry in self.repository.entries.values():
            if entry.current and (reason := self.why_not_answering(entry.current)):
                return reason
        return None

    def why_not_answering(self, model: ServedModel) -> str | None:
        seconds = model.batcher.busy_seconds
        if seconds > _STUCK_WAITS * self.settings.max_queue_seconds:
            return f"A model has been in one run for {seconds:.0f} seconds."
        return self.lost_device or (self._decisions.problem if self._decisions else None)

    def start(self) -> None:
        """See that the background work runs. Any thread may call this, on every request."""
        for task in self._tasks:
            task.start()

    def stop(self) -> None:
        """End the background work, and wait for what it is in the middle of."""
        for task in self._tasks:
            task.stop()
        if self._decisions:
            self._decisions.writer.close()

    @asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        self.start()
        try:
            yield
        finally:
            await asyncio.to_thread(self.stop)


class PeriodicTask:
    """Work that is repeated on a thread of its own, whatever event loops come and go."""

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
