"""A model's versions and promotions, for people."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from batchproof.bundle.folder import survey, version_hashes
from batchproof.bundle.history import History, Written
from batchproof.terminal import aligned

_HASH_DIGITS = 12


def timeline_lines(model: Path) -> list[str]:
    history, hashes = survey(model), version_hashes(model)
    if not history.written:
        return []
    rows = [("Version", "Hash", "Written (UTC)", "State", "Promoted (UTC)")]
    for record in sorted(history.written, key=lambda record: int(record.version)):
        times = [_time(p.time) for p in history.promotions if p.version == record.version]
        written = _time(record.time) + " (file date)" * record.found
        short = (record.hash or "")[:_HASH_DIGITS]
        state = _state(record, history, hashes)
        rows.append((record.version, short, written, state, ", ".join(times)))
    return ["Versions:", *aligned(rows)]


def _state(record: Written, history: History, hashes: Mapping[str, str | None]) -> str:
    number = record.version
    if number not in hashes:
        return "missing"
    if hashes[number] is None:
        return "unreadable"
    if record.hash not in (None, hashes[number]):
        return "replaced"
    if history.promoted is None:
        return "newest" if number == [*hashes][-1] else ""
    if history.promoted.version == number:
        return "promoted"
    return "waiting" if history.waits(number) else ""


def _time(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
