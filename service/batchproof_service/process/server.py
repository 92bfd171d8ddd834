"""One process that serves: uvicorn on a socket, and a clean way down."""

import asyncio
import dataclasses
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn

from batchproof.errors import BatchproofError
from batchproof.serving import Settings
from batchproof_service.http.app import create_app
from batchproof_service.http.connection import Front
from batchproof_service.logs import log, log_to_stderr

_FINISH_SECONDS = 60


def bind(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet, so clients are refused until the models have loaded."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise BatchproofError(
            f"Cannot listen on {host}:{port}: {reason}. Try another --host or --port."
        ) from error
    return listener


def run_server(
    listener: socket.socket,
    models: Path,
    settings: Settings,
    drain_seconds: int,
    parent: int | None = None,
) -> None:
    """Serve until a signal says to stop or, for a worker, until its `parent` process has gone."""
    log_to_stderr()
    app = create_app(models, **dataclasses.asdict(settings))
    front = Front(app.service)
    config = uvicorn.Config(
        app,
        http=front,  # type: ignore[arg-type]  # It only calls this, as it would a class.
        ws="none",
        lifespan="on",
        log_config=None,
    )
    _Server(config, front, drain_seconds, parent).run([listener])
    log("stopped")


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, front: Front, drain_seconds: int, parent: int | None
    ) -> None:
        super().__init__(config)
        self._front, self._drain_seconds, self._parent = front, drain_seconds, parent

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # What exists by now lives as long as the process. Frozen, no collection walks through it.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        # A model's thread needs the interpreter only to start and end a run. By default it would
        # wait 5 ms for each while the event loop is busy.
        sys.setswitchinterval(0.0001)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            log(
                "serving",
                url=f"http://{f'[{host}]' if ':' in host else host}:{port}",
                pid=os.getpid(),
            )

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._front.sweep()
        orphaned = self._parent is not None and os.getppid() != self._parent
        return await super().on_tick(counter) or orphaned

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Serve on while load balancers notice, stop listening, and finish what was accepted."""
        await self._wait(self._drain_seconds, lambda: False)
        for server in self.servers:
            server.close()

        def finished() -> bool:
            self._front.sweep(stopping=True)
            return not self._front.connections

        await self._wait(_FINISH_SECONDS, finished)
        self._front.abort()
        await super().shutdown(sockets)

    async def _wait(self, seconds: float, over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not (over() or self.force_exit) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: an orderly stop exits with 0."""
        self.force_exit = self.should_exit and sig == signal.SIGINT and self._parent is None
        self._front.service.state.draining = self.should_exit = True
