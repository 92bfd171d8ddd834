"""Shapley values from some of the orders, with their errors, for a model of many columns."""

from collections.abc import Callable
from functools import cache, partial
from math import ceil

import numpy as np

from batchproof.explain import shapley
from batchproof.explain.control_variate import ControlVariate, fitting_plan
from batchproof.explain.mixtures import Mixtures, Planned
from batchproof.explain.reference import mean
from batchproof.explain.shapley import Attribution
from batchproof.tensors import Array, Tensors

# An estimate doubles its orders until SETTLED_REASONS reasons are sure of their place, or until the
# next round would take it past MOST_ROWS made-up rows. Where every coalition takes fewer than that
# round would, the rows that are still unsure get their exact values instead.
# Changing either changes the reasons that stored models give.
SETTLED_REASONS = 4
MOST_ROWS = 2**16


class Estimated:
    """Each reference row has its own orders. When a row stops depends on its own scores alone."""

    def __init__(
        self, mixtures: Mixtures, weigh: Callable[[Array], Array], *, probabilities: bool
    ) -> None:
        self._mixtures, self._weigh, self._probabilities = mixtures, weigh, probabilities
        references, width = len(mixtures.references), mixtures.width
        # For each reference row. It takes two pairs of orders to see a spread.
        self._first_pairs = max(2, ceil(shapley.FIRST_PAIRS / references))
        self._orders = cache(partial(shapley.orders, width))
        self.made_up_rows = self._cost(self._first_pairs)
        exact_cost = references * 2**width
        self._budget = min(exact_cost, MOST_ROWS)
        self._exact = None
        if exact_cost <= MOST_ROWS:
            self._exact = Planned(mixtures, shapley.every_order(width))

    def attribute(self, inputs: Tensors, entries: Array) -> list[Attribution]:
        rows: Array = np.arange(len(entries))
        references, plan = self._mixtures.references, fitting_plan(self._mixtures.width)
        # [references, rows, coalitions]
        scores = np.array(
            [self._mixtures.scores(plan, inputs, entries, rows, x) for x in references]
        )
        at_row = scores[0, :, -1].tolist()
        at_reference = [mean(scores[:, row, 0]) for row in rows]
        controls = [ControlVariate.fit(plan, x) for x in scores] if self._probabilities else []

        found: dict[int, Attribution] = {}
        pairs = self._first_pairs
        effects = self._sample(inputs, entries, rows, controls, range(pairs))
        while True:
            means, errors = _with_least_error(effects)
            settled = shapley.settled_places(self._weigh(means), errors)
            for index, row in enumerate(rows.tolist()):
                found[row] = Attribution(
                    means[index],
                    at_row[row],
                    at_reference[row],
                    errors=errors[index],
                    orders=2 * pairs * len(references),
                    settled=int(settled[index]),
                )
            unsure = settled < SETTLED_REASONS
            rows = rows[unsure]
            if not rows.size or self._cost(2 * pairs) > self._budget:
                break
            more = self._sample(inputs, entries, rows, controls, range(pairs, 2 * pairs))
            effects = np.concatenate([effects[:, unsure], more], axis=3)
            pairs *= 2
        if rows.size and self._exact:
            exact = self._exact.attribute_some(inputs, entries, rows)
            found |= zip(rows.tolist(), exact, strict=True)
        return [found[row] for row in range(len(entries))]

    def _sample(
        self,
        inputs: Tensors,
        entries: Array,
        rows: Array,
        controls: list[ControlVariate],
        pairs: range,
    ) -> Array:
        """[estimators, rows, references, pairs, columns]: the effects along some pairs of orders.

        The first estimator is the plain one. With `controls`, the second subtracts their error.
        """
        count = len(self._mixtures.references)
        plain, controlled = [], []
        for index, reference in enumerate(self._mixtures.references):
            # The reference rows take the numbered orders in turn.
            places = self._orders(range(pairs.start * count + index, pairs.stop * count, count))
            plan = shapley.paired_orders(places)
            scores = self._mixtures.scores(plan, inputs, entries, rows, reference)
            effects = shapley.pair_effects(plan, scores)
            plain.append(effects)
            if controls:
                controlled.append(effects - controls[index].sampling_error(rows, places))
        return np.array([plain, controlled] if controls else [plain]).swapaxes(1, 2)

    def _cost(self, pairs: int) -> int:
        """The rows that are made up to explain one."""
        return len(self._mixtures.references) * (1 + 2 * pairs * (self._mixtures.width - 1))


def _with_least_error(effects: Array) -> tuple[Array, Array]:
    """Each row's means and errors, from its best estimator. A control variate may fit badly."""
    means, errors = np.array([shapley.mean_and_error(each) for each in effects]).swapaxes(0, 1)
    best = shapley.ordered_sum(errors * errors, 2).argmin(axis=0)
    rows = np.arange(len(best))
    return means[best, rows], errors[best, rows]
