"""What another version of a model makes of the rows that were recorded for it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchproof.audit.recorded import Models, Recorded
from batchproof.bundle.folder import (
    TOKENIZER,
    Bundle,
    has_hash,
    is_hash,
    open_version,
    version_hashes,
)
from batchproof.errors import BatchproofError, InputError, brief
from batchproof.runtime.engine import Engine
from batchproof.schema import TableInput
from batchproof.schema.answers import Answer, class_output
from batchproof.scorer import Scorer

_REASONS_KEPT = 100


@dataclass
class Challenge:
    model: str
    version: str
    rows: int = 0  # that were compared
    labelled: int = 0  # rows for which both give a label
    moves: Counter[tuple[str, str]] = field(default_factory=Counter)  # from one label to another
    scored: int = 0  # rows for which both give a score of the same name
    total_change: float = 0.0
    largest_change: float = 0.0
    left_out: Counter[str] = field(default_factory=Counter)  # by why
    comparable: bool = True  # False if its classes are not those of some version in the log

    @property
    def conclusive(self) -> bool:
        return self.comparable and bool(self.labelled or self.scored)


def find_challengers(against: str, models: Models) -> dict[str, Bundle]:
    """By model. A VERSION with no NAME is that of each model that has one."""
    name, _, version = against.rpartition("/")
    if name:
        if name not in models.folders:
            raise BatchproofError(f"There is no model named {brief(name)}. Give NAME/VERSION.")
        return {name: open_version(models.folders[name], version)}
    found = {
        name: open_version(folder, version)
        for name, folder in models.folders.items()
        if any(
            version == number or (is_hash(version) and has_hash(model_hash, version))
            for number, model_hash in version_hashes(folder).items()
        )
    }
    if not found:
        raise BatchproofError(f"No model here has a version {brief(version)}.")
    return found


class Challenger:
    def __init__(self, bundle: Bundle, device: str) -> None:
        self._scorer = Scorer(Engine(bundle, device=device), most_pixels=math.inf)
        self.found = Challenge(bundle.name, bundle.version)

    def answer(self, batch: Recorded) -> list[Answer | str]:
        """For each row its answer, or why there is none."""
        if why := _why_not_comparable(batch.scorer, self._scorer):
            self.found.left_out[why] += len(batch.records)
            self.found.comparable = False
            return [why] * len(batch.records)
        rows, unknown = _rows(batch, self._scorer)
        answers = self._answers(rows, batch.records[0].prompt_name)
        others = [why or answer for why, answer in zip(unknown, answers, strict=True)]
        for then, other in zip(batch.answers, others, strict=True):
            self._count(then, other, batch.scorer)
        return others

    def _answers(self, rows: list[Any], prompt_name: str | None) -> list[Answer | str]:
        try:
            inputs = self._scorer.encode(rows, prompt_name)
            return [*self._scorer.answers(inputs, self._scorer.run(inputs))]
        except InputError as error:
            if half := len(rows) // 2:
                halves = rows[:half], rows[half:]
                return [answer for part in halves for answer in self._answers(part, prompt_name)]
            if error.column and error.problem.startswith("This column is absent"):
                return [f"The log lacks {error.column!r}, which `serve --log-column` would keep."]
            column = f" in column {error.column!r}" if error.column else ""
            return [f"It refuses the row{column}: {error.problem}"]

    def _count(self, then: Answer, other: Answer | str, scorer: Scorer) -> None:
        found = self.found
        if isinstance(other, str):
            # A refusal may quote the row, so there can be as many as there are rows.
            known = other in found.left_out or len(found.left_out) < _REASONS_KEPT
            found.left_out[other if known else "It refuses the row for another reason."] += 1
            return
        found.rows += 1
        before, after = _label(then, scorer), _label(other, self._scorer)
        if before is not None and after is not None:
            found.labelled += 1
            if before != after:
                found.moves[before, after] += 1
        ours, theirs = _scores(then, scorer), _scores(other, self._scorer)
        if changes := [abs(theirs[key] - ours[key]) for key in ours.keys() & theirs]:
            found.scored += 1
            found.total_change += max(changes)
            found.largest_change = max(found.largest_change, *changes)


def _why_not_comparable(scorer: Scorer, other: Scorer) -> str | None:
    """Labels and scores are matched by their class's name. A version may add or drop classes."""
    ours, theirs = _classes(scorer), _classes(other)
    if ours == theirs or (ours and theirs and (ours < theirs or theirs < ours)):
        return None

    def named(classes: set[str]) -> str:
        return f"the classes {brief(sorted(classes), 200)}" if classes else "no named classes"

    return (
        f"It has {named(theirs)}, and version {scorer.bundle.version} has {named(ours)}. "
        "To compare them, export it with the same names."
    )


def _classes(scorer: Scorer) -> set[str]:
    named = class_output(scorer.output)
    return set(map(str, named.classes if named else scorer.manifest.outputs[0].labels))


def _label(answer: Answer, scorer: Scorer) -> str | None:
    """The class that an answer gives, if it gives one."""
    prediction = answer["prediction"]
    while isinstance(prediction, list) and len(prediction) == 1:
        prediction = prediction[0]
    if isinstance(prediction, str | int):
        return str(prediction)
    if named := class_output(scorer.output):  # The prediction is the scores themselves.
        return str(max(answer[named.key], key=answer[named.key].get))
    return None


def _rows(batch: Recorded, other: Scorer) -> tuple[list[Any], list[str | None]]:
    """The rows to give the challenger and, for each, whether the log lacks something of it.

    Columns go by name, since the challenger's may differ in order or coding.
    """
    schema, count = batch.scorer.schema, len(batch.records)
    if not (isinstance(schema, TableInput) and schema.names):
        alike = batch.scorer.manifest.files.get(TOKENIZER) == other.manifest.files.get(TOKENIZER)
        why = None if batch.sent or alike else "It has another tokenizer, and the log has tokens."
        return batch.sent or schema.decode(batch.inputs), [why] * count
    unknown: list[str | None] = [None] * count
    if batch.sent:
        return [_by_name(row, schema) for row in batch.sent], unknown
    theirs = other.manifest.table.columns if other.manifest.table else ()
    for index, column in enumerate(schema.table.columns):
        if column.kind in ("category", "text") and column not in theirs:
            for row in np.flatnonzero(schema.columns.values(batch.inputs, index) < 0):
                unknown[row] = f"The log does not say which unseen {column.name!r} was sent."
    return schema.decode(batch.inputs), unknown


def _by_name(row: Any, schema: TableInput) -> dict[str, Any]:
    """A row that was sent by name, as a list, or as an imported model's whole inputs."""
    if isinstance(row, dict):
        whole = schema.table.imported and schema.has_every_input(row)
        if not whole or row.keys() >= set(schema.names):
            return {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in row.items()}
        row = [row[spec.name] for spec in schema.inputs]
    return dict(zip(schema.names, _cells(row), strict=True))


def _cells(value: Any) -> list[Any]:
    return [cell for part in value for cell in _cells(part)] if isinstance(value, list) else [value]


def _scores(answer: Answer, scorer: Scorer) -> dict[object, float]:
    named = class_output(scorer.output)
    return dict(_floats(answer[named.key], (named.prefix,)) if named else _floats(answer, ()))


def _floats(value: object, place: tuple[object, ...]) -> Iterator[tuple[object, float]]:
    if isinstance(value, float):
        yield place, value
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _floats(part, (*place, key))
