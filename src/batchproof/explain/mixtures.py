"""Reasons for any model, from its own scores for mixtures of a row and a reference row."""

from collections.abc import Callable
from functools import cache
from itertools import count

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

# Changing any of these changes the reasons that stored models give.
# An estimate doubles its orders until this many reasons are sure of their place,
SETTLED_REASONS = 4
# or until the next round would take it past this many made-up rows. Where every coalition takes
# fewer than that round would, the rows that are still unsure get their exact values instead.
MOST_ROWS = 2**16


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
                try:
                    outputs = self._scorer.run(self._mix(take(inputs, some), reference, kept))
                except InputError as error:
                    problem = "The model refuses a mixture of this row and the reference row."
                    row = int(some[(error.row or 0) // len(kept)])
                    raise InputError(f"{problem} {error.problem}", row) from None
                values = outputs[self._output.name].reshape(len(some), len(kept), -1)
                own = values[np.arange(len(some)), :, entries[some]]
                scores[first : first + step, start : start + self._room] = own
        return scores

    def _mix(self, rows: Tensors, reference: Tensors, kept: Array) -> Tensors:
        """For each row in turn, a copy for each line of `kept`, which is [copies, columns].

        A copy has the row's value in the columns that it keeps, and the reference's in the others.
        """
        mixed = {}
        for spec in self._schema.inputs:
            own = kept[:, self._schema.columns.span(spec)]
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


class Estimated:
    """Each reference row has its own orders. When a row stops depends on its own scores alone."""

    def __init__(self, mixtures: Mixtures, weigh: Callable[[Array], Array]) -> None:
        self._mixtures, self._weigh = mixtures, weigh
        # Pairs of orders for each reference row. It takes two to see a spread.
        self._first = max(2, -(-shapley.FIRST_PAIRS // len(mixtures.references)))
        self._plan = cache(lambda pairs: shapley.paired_orders(mixtures.width, pairs))
        self.made_up_rows = self._cost(self._first)
        every = len(mixtures.references) << mixtures.width
        self._most = min(every, MOST_ROWS)
        self._exact = every <= MOST_ROWS and Planned(mixtures, shapley.every_order(mixtures.width))

    def attribute(self, inputs: Tensors, entries: Array) -> list[Attribution]:
        rows: Array = np.arange(len(entries))
        found: dict[int, Attribution] = {}
        effects, at_row, at_reference = self._round(inputs, entries, rows, 0, self._first)
        for doublings in count():
            pairs = self._first << doublings
            means, errors = shapley.mean_and_error(effects)
            settled = shapley.settled_places(self._weigh(means), errors)
            orders = 2 * pairs * len(self._mixtures.references)
            for at, row in enumerate(rows.tolist()):
                ends = at_row[row], at_reference[row]
                found[row] = Attribution(means[at], *ends, errors[at], orders, int(settled[at]))
            unsure = settled < SETTLED_REASONS
            rows = rows[unsure]
            if not rows.size or self._cost(2 * pairs) > self._most:
                break
            more, _, _ = self._round(inputs, entries, rows, pairs, 2 * pairs)
            effects = np.concatenate([effects[unsure], more], axis=2)
        if rows.size and self._exact:
            exact = self._exact.attribute_some(inputs, entries, rows)
            found |= zip(rows.tolist(), exact, strict=True)
        return [found[row] for row in range(len(entries))]

    def _round(
        self, inputs: Tensors, entries: Array, rows: Array, start: int, stop: int
    ) -> tuple[Array, list[float], list[float]]:
        """Effects as [rows, references, pairs, columns], and the scores at both ends."""
        references, effects, starts = self._mixtures.references, [], []
        for index, reference in enumerate(references):
            plan = self._plan(range(index, stop * len(references), len(references))[start:])
            scores = self._mixtures.scores(plan, inputs, entries, rows, reference)
            effects.append(shapley.pair_effects(plan, scores))
            starts.append(scores[:, 0].copy())
        return np.stack(effects, 1), scores[:, -1].tolist(), list(map(mean, np.array(starts).T))

    def _cost(self, pairs: int) -> int:
        return len(self._mixtures.references) * (1 + 2 * pairs * (self._mixtures.width - 1))
