"""One process that serves: its socket and event loop, and a graceful shutdown."""

import asyncio
import dataclasses
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from batchproof.errors import BatchproofError
from batchproof.serving import Settings
from batchproof_service.http.app import create_app
from batchproof_service.http.connection import Front
from batchproof_service.logs import log, log_to_stderr

_FINISH_SECONDS = 60
_BACKLOG = 2048  # connections that wait to be accepted
_SWEEP_SECONDS, _POLL_SECONDS = 1.0, 0.05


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
    server = _Server(Front(app.service), drain_seconds, parent)
    with server.handling_signals(), asyncio.Runner(loop_factory=_new_loop) as runner:
        runner.run(server.serve(listener))
    log("stopped")


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


class _Server:
    def __init__(self, front: Front, drain_seconds: int, parent: int | None) -> None:
        self._front, self._state = front, front.service.state
        self._drain_seconds, self._parent = drain_seconds, parent
        self._hurried = False  # by a second Ctrl-C

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        before = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        """A worker gets a Ctrl-C twice, from the terminal and from its parent: that is no hurry."""
        if self._state.draining and number == signal.SIGINT and self._parent is None:
            self._hurried = True
        self._state.draining = True

    async def serve(self, listener: socket.socket) -> None:
        async with self._state.running(None):
            loop = asyncio.get_running_loop()
            accepting = await loop.create_server(self._front, sock=listener, backlog=_BACKLOG)
            _tune_interpreter()
            log("serving", url=_url_of(listener), pid=os.getpid())
            while not self._should_stop():
                await self._wait(_SWEEP_SECONDS, self._should_stop)
                self._front.sweep()

            # Serve on while load balancers notice, stop listening, and finish what was accepted.
            await self._wait(self._drain_seconds, lambda: False)
            accepting.close()
            await self._wait(_FINISH_SECONDS, self._close_finished)
            self._front.abort()

    def _should_stop(self) -> bool:
        orphaned = self._parent is not None and os.getppid() != self._parent
        return self._state.draining or orphaned

    def _close_finished(self) -> bool:
        """Returns whether no connection is left."""
        self._front.sweep(stopping=True)
        return not self._front.connections

    async def _wait(self, seconds: float, over: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not (over() or self._hurried) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)


def _tune_interpreter() -> None:
    # What exists by now lives as long as the process. Frozen, no collection walks through it.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
    # A model's thread needs the interpreter only to start and end a run. By default it would
    # wait 5 ms for each while the event loop is busy.
    sys.setswitchinterval(0.0001)


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
