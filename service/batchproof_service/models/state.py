"""What the routes share, and the background work that keeps it current."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from batchproof.serving.settings import Settings
from batchproof_service.logs import log, log_failure
from batchproof_service.metrics import Metrics
from batchproof_service.models.repository import Repository

_DRIFT_SECONDS = 1.0


class State:
    def __init__(self, models: Path, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.repository = Repository(models, settings, self.metrics)
        self.draining = False
        self.lost_device: str | None = None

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
        return self.lost_device

    @asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(_every(self.settings.poll_seconds, self.repository.refresh)),
            asyncio.create_task(_every(_DRIFT_SECONDS, self._digest_traffic)),
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def _digest_traffic(self) -> None:
        for model in self.repository.loaded():
            model.monitor.digest()


async def _every(seconds: float, work: Callable[[], None]) -> None:
    failing = False
    while True:
        await asyncio.sleep(seconds)
        try:
            await asyncio.to_thread(work)
            failing = False
        except Exception as error:  # Serving goes on with what it has, and this is tried again.
            if not failing:
                log_failure("background work failed", error, work=work.__name__)
            failing = True
