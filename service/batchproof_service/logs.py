"""One JSON object a line. A log never holds a row, so it never holds a 4xx's message either."""

import logging
import sys
import time
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, ParamSpec

import msgspec

logger = logging.getLogger("batchproof")

P = ParamSpec("P")

_LINES_A_SECOND = 20


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    logger.log(level, event, extra={"fields": fields})


def log_failure(event: str, error: BaseException, **fields: Any) -> None:
    """Where a fault happened, without its message, which could quote a row."""
    where = [f"{f.filename}:{f.lineno}" for f in traceback.extract_tb(error.__traceback__)]
    log(event, logging.ERROR, type=type(error).__name__, where=where, **fields)


def guarded(work: Callable[P, None]) -> Callable[P, None]:
    """Bookkeeping whose failure is logged and stops nothing: the answers are right all the same."""

    def attempt(*arguments: P.args, **keywords: P.kwargs) -> None:
        try:
            work(*arguments, **keywords)
        except Exception as error:
            log_failure("bookkeeping failed", error)

    return attempt


def log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines())
    handler.addFilter(_FloodFilter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logger.setLevel(logging.INFO)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            line["type"] = record.exc_info[0].__name__
        return msgspec.json.encode(line).decode()


class _FloodFilter(logging.Filter):
    """Clients cause warnings, so only so many pass each second. The next one counts the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._second = self._passed = self._dropped = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if (second := int(time.monotonic())) != self._second:
            self._second, self._passed = second, 0
        self._passed += 1
        if self._passed > _LINES_A_SECOND:
            self._dropped += 1
            return False
        if self._dropped:
            record.fields = {**getattr(record, "fields", {}), "lines_dropped": self._dropped}
            self._dropped = 0
        return True
