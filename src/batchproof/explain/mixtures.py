"""Reasons for any model, from its own scores for mixtures of a row and a reference row."""

import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import InputError
from batchproof.explain import shapley
from batchproof.explain.reference import mean
from batchproof.explain.shapley import Attribution, Plan
from batchproof.schema import TableInput
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, split, take

# The most that the made-up rows of one run hold, with their outputs.
RUN_BYTES = 2**22


class Mixtures:
    def __init__(
        self, scorer: Scorer, schema: TableInput, output: TensorSpec, reference: Tensors
    ) -> None:
        self._scorer, self._schema, self._output = scorer, schema, output
        self.references = list(split(reference, 1))
        self.width = schema.width
        specs = (*scorer.manifest.inputs, *scorer.manifest.outputs)
        self._run_rows = max(1, RUN_BYTES // sum(spec.row_bytes for spec in specs))

    def scores(
        self, plan: Plan, inputs: Tensors, entries: Array, rows: Array, reference: Tensors
    ) -> Array:
        """[rows, coalitions], for those `rows` of `inputs`, each at its entry of the output."""
        coalitions = plan.count + 1
        scores = np.empty((len(rows), coalitions))
        rows_at_once = max(1, self._run_rows // coalitions)
        for start in range(0, coalitions, self._run_rows):
            stop = min(start + self._run_rows, coalitions)
            kept = plan.members(np.arange(start, stop))
            for first in range(0, len(rows), rows_at_once):
                part = slice(first, first + rows_at_once)
                scores[part, start:stop] = self._run(inputs, entries, rows[part], reference, kept)
        return scores

    def _run(
        self, inputs: Tensors, entries: Array, rows: Array, reference: Tensors, kept: Array
    ) -> Array:
        try:
            outputs = self._scorer.run(mix(self._schema, take(inputs, rows), reference, kept))
        except InputError as error:
            problem = "The model refuses a mixture of this row and the reference row."
            row = int(rows[(error.row or 0) // len(kept)])
            raise InputError(f"{problem} {error.problem}", row) from None
        values = outputs[self._output.name].reshape(len(rows), len(kept), -1)
        return np.asarray(values[np.arange(len(rows)), :, entries[rows]])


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


class Planned:
    """The same coalitions for every row and every reference row."""

    def __init__(self, mixtures: Mixtures, plan: Plan) -> None:
        self._mixtures, self._plan = mixtures, plan
        self.made_up_rows = plan.count * len(mixtures.references)

    def attribute(self, inputs: Tensors, entries: Array) -> list[Attribution]:
        return self.attribute_some(inputs, entries, np.arange(len(entries)))

    def attribute_some(self, inputs: Tensors, entries: Array, rows: Array) -> list[Attribution]:
        references = self._mixtures.references
        total = np.zeros((len(rows), self._mixtures.width))
        at_references = np.empty((len(rows), len(references)))
        for index, reference in enumerate(references):
            scores = self._mixtures.scores(self._plan, inputs, entries, rows, reference)
            total += shapley.contributions(self._plan, scores)
            at_references[:, index] = scores[:, 0]
        at_rows = scores[:, -1].tolist()
        return [
            Attribution(total[row] / len(references), at_rows[row], mean(at_references[row]))
            for row in range(len(rows))
        ]
