"""Judging the answers that a decision log holds by the outcomes that came later."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchproof.audit.reader import Log
from batchproof.audit.record import Record
from batchproof.audit.recorded import Models, Recorded, rerun
from batchproof.audit.report import integrity_lines
from batchproof.bundle.folder import Bundle, open_bundle, versions
from batchproof.bundle.signature import signature_of
from batchproof.errors import BatchproofError, InputError, brief, counted
from batchproof.scorer import Scorer
from batchproof.tables.chunk import Chunk, concatenate
from batchproof.tables.readers import read_table
from batchproof.tensors import Tensors, join, take
from batchproof_training.data.target import find_column
from batchproof_training.evaluation.judgement import Judgement
from batchproof_training.evaluation.labelled import (
    Labelled,
    Scored,
    read_truth,
    unseen_cells,
    unseen_notices,
)
from batchproof_training.evaluation.meaning import gives_classes, interpret


@dataclass
class LogJudgement:
    versions: list[tuple[Bundle, Judgement]]
    notices: list[str]
    status: int  # as that of `replay`: 1 if the log was altered, 2 if a part could not be used


class _Rank(NamedTuple):
    """Of the answers for one id, the least is its decision: the first from a version in service."""

    out_of_service: bool
    time: str

    @staticmethod
    def of(record: Record) -> "_Rank":
        return _Rank(not record.in_service, record.time)


@dataclass
class _Answers:
    """One version's answers that may be decisions, and that have an outcome."""

    scorer: Scorer
    outputs: list[Tensors] = field(default_factory=list)
    unseen: list[tuple[int, str]] = field(default_factory=list)  # an answer's number, a column
    ranked: list[tuple[int, _Rank]] = field(default_factory=list)  # with its row of the outcomes

    def add(self, batch: Recorded, rows: dict[str, int]) -> None:
        count = len(self.ranked)
        self.outputs.append(batch.then)
        for row, column in unseen_cells(self.scorer, batch.inputs):
            self.unseen.append((count + row, column))
        self.ranked += [(rows[record.id], _Rank.of(record)) for record in batch.records]

    def decisions(self, best: dict[int, _Rank]) -> dict[int, int]:
        """By row of the outcomes, the number of the answer that decided it."""
        found = {row: number for number, (row, rank) in enumerate(self.ranked) if rank == best[row]}
        return dict(sorted(found.items()))


class _Selection:
    """Picks one model's records that may be decisions, and counts those that it leaves out."""

    def __init__(self, name: str, version: str | None, rows: dict[str, int]) -> None:
        self._name, self._version, self._rows = name, version, rows
        self.best: dict[int, _Rank] = {}  # by row of the outcomes
        self._checks = 0
        self._repeats = 0
        self._left_out: Counter[str] = Counter()

    def candidates(self, records: Log) -> Iterator[Record]:
        """Several processes' files overlap in time, so an earlier answer may be read later."""
        for record in records:
            if record.model != self._name or self._version not in (None, record.version):
                continue
            if record.check:
                self._checks += 1
            elif record.row_id is None:
                self._left_out["with no row id"] += 1
            elif record.id not in self._rows:
                self._left_out["with no outcome"] += 1
            else:
                row, rank = self._rows[record.id], _Rank.of(record)
                if row in self.best:
                    self._repeats += 1
                if row not in self.best or rank < self.best[row]:
                    self.best[row] = rank
                    record.reasons = None  # They need not be worked out again.
                    yield record

    def notices(self) -> Iterator[str]:
        if self._checks:
            yield f"Left out {counted(self._checks, 'check')}."
        if self._repeats:
            yield (
                f"Left out {counted(self._repeats, 'other answer')} for the same ids. An id's "
                "decision is its first answer from the version in service."
            )
        for why, count in self._left_out.items():
            yield f"Left out {counted(count, 'decision')} {why}."


def evaluate_log(model: Path, data: Labelled, log: Path, key: str, device: str) -> LogJudgement:
    """`model` is a model's folder, for all its versions, or one version."""
    named = open_bundle(model)
    outcomes = _read_outcomes(data, key)
    rows, records = _rows_by_id(outcomes, find_column(outcomes, key)), Log(log)
    selection = _Selection(named.name, None if versions(model) else named.version, rows)

    skipped: Counter[str] = Counter()
    by_version: dict[Path, _Answers] = {}
    for batch in rerun(selection.candidates(records), Models(named.path.parent, device), skipped):
        by_version.setdefault(batch.scorer.bundle.path, _Answers(batch.scorer)).add(batch, rows)

    notices = [*outcomes.notices, *selection.notices()]
    notices += [f"Left out {counted(n, 'decision')} of {why}" for why, n in skipped.items()]
    if pinned := sum(rank.out_of_service for rank in selection.best.values()):
        notices.append(f"Judged {counted(pinned, 'answer')} from a version not then in service.")
    if records.integrity.status:
        notices += integrity_lines(records.integrity)

    judged = []
    for path in sorted(by_version, key=lambda path: (len(path.name), path.name)):  # 9, then 10
        answers = by_version[path]
        if judgement := _judge(answers, selection.best, outcomes, data):
            judged.append((answers.scorer.bundle, judgement))
    if not judged:
        raise BatchproofError(
            f"No decision of {named.name} in {log} has a value for {data.target!r} under its row "
            f"id, in the column {key!r} of {data.path.name}. {' '.join(notices)}".rstrip()
        )
    if lacking := len(outcomes) - len(selection.best):
        notices.append(f"Left out {counted(lacking, 'row')} of {data.path.name} with no decision.")
    return LogJudgement(judged, notices, records.integrity.status or (2 if skipped else 0))


def _read_outcomes(data: Labelled, key: str) -> Chunk:
    wanted = [name for name in (key, data.target, data.weight) if name is not None]
    return concatenate(read_table(data.path, wanted, encoding=data.encoding, to_score=True))


def _rows_by_id(outcomes: Chunk, column: str) -> dict[str, int]:
    """Ids are compared as text, so 007 is not 7. A spreadsheet's 7.0 is."""
    rows: dict[str, int] = {}
    for row, cell in enumerate(outcomes.columns[column]):
        if cell is None or cell != cell:  # Only NaN differs from itself.
            continue
        whole = isinstance(cell, float) and cell.is_integer()
        id = str(int(cell) if whole else cell).strip()
        if id and rows.setdefault(id, row) != row:
            problem = f"{brief(id)} is in an earlier row too. Give one outcome for each id."
            raise outcomes.locate(InputError(problem, row, column))
    return rows


def _judge(
    answers: _Answers, best: dict[int, _Rank], outcomes: Chunk, data: Labelled
) -> Judgement | None:
    scorer, signature = answers.scorer, signature_of(answers.scorer.manifest)
    if not (decisions := answers.decisions(best)):
        return None
    target, weight, known = read_truth(outcomes, data, scorer, classify=gives_classes(signature))
    numbers = {row: number for row, number in decisions.items() if known[row]}
    rows, chosen = np.array([*numbers], int), set(numbers.values())
    if not weight[rows].any():
        return None
    outputs = take(join(answers.outputs), [*numbers.values()])
    judged, about_outputs = interpret(signature, Scored(outputs, target[rows], weight[rows], []))
    unseen = Counter(column for number, column in answers.unseen if number in chosen)
    notices = unseen_notices(scorer, unseen)
    if unknown := len(decisions) - len(rows):
        notices.append(
            f"Left out {counted(unknown, 'decision')} of version {scorer.bundle.version} with no "
            f"value for {data.target!r}."
        )
    return Judgement(judged, [*notices, *about_outputs])
