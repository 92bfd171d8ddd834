"""What the routes share, and the background work that keeps it current."""

import asyncio
import logging
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from batchproof.serving import Settings
from batchproof_service.logs import log
from batchproof_service.metrics import Metrics
from batchproof_service.models.decisions import decision_log
from batchproof_service.models.periodic import PeriodicTask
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
        current = (entry.current for entry in self.repository.entries.values() if entry.current)
        return next(filter(None, map(self.why_not_answering, current)), None)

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
