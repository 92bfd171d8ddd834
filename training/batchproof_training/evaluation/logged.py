"""Judging the answers that a decision log holds by the outcomes that came later."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from batchproof.audit.reader import Log
from batchproof.audit.record import Record
from batchproof.audit.recorded import Models, Recorded, rerun
from batchproof.audit.report import integrity_lines
from batchproof.bundle.folder import Bundle, open_bundle, versions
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


@dataclass
class _Answers:
    """One version's decisions that have an outcome, in the order of the log."""

    scorer: Scorer
    outputs: list[Tensors] = field(default_factory=list)
    unseen: list[tuple[int, str]] = field(default_factory=list)  # by decision
    count: int = 0
    # For each row of the outcomes, the time and the number of its latest decision.
    latest: dict[int, tuple[str, int]] = field(default_factory=dict)

    def add(self, batch: Recorded, rows: dict[str, int]) -> None:
        self.outputs.append(batch.then)
        self.unseen += [(self.count + n, c) for n, c in unseen_cells(self.scorer, batch.inputs)]
        for number, record in enumerate(batch.records, self.count):
            row = rows[record.id]
            self.latest[row] = max(self.latest.get(row, ("", 0)), (record.time, number))
        self.count += len(batch.records)


def evaluate_log(model: Path, data: Labelled, log: Path, key: str, device: str) -> LogJudgement:
    """`model` is a model's folder, for all its versions, or one version."""
    named, every_version = open_bundle(model), bool(versions(model))
    outcomes = _read_outcomes(data, key)
    rows, records = _rows_by_id(outcomes, find_column(outcomes, key)), Log(log)
    unmatched, skipped, by_version = Counter[str](), Counter[str](), dict[Path, _Answers]()

    def matched() -> Iterator[Record]:
        for record in records:
            ours = record.model == named.name and (every_version or record.version == named.version)
            if not ours or record.check:
                continue
            if record.row_id is not None and record.id in rows:
                record.reasons = None  # They need not be worked out again.
                yield record
            else:
                unmatched["no row id" if record.row_id is None else "no outcome"] += 1

    for batch in rerun(matched(), Models(named.path.parent, device), skipped):
        by_version.setdefault(batch.scorer.bundle.path, _Answers(batch.scorer)).add(batch, rows)

    notices = [*outcomes.notices]
    notices += (f"Left out {counted(n, 'decision')} with {lack}." for lack, n in unmatched.items())
    notices += (f"Left out {counted(n, 'decision')} of {why}" for why, n in skipped.items())
    notices += integrity_lines(records.integrity) if records.integrity.status else ()
    in_order = sorted(by_version.items(), key=lambda item: (len(item[0].name), item[0].name))
    judged = [(a.scorer.bundle, j) for _, a in in_order if (j := _judge(a, outcomes, data))]
    if not judged:
        raise BatchproofError(
            f"No decision of {named.name} in {log} has a value for {data.target!r} under its row "
            f"id, in the column {key!r} of {data.path.name}. {' '.join(notices)}".rstrip()
        )
    found = {row for answers in by_version.values() for row in answers.latest}
    if lacking := len(outcomes) - len(found):
        notices.append(f"Left out {counted(lacking, 'row')} of {data.path.name} with no decision.")
    return LogJudgement(judged, notices, records.integrity.status or 2 * bool(skipped))


def _read_outcomes(data: Labelled, key: str) -> Chunk:
    wanted = [name for name in (key, data.target, data.weight) if name is not None]
    return concatenate(read_table(data.path, wanted, encoding=data.encoding))


def _rows_by_id(outcomes: Chunk, column: str) -> dict[str, int]:
    """Ids are compared as text, so 007 is not 7. A spreadsheet's 7.0 is."""
    rows: dict[str, int] = {}
    for row, cell in enumerate(outcomes.columns[column]):
        whole = isinstance(cell, float) and cell.is_integer()
        id = str(int(cell) if whole else cell).strip()
        if id and cell is not None and cell == cell and rows.setdefault(id, row) != row:
            problem = f"{brief(id)} is in an earlier row too. Give one outcome for each id."
            raise outcomes.locate(InputError(problem, row, column))
    return rows


def _judge(answers: _Answers, outcomes: Chunk, data: Labelled) -> Judgement | None:
    scorer, manifest = answers.scorer, answers.scorer.manifest
    target, weight, known = read_truth(outcomes, data, scorer, classify=gives_classes(manifest))
    numbers = {row: number for row, (_, number) in sorted(answers.latest.items()) if known[row]}
    rows, chosen = np.array([*numbers], int), set(numbers.values())
    if not weight[rows].any():
        return None
    outputs = take(join(answers.outputs), [*numbers.values()])
    meaning = interpret(manifest, Scored(outputs, target[rows], weight[rows], []))
    left_out = {
        "whose id was scored again later": answers.count - len(answers.latest),
        f"with no value for {data.target!r}": len(answers.latest) - len(rows),
    }
    version = f"version {scorer.bundle.version}"
    notices = [
        *(f"Left out {counted(n, 'decision')} of {version} {w}." for w, n in left_out.items() if n),
        *unseen_notices(scorer, Counter(column for n, column in answers.unseen if n in chosen)),
    ]
    return Judgement(meaning, [*notices, *meaning.notices])
