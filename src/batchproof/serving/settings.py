"""The service's options. Each is a flag of `serve`, a variable, and a keyword of `create_app`."""

import math
import re
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any

from batchproof.errors import BatchproofError, brief

_PREFIX = re.compile(r"(/[\w.~-]+)*/?", re.ASCII)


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
    max_rows: int = _option(65_536, "the most rows in a request")
    max_depth: int = _option(32, "the deepest nesting of JSON")
    max_queue_rows: int = _option(131_072, "the most rows that wait for one model")
    max_queue_seconds: float = _option(10.0, "the longest that a request waits for its first run")
    poll_seconds: float = _option(1.0, "how often to look for new versions")
    access_log: bool = _option(False, "log every prediction, not only failed requests")
    root_path: str = _option("", "the path prefix that a proxy strips, such as /scoring")
    decision_log: str = _option("", "a folder in which to record every answer")

    def threads_for(self, arithmetic: str, cores: int) -> int:
        """An exact run waits for its slowest thread, so it leaves the event loop a core.

        float32 runs go to whichever thread is free, and lose nothing by sharing one.
        """
        share = cores // self.workers
        return self.threads or max(1, share - 1 if arithmetic == "exact" else share)

    def __post_init__(self) -> None:
        if isinstance(self.decision_log, PathLike):
            object.__setattr__(self, "decision_log", str(self.decision_log))
        for option in fields(self):
            value = getattr(self, option.name)
            if wanted := _unmet(value, option.default):
                raise BatchproofError(f"{option.name} must be {wanted}, not {brief(value)}.")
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
    if value is None and default is None:
        return None
    positive = type(value) is not bool and isinstance(value, int | float) and 0 < value < math.inf
    if isinstance(default, float):
        return None if positive else "a number above 0"
    return None if positive and isinstance(value, int) else "a whole number above 0"
