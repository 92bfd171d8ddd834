"""The service's options. Each is a flag of `serve`, a variable, and a keyword of `create_app`."""

from dataclasses import dataclass, field
from typing import Any


def _option(default: object, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Settings:
    device: str = _option("auto", "auto, cpu, cuda or cuda:N")
    threads: int | None = _option(
        None, "threads for an exact model's run; unset, a worker's share of the cores, less one"
    )
    max_body_bytes: int = _option(64 * 2**20, "the largest request, before and after decompression")
    max_rows: int = _option(65_536, "the most rows in a request")
    max_depth: int = _option(32, "the deepest nesting of JSON")
    max_queue_rows: int = _option(131_072, "the most rows that wait for one model")
    max_queue_seconds: float = _option(10.0, "the longest that a request waits for its first run")
    poll_seconds: float = _option(1.0, "how often to look for new versions")
    access_log: bool = _option(False, "log every prediction, not only failed requests")
    root_path: str = _option("", "the path prefix that a proxy strips, such as /scoring")
