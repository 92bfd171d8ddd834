"""Answers with their reasons: how far each column moved the score from the reference row's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Column, Manifest, TensorSpec
from batchproof.bundle.stats import ColumnStats, Stats
from batchproof.errors import BatchproofError, InputError
from batchproof.explain.shapley import contributions, plan_for
from batchproof.schema import (
    Schema,
    SequenceInput,
    TableInput,
)
from batchproof.schema.answers import Answer, class_output, predicted_classes
from batchproof.schema.cells import UNSEEN
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, count_rows, take

REASONS = "reasons"
EXPLAINED = "explained"

# The most that the made-up rows of one run hold, with their outputs.
RUN_BYTES = 2**22


class Explainer:
    """Creating one raises, with the remedy, for a model that cannot give reasons."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        manifest, stats = scorer.manifest, scorer.bundle.stats()
        self._schema = _named_table(scorer.schema, stats)
        self._output, self._named = _score_output(manifest), class_output(scorer.output)
        self._plan = plan_for(self._schema.width)
        self._reference = reference_row(self._schema, stats.columns)
        (self._usual,) = self._schema.decode(self._reference)
        data = "calibration" if self._schema.table.imported else "training"
        self._about = {
            "reference": f"each number at its mean and each category at its commonest, in {data}",
            "method": self._plan.method,
        }
        self.made_up_rows = self._plan.count  # for each row
        self.row_bytes = sum(spec.row_bytes for spec in (*manifest.inputs, *manifest.outputs))
        try:
            scorer.run(scorer.schema.check(self._reference))
        except InputError as error:
            raise BatchproofError(
                "This model cannot give reasons, since it refuses its reference row, which has "
                f"{self._about['reference']}. {error.problem}"
            ) from None

    def explain(self, inputs: Tensors) -> list[Answer]:
        """Run checked rows and the made-up ones, of which only a few exist at a time."""
        outputs = self._scorer.run(inputs)
        room = max(1, RUN_BYTES // self.row_bytes)
        step, answers = max(1, room // self.made_up_rows), list[Answer]()
        for start in range(0, count_rows(inputs), step):
            part = slice(start, start + step)
            try:
                answers += self._explain(take(inputs, part), take(outputs, part), room)
            except InputError as error:
                raise error.shifted(start) from None
        return answers

    def make_up(self, inputs: Tensors, part: slice = slice(None)) -> Tensors:
        """For each row in turn, its mixtures with the reference row, or a part of them."""
        numbers = np.arange(*part.indices(self.made_up_rows))
        return mix(self._schema, inputs, self._reference, self._plan.members(numbers))

    def answers(self, inputs: Tensors, outputs: Tensors, made_up: Tensors) -> list[Answer]:
        """For a caller that has run the rows, and all of `make_up`'s, for itself."""
        answers = self._scorer.answers(inputs, outputs)
        entries = self._entries(answers, outputs)
        scores = [self._scores(made_up, entries), self._scores(outputs, entries)]
        return self._with_reasons(answers, inputs, entries, scores)

    def _explain(self, inputs: Tensors, outputs: Tensors, room: int) -> list[Answer]:
        answers = self._scorer.answers(inputs, outputs)
        entries, scores = self._entries(answers, outputs), []
        for start in range(0, self.made_up_rows, room):
            made_up = self.make_up(inputs, slice(start, start + room))
            try:
                scores.append(self._scores(self._scorer.run(made_up), entries))
            except InputError as error:
                row = (error.row or 0) * len(answers) // count_rows(made_up)
                problem = "The model refuses a mixture of this row and the reference row."
                raise InputError(f"{problem} {error.problem}", row) from None
        scores.append(self._scores(outputs, entries))
        return self._with_reasons(answers, inputs, entries, scores)

    def _entries(self, answers: list[Answer], outputs: Tensors) -> list[int]:
        """Which entry of the output each row's score is: its class's, or else the largest."""
        if self._named:
            return list(
                predicted_classes(outputs[self._output.name], self._named.threshold).tolist()
            )
        return list(outputs[self._output.name].reshape(len(answers), -1).argmax(axis=1).tolist())

    def _scores(self, outputs: Tensors, entries: list[int]) -> Array:
        """[rows, copies], from outputs in which each row has equally many copies."""
        values = outputs[self._output.name].reshape(len(entries), -1, self._output.size)
        return values[np.arange(len(entries)), :, entries].astype(np.float64)

    def _with_reasons(
        self, answers: list[Answer], inputs: Tensors, entries: list[int], parts: list[Array]
    ) -> list[Answer]:
        scores = np.concatenate(parts, axis=1)
        effects, rows = contributions(self._plan, scores).tolist(), self._schema.decode(inputs)
        for index, answer in enumerate(answers):
            answer[REASONS] = self._reasons(rows[index], effects[index])
            answer[EXPLAINED] = {
                "score": self._score_name(entries[index]),
                "at_row": scores[index, -1].item(),
                "at_reference": scores[index, 0].item(),
                **self._about,
            }
        return answers

    def _reasons(self, row: dict[str, Any], effects: list[float]) -> list[dict[str, Any]]:
        """What speaks most for the chosen class comes first. For a value, what moves it most."""
        weigh = abs if self._output.size == 1 else float
        ranked = sorted(zip(row, effects, strict=True), key=lambda pair: -weigh(pair[1]))
        return [
            {"column": name, "value": row[name], "reference": self._usual[name], "contribution": c}
            for name, c in ranked
        ]

    def _score_name(self, entry: int) -> str:
        if self._named:
            return f"{self._named.prefix} of {self._named.classes[entry]}"
        return self._output.name + f"[{entry}]" * (self._output.size > 1)


def _named_table(schema: Schema, stats: Stats) -> TableInput:
    if isinstance(schema, SequenceInput):
        raise BatchproofError(
            "Reasons are given by column, and this model takes texts or rows of an open length."
        )
    if not (isinstance(schema, TableInput) and schema.names):
        raise BatchproofError(
            "This model cannot give reasons, since it has no column names. Export it again with "
            "--calibrate DATA, and with --columns a,b,c if that file's header does not name them."
        )
    if [seen.name for seen in stats.columns] != schema.names:
        raise BatchproofError(
            "This model cannot give reasons, since it has no statistics to take a reference row "
            "from. Export it again with --calibrate DATA."
        )
    return schema


def _score_output(manifest: Manifest) -> TensorSpec:
    for spec in manifest.outputs:
        if spec.name in (REASONS, EXPLAINED):
            raise BatchproofError(
                f"This model cannot give reasons, since they would replace its output "
                f"{spec.name!r}. Rename that output, and export the model again."
            )
    for spec in manifest.outputs:
        chosen = manifest.prediction is None or manifest.prediction.output == spec.name
        if chosen and np.dtype(spec.dtype).kind == "f" and spec.size:
            return spec
    raise BatchproofError(
        "This model cannot give reasons, since it has no output of floats to explain. Convert it "
        "with its probabilities or scores as an output, and export that."
    )


def reference_row(schema: TableInput, stats: Sequence[ColumnStats]) -> Tensors:
    by_name, row = {seen.name: seen for seen in stats}, {}
    for spec in schema.inputs:
        dtype = np.dtype(spec.dtype)
        values = [_usual(column, by_name[column.name], dtype) for column in schema.columns.of(spec)]
        row[spec.name] = np.array(values, dtype).reshape(1, *spec.shape)
    return row


def mix(schema: TableInput, rows: Tensors, reference: Tensors, kept: Array) -> Tensors:
    """For each row in turn, a copy for each line of `kept`, which is [copies, columns].

    A copy has the row's value in the columns that it keeps, and the reference's in the others.
    """
    mixed = {}
    for spec in schema.inputs:
        own = kept[:, schema.columns.span(spec)]
        values = rows[spec.name].reshape(-1, 1, spec.size)
        copies = np.where(own, values, reference[spec.name].reshape(spec.size))
        mixed[spec.name] = copies.reshape(-1, *spec.shape)
    return mixed


def _usual(column: Column, seen: ColumnStats, dtype: np.dtype[Any]) -> float:
    floating = dtype.kind == "f"
    if seen.missing == 1 and column.missing and floating:
        return math.nan
    if column.kind == "number":
        if floating and not (column.index_into or column.whole):
            return seen.mean
        # The largest int64 rounds up in float64, to a number that does not fit.
        return min(round(seen.mean), np.iinfo(dtype).max if dtype.kind in "iu" else math.inf)
    if not seen.shares:
        return UNSEEN
    commonest = seen.shares.index(max(seen.shares))
    if column.kind == "code":
        return (float if floating else int)(column.categories[commonest])
    return commonest
