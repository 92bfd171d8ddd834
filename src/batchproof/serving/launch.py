"""Starting `batchproof serve` as a child process, for the demo, the tests and the benchmarks."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchproof.errors import BatchproofError

_START_SECONDS = 120


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    log: Path

    def events(self, name: str) -> list[dict[str, Any]]:
        """The whole lines of the log that are about one event."""
        lines = self.log.read_text(encoding="utf-8").split("\n")[:-1]
        return [
            event
            for line in lines
            if line.startswith("{") and (event := json.loads(line))["event"] == name
        ]

    @property
    def url(self) -> str:
        return str(self.events("serving")[0]["url"])


@contextmanager
def launch(
    models: Path, *flags: str, workers: int = 1, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """A server on a free loopback port, ready for requests. Later `flags` override ours."""
    ours = ["--host=127.0.0.1", "--port=0", "--drain-seconds=0", f"--workers={workers}"]
    command = [sys.executable, "-m", "batchproof", "serve", str(models), *ours, *flags]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("wb") as file, subprocess.Popen(command, stderr=file, env=env) as process:
            server, deadline = Server(process, log), time.monotonic() + _START_SECONDS
            try:
                while len(server.events("serving")) < workers:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise BatchproofError(
                            f"The server did not start: {log.read_text().strip()}"
                        )
                    time.sleep(0.02)
                yield server
            finally:
                process.terminate()
