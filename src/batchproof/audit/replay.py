"""Checking that a decision log is whole, and that its decisions come out the same again."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from batchproof.audit.challenge import Challenge, Challenger, find_challengers
from batchproof.audit.reader import EXAMPLES, Integrity, Log
from batchproof.audit.record import Record
from batchproof.audit.recorded import Models, Recorded, rerun
from batchproof.errors import BatchproofError, brief
from batchproof.explain.explainer import EXPLAINED, REASONS
from batchproof.schema.answers import Answer
from batchproof.tensors import changed_rows

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Decision:
    record: Record
    row: Any  # as it was sent or, if it came as tensors, by column
    then: Answer
    now: Answer
    difference: str | None
    challenger: Answer | str | None  # its answer, or why it has none


@dataclass
class Replay:
    """What a replay found. A decision is counted in one of `same`, `different` and `skipped`."""

    log: Integrity
    same: int = 0
    different: int = 0
    differences: list[str] = field(default_factory=list)  # the first of them
    skipped: Counter[str] = field(default_factory=Counter)  # by why they were not replayed
    checks: int = 0  # how many of `same` and `different` their callers marked as checks
    challenges: list[Challenge] | None = None  # one for each model that has the challenger
    decisions: list[Decision] = field(default_factory=list)  # those of one id

    @property
    def status(self) -> int:
        """The command's: 1 if something differs, 2 if something could not be checked, else 0."""
        if self.different or self.log.breaks:
            return 1
        unchallenged = self.challenges == [] or not all(c.conclusive for c in self.challenges or ())
        return 2 if self.skipped or unchallenged else self.log.status


def replay(
    log: _Path,
    models: _Path,
    *,
    id: str | int | None = None,
    against: str | int | None = None,
    heads: _Path | Sequence[_Path] | None = None,
    device: str = "auto",
) -> Replay:
    """Check a decision log's chain, and run each of its decisions again.

    `id` keeps to the decisions of one row or request, and returns them. `against` names a
    challenger, as VERSION or NAME/VERSION. `heads` is the server's own log, or a list of several.
    """
    versions = Models(Path(models), device)
    server_logs = [heads] if isinstance(heads, str | os.PathLike) else heads or ()
    records = Log(Path(log), [Path(path) for path in server_logs])
    chosen = (r for r in records if id is None or str(id) in (r.id, r.request_id))
    bundles = {} if against is None else find_challengers(str(against), versions)
    challenger = cache(lambda name: Challenger(bundles[name], device))
    found, challenges = Replay(records.integrity), dict[str, Challenge]()
    for batch in rerun(chosen, versions, found.skipped):
        differences, others = _differences(batch), []
        _count(batch, differences, found)
        name, is_check = batch.records[0].model, batch.records[0].check
        if name in bundles and (id is not None or not is_check):
            others = challenger(name).answer(batch)
            challenges[name] = challenger(name).found
        if id is not None:
            found.decisions += _decisions(batch, differences, others)
    found.challenges = None if against is None else list(challenges.values())
    if id is not None and not (found.decisions or found.skipped or found.log.status):
        raise BatchproofError(f"The log has no row and no request with the id {brief(str(id))}.")
    found.decisions.sort(key=lambda decision: decision.record.time)
    return found


def describe(record: Record) -> str:
    row = f"row {record.row}" + (f" (id {record.id})" if record.row_id is not None else "")
    return f"request {record.request_id}, {row}, {record.model} version {record.version}"


def _differences(batch: Recorded) -> dict[int, str]:
    """What does not come out as it was recorded, by row."""
    found = {}
    for row, (record, now) in enumerate(zip(batch.records, batch.explained, strict=False)):
        then = msgspec.json.encode((record.reasons, record.explained))
        if then != msgspec.json.encode((now[REASONS], now[EXPLAINED])):
            found[row] = "The reasons differ."
    for row in changed_rows(batch.then, batch.now).nonzero()[0].tolist():
        found[row] = "The bits differ."
    if batch.scorer.manifest.arithmetic == "float32":
        for row in found:
            where = batch.records[row].runtime or "the machine that served them"
            found[row] += f" In float32 they hold only with {where}."
    return found


def _count(batch: Recorded, differences: dict[int, str], found: Replay) -> None:
    found.same += len(batch.records) - len(differences)
    found.different += len(differences)
    found.checks += sum(record.check for record in batch.records)
    for row in sorted(differences)[: EXAMPLES - len(found.differences)]:
        found.differences.append(f"{describe(batch.records[row])}. {differences[row]}")


def _decisions(
    batch: Recorded, differences: dict[int, str], others: list[Answer | str]
) -> Iterator[Decision]:
    rows = batch.sent or batch.scorer.schema.decode(batch.inputs)
    again = batch.explained or batch.scorer.answers(batch.inputs, batch.now)
    for row, (record, then) in enumerate(zip(batch.records, batch.answers, strict=True)):
        if record.reasons is not None:
            then = then | {REASONS: record.reasons, EXPLAINED: record.explained}
        other = others[row] if others else None
        yield Decision(record, rows[row], then, again[row], differences.get(row), other)
