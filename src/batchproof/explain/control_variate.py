"""A control variate for estimates of a probability's Shapley values.

Much of the spread between orders comes from the sigmoid: a column that joins early moves the
probability far more than one that joins when it is already near 1. A stand-in model, in which each
column multiplies the odds by a ratio of its own, has the same spread and costs little. Its effects
along an order, less their mean over shuffles of that order, are zero on average and add up to
zero. Taking them off the real effects leaves the estimate unbiased, and its total as it was.

Odds need no exp or log, whose last bits depend on the machine.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from batchproof.explain.shapley import Plan, orders, paired_orders
from batchproof.tensors import Array

# Changing either changes the reasons that stored models give.
_SHUFFLES = 16
_LEAST = 2.0**-24  # A float32 tells no probability closer to 1 from 1.


def fitting_plan(columns: int) -> Plan:
    """One order and its reverse. They are not among an estimate's, which would be biased."""
    return paired_orders(_spare_orders(columns)[:1])


@dataclass(frozen=True)
class StandIn:
    start: Array  # each row's odds at the reference
    ratios: Array  # [rows, columns]

    @classmethod
    def fit(cls, plan: Plan, probabilities: Array) -> "StandIn":
        """From the scores of `fitting_plan`."""
        chances = probabilities.clip(_LEAST, 1 - _LEAST)
        odds = chances / (1 - chances)
        forward, back = (odds[:, plan.after] / odds[:, plan.before]).swapaxes(0, 1)
        return cls(odds[:, 0], np.sqrt(forward * back))

    def luck(self, rows: Array, places: Array) -> Array:
        """[rows, pairs, columns]: by how much each order and its reverse favour each column."""
        shuffles = _spare_orders(places.shape[1])[1:]
        usual = sum(self._effects(rows, places[:, shuffle]) for shuffle in shuffles) / _SHUFFLES
        return np.asarray(self._effects(rows, places) - usual)

    def _effects(self, rows: Array, places: Array) -> Array:
        places = np.concatenate([places, places.shape[1] - 1 - places])
        start = self.start[rows, None, None]
        with np.errstate(over="ignore"):
            odds = start * np.cumprod(self.ratios[rows][:, np.argsort(places)], axis=2)
        against = 1 / (1 + odds)
        steps = -np.diff(against, prepend=(1 / (1 + start)).repeat(len(places), axis=1))
        forward, back = np.split(np.take_along_axis(steps, places[None], 2), 2, axis=1)
        return np.asarray((forward + back) / 2)


@cache
def _spare_orders(columns: int) -> Array:
    return orders(columns, range(-1 - _SHUFFLES, 0))
