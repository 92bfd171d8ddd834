"""What the core knows of the service: its options, its type names, and how to start it."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from batchproof.errors import BatchproofError, brief

_PREFIX = re.compile(r"(/[\w.~-]+)*/?", re.ASCII)

TEXT = "BYTES"
DTYPES = {
    "BOOL": "bool",
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

# In an image file. It is above a phone's 108 million.
MOST_PIXELS = 120_000_000

_START_SECONDS = 120


def _option(default: object, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str = _option("auto", "auto, cpu, cuda or cuda:N")
    workers: int = _option(1, "serving processes, which share the cores")
    threads: int | None = _option(
        None, "threads for a model; unset, a worker's share of the cores, less one if it is exact"
    )
    max_body_bytes: int = _option(64 * 2**20, "the largest request, before and after decompression")
    max_answer_bytes: int = _option(256 * 2**20, "the largest answer")
    max_rows: int = _option(65_536, "the most rows in a request")
    max_image_pixels: int = _option(MOST_PIXELS, "the most pixels in an image file")
    max_depth: int = _option(32, "the deepest nesting of JSON")
    max_queue_rows: int = _option(131_072, "the most rows that wait for one model")
    max_queue_seconds: float = _option(10.0, "the longest that a request waits for its first run")
    poll_seconds: float = _option(1.0, "how often to look for new versions")
    access_log: bool = _option(False, "log every prediction, not only failed requests")
    root_path: str = _option("", "the path prefix that a proxy strips, such as /scoring")
    decision_log: str = _option("", "a folder in which to record every answer")
    log_column: Sequence[str] = _option((), "a key that the log keeps, though no model reads it")

    def threads_for(self, cores: int, *, whole_runs: bool) -> int:
        """Threads that share a run wait for the slowest, so they leave the event loop a core.

        Whole runs go to whichever thread is free, and lose nothing by sharing one.
        """
        share = cores // self.workers
        return self.threads or max(1, share if whole_runs else share - 1)

    def __post_init__(self) -> None:
        if isinstance(self.decision_log, os.PathLike):
            object.__setattr__(self, "decision_log", str(self.decision_log))
        for option in fields(self):
            value = getattr(self, option.name)
            if wanted := _unmet(value, option.default):
                raise BatchproofError(f"{option.name} must be {wanted}, not {brief(value)}.")
        if self.log_column and not self.decision_log:
            raise BatchproofError("--log-column is for a decision log. Add --decision-log FOLDER.")
        if not _PREFIX.fullmatch(self.root_path):
            raise BatchproofError(
                f"root_path must be a path such as /scoring, not {brief(self.root_path)}."
            )
        object.__setattr__(self, "root_path", self.root_path.rstrip("/"))


def _unmet(value: Any, default: object) -> str | None:
    """What the value should have been, if it is not that. An option's default shows its kind."""
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "True or False"
    if isinstance(default, str):
        return None if isinstance(value, str) else "text"
    if isinstance(default, tuple):
        names = isinstance(value, list | tuple) and all(isinstance(x, str) and x for x in value)
        return None if names else "a list of names"
    if value is None and default is None:
        return None
    positive = type(value) is not bool and isinstance(value, int | float) and 0 < value < math.inf
    if isinstance(default, float):
        return None if positive else "a number above 0"
    return None if positive and isinstance(value, int) else "a whole number above 0"


def api_key(given: str | None = None) -> str | None:
    """The key that requests need, if any. A secret that is not set becomes an empty one."""
    name = "BATCHPROOF_API_KEY" if given is None else "api_key"
    key = os.environ.get(name) if given is None else given
    if key is not None and not key.strip():
        raise BatchproofError(
            f"{name} is set, and empty. Give it a key or, to serve with no key, unset it."
        )
    return key and key.strip()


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
    """A server on a free loopback port, ready for requests. `flags` override ours."""
    usual = {"--host": "127.0.0.1", "--port": 0, "--drain-seconds": 0, "--workers": workers}
    given = {flag.partition("=")[0] for flag in flags}
    ours = [f"{name}={value}" for name, value in usual.items() if name not in given]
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
