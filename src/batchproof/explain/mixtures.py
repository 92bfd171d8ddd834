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
        self._room = max(1, RUN_BYTES // sum(spec.row_bytes for spec in specs))

    def scores(
        self, plan: Plan, inputs: Tensors, entries: Array, rows: Array, reference: Tensors
    ) -> Array:
        """[rows, coalitions], for those `rows` of `inputs`."""
        scores = np.empty((len(rows), plan.count + 1))
        step = max(1, self._room // (plan.count + 1))
        for start in range(0, plan.count + 1, self._room):
            kept = plan.members(np.arange(start, min(start + self._room, plan.count + 1)))
            for first in range(0, len(rows), step):
                some = rows[first : first + step]
                mixed = mix(self._schema, take(inputs, some), reference, kept)
                try:
                    outputs = self._scorer.run(mixed)
                except InputError as error:
                    problem = "The model refuses a mixture of this row and the reference row."
                    row = int(some[(error.row or 0) // len(kept)])
                    raise InputError(f"{problem} {error.problem}", row) from None
                values = outputs[self._output.name].reshape(len(some), len(kept), -1)
                own = values[np.arange(len(some)), :, entries[some]]
                scores[first : first + step, start : start + self._room] = own
        return scores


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
        total, starts = np.zeros((len(rows), self._mixtures.width)), []
        for reference in references:
            scores = self._mixtures.scores(self._plan, inputs, entries, rows, reference)
            total += shapley.contributions(self._plan, scores)
            starts.append(scores[:, 0].copy())
        each = zip(total / len(references), scores[:, -1].tolist(), np.array(starts).T, strict=True)
        return [Attribution(effects, at_row, mean(start)) for effects, at_row, start in each]
