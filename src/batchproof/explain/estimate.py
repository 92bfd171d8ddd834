"""Shapley values from some of the orders, with their errors, for a model of many columns."""

from collections.abc import Callable
from functools import cache
from itertools import count

import numpy as np

from batchproof.explain import shapley
from batchproof.explain.control_variate import StandIn, fitting_plan
from batchproof.explain.mixtures import Mixtures, Planned
from batchproof.explain.reference import mean
from batchproof.explain.shapley import Attribution
from batchproof.tensors import Array, Tensors

# Changing any of these changes the reasons that stored models give.
# An estimate doubles its orders until this many reasons are sure of their place,
SETTLED_REASONS = 4
# or until the next round would take it past this many made-up rows. Where every coalition takes
# fewer than that round would, the rows that are still unsure get their exact values instead.
MOST_ROWS = 2**16


class Estimated:
    """Each reference row has its own orders. When a row stops depends on its own scores alone."""

    def __init__(
        self, mixtures: Mixtures, weigh: Callable[[Array], Array], *, probabilities: bool
    ) -> None:
        self._mixtures, self._weigh, self._probabilities = mixtures, weigh, probabilities
        # Pairs of orders for each reference row. It takes two to see a spread.
        self._first = max(2, -(-shapley.FIRST_PAIRS // len(mixtures.references)))
        self._orders = cache(lambda numbers: shapley.orders(mixtures.width, numbers))
        self.made_up_rows = self._cost(self._first)
        every = len(mixtures.references) << mixtures.width
        self._most = min(every, MOST_ROWS)
        self._exact = every <= MOST_ROWS and Planned(mixtures, shapley.every_order(mixtures.width))

    def attribute(self, inputs: Tensors, entries: Array) -> list[Attribution]:
        rows: Array = np.arange(len(entries))
        references, plan = self._mixtures.references, fitting_plan(self._mixtures.width)
        ends = [self._mixtures.scores(plan, inputs, entries, rows, x) for x in references]
        at_row = ends[0][:, -1].tolist()
        at_reference = list(map(mean, np.array([scores[:, 0] for scores in ends]).T))
        stand_ins = [StandIn.fit(plan, scores) for scores in ends if self._probabilities]

        found: dict[int, Attribution] = {}
        effects = self._round(inputs, entries, rows, stand_ins, range(self._first))
        for doublings in count():
            pairs = self._first << doublings
            means, errors = _surest(effects)
            settled = shapley.settled_places(self._weigh(means), errors)
            for at, row in enumerate(rows.tolist()):
                estimate = errors[at], 2 * pairs * len(references), int(settled[at])
                found[row] = Attribution(means[at], at_row[row], at_reference[row], *estimate)
            unsure = settled < SETTLED_REASONS
            rows = rows[unsure]
            if not rows.size or self._cost(2 * pairs) > self._most:
                break
            more = self._round(inputs, entries, rows, stand_ins, range(pairs, 2 * pairs))
            effects = np.concatenate([effects[:, unsure], more], axis=3)
        if rows.size and self._exact:
            exact = self._exact.attribute_some(inputs, entries, rows)
            found |= zip(rows.tolist(), exact, strict=True)
        return [found[row] for row in range(len(entries))]

    def _round(
        self, inputs: Tensors, entries: Array, rows: Array, stand_ins: list[StandIn], pairs: range
    ) -> Array:
        """[kinds, rows, references, pairs, columns]: the effects, and those with less luck."""
        references, kinds = self._mixtures.references, []
        for index, reference in enumerate(references):
            own = range(index, pairs.stop * len(references), len(references))
            places = self._orders(own[pairs.start :])
            plan = shapley.paired_orders(places)
            scores = self._mixtures.scores(plan, inputs, entries, rows, reference)
            kinds.append([effects := shapley.pair_effects(plan, scores)])
            if stand_ins:
                kinds[-1].append(effects - stand_ins[index].luck(rows, places))
        return np.moveaxis(np.array(kinds), 0, 2)

    def _cost(self, pairs: int) -> int:
        return len(self._mixtures.references) * (1 + 2 * pairs * (self._mixtures.width - 1))


def _surest(effects: Array) -> tuple[Array, Array]:
    """Each row's means and errors, of the kind whose errors are least. A stand-in may fit badly."""
    means, errors = np.array([shapley.mean_and_error(kind) for kind in effects]).swapaxes(0, 1)
    best = shapley.ordered_sum(errors * errors, 2).argmin(axis=0), np.arange(means.shape[1])
    return means[best], errors[best]
