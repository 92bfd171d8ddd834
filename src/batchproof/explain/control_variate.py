"""A control variate for estimates of a probability's Shapley values.

Much of the spread between orders comes from the sigmoid: a column that joins early moves the
probability far more than one that joins when it is already near 1. A surrogate model, in which each
column multiplies the odds by a ratio of its own, has the same spread and costs little. Its effects
along an order, less their mean over shuffles of that order, are that order's sampling error. They
are zero on average and add up to zero, so subtracting them from the real effects leaves the
estimate unbiased, and its total as it was.

Odds need no exp or log, whose last bits depend on the machine.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from batchproof.explain.shapley import Plan, orders, paired_orders, with_reverses
from batchproof.tensors import Array

# Changing either changes the reasons that stored models give.
_SHUFFLES = 16
_LEAST_PROBABILITY = 2.0**-24  # A float32 tells no probability closer to 1 from 1.


def fitting_plan(columns: int) -> Plan:
    """One order and its reverse. They are not among an estimate's, which would be biased."""
    return paired_orders(_spare_orders(columns)[:1])


@dataclass(frozen=True)
class ControlVariate:
    reference_odds: Array  # [rows]
    odds_ratios: Array  # [rows, columns]

    @classmethod
    def fit(cls, plan: Plan, probabilities: Array) -> "ControlVariate":
        """From the scores of `fitting_plan`."""
        probabilities = probabilities.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        odds = probabilities / (1 - probabilities)
        ratios = odds[:, plan.after] / odds[:, plan.before]  # [rows, 2 orders, columns]
        return cls(odds[:, 0], np.sqrt(ratios[:, 0] * ratios[:, 1]))

    def sampling_error(self, rows: Array, places: Array) -> Array:
        """[rows, pairs, columns]: by how much each order and its reverse favour each column."""
        shuffles = _spare_orders(places.shape[1])[1:]
        expected = sum(self._effects(rows, places[:, shuffle]) for shuffle in shuffles) / _SHUFFLES
        return np.asarray(self._effects(rows, places) - expected)

    def _effects(self, rows: Array, places: Array) -> Array:
        """The surrogate's own `shapley.pair_effects`."""
        places = with_reverses(places)
        first_odds = self.reference_odds[rows, None, None]
        ratios_in_order = self.odds_ratios[rows][:, np.argsort(places)]
        with np.errstate(over="ignore"):
            odds = first_odds * np.cumprod(ratios_in_order, axis=2)
        # One less the probability, which stays finite where the odds overflow.
        first_complement = (1 / (1 + first_odds)).repeat(len(places), axis=1)
        steps = -np.diff(1 / (1 + odds), prepend=first_complement)
        forward, back = np.split(np.take_along_axis(steps, places[None], 2), 2, axis=1)
        return np.asarray((forward + back) / 2)


@cache
def _spare_orders(columns: int) -> Array:
    """Orders with negative numbers, which no estimate uses."""
    return orders(columns, range(-1 - _SHUFFLES, 0))
