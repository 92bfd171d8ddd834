"""Shapley values: a column's mean effect on the score, over the orders in which columns can join.

A coalition is the set of columns that have the row's values, the others having the reference's.
Along one order the effects telescope to score(row) - score(reference), and so does their mean.

The bits depend only on the scores. The orders come from SHA-256, which no library's version
changes, and each sum is a loop of elementwise float64 operations, which round one way everywhere.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import factorial

import numpy as np

from batchproof.tensors import Array

# Changing any of these changes the reasons that stored models give.
# The pairs of orders that an estimate starts with. Bundles of formats 1 and 2 stop there.
FIRST_PAIRS = 16
# Up to here, all 2^n coalitions cost about what those orders do.
MOST_ENUMERATED = 8
# The standard errors by which an estimate is taken to be off, at most.
MARGIN = 2


@dataclass(frozen=True)
class Attribution:
    """One row's Shapley values, and the two scores whose difference they make up."""

    contributions: Array
    at_row: float
    at_reference: float
    # Of an estimate: its standard errors, its orders, and the leading places that are sure.
    errors: Array | None = None
    orders: int = 0
    settled: int = 0


@dataclass(frozen=True)
class Plan:
    """The coalitions to score, and the differences to take.

    Coalition 0 is empty. Number `count` is full: it is the row itself.
    """

    count: int
    members: Callable[[Array], Array]  # coalitions' numbers -> [coalitions, columns] of bool
    before: Array  # [terms, columns]: the coalition that a column joins
    after: Array  # and the one that it then makes
    weights: Sequence[int]  # how many orders each term stands for


def every_order(columns: int) -> Plan:
    """All the coalitions. A coalition's number has a bit for each column that is in it.

    A given set of s other columns comes before a column in s! (n - 1 - s)! of the orders.
    """
    bits = 1 << np.arange(columns)
    others = np.arange(2 ** (columns - 1))[:, None]
    before = others % bits + others // bits * 2 * bits  # with a zero put in at the column's bit
    sizes = [term.bit_count() for term in range(len(others))]
    return Plan(
        count=2**columns - 1,
        members=lambda numbers: (numbers[:, None] & bits) != 0,
        before=before,
        after=before + bits,
        weights=[factorial(size) * factorial(columns - 1 - size) for size in sizes],
    )


def orders(columns: int, numbers: range) -> Array:
    """[orders, columns]: each column's place."""
    return np.array([_places(columns, number) for number in numbers], np.int32)


def with_reverses(places: Array) -> Array:
    """The orders, and then the reverse of each."""
    return np.concatenate([places, places.shape[1] - 1 - places])


def paired_orders(forward: Array) -> Plan:
    """Each order comes with its reverse, which shares any interaction of two columns evenly.

    Between the empty coalition and the full one are those of the first order, then the second's.
    """
    places = with_reverses(forward)
    per_order = forward.shape[1] - 1  # the coalitions that are neither empty nor full
    count = 1 + len(places) * per_order
    starts = np.arange(len(places))[:, None] * per_order

    def members(numbers: Array) -> Array:
        order, last_place = np.divmod(numbers[:, None] - 1, per_order)
        is_empty, is_full = order < 0, order == len(places)
        has_joined = places[order[:, 0] % len(places)] <= last_place
        return np.asarray((has_joined & ~is_empty) | is_full)

    return Plan(
        count=count,
        members=members,
        before=np.where(places == 0, 0, starts + places),
        after=np.where(places == per_order, count, starts + places + 1),
        weights=[1] * len(places),
    )


def contributions(plan: Plan, scores: Array) -> Array:
    """[rows, columns], from each row's float64 scores for coalitions 0 to `count`."""
    total = np.zeros((len(scores), plan.before.shape[1]))
    for weight, before, after in zip(plan.weights, plan.before, plan.after, strict=True):
        total += weight * (scores[:, after] - scores[:, before])
    return total / sum(plan.weights)


def pair_effects(plan: Plan, scores: Array) -> Array:
    """[rows, pairs, columns]: the mean effects along each order of `paired_orders` and back."""
    forward, back = np.split(scores[:, plan.after] - scores[:, plan.before], 2, axis=1)
    return np.asarray((forward + back) / 2)


def mean_and_error(effects: Array) -> tuple[Array, Array]:
    """[rows, columns] of each, from effects as [rows, references, pairs, columns].

    Every reference row has an equal part, so only the spread within each is an error.
    """
    _, references, pairs, _ = effects.shape
    means = ordered_sum(effects, 2) / pairs
    spread = effects - means[:, :, None]
    variances = ordered_sum(spread * spread, 2) / (pairs * (pairs - 1))
    return ordered_sum(means, 1) / references, np.sqrt(ordered_sum(variances, 1)) / references


def settled_places(weights: Array, errors: Array) -> Array:
    """For each row, how many of the largest weights stay above all later ones, errors and all."""
    ranked = np.argsort(-weights, axis=1, kind="stable")
    lowest = np.take_along_axis(weights - MARGIN * errors, ranked, 1)
    highest = np.take_along_axis(weights + MARGIN * errors, ranked, 1)
    highest_from_here_on = np.maximum.accumulate(highest[:, ::-1], axis=1)[:, ::-1]
    stays_ahead = lowest[:, :-1] >= highest_from_here_on[:, 1:]
    settled = np.logical_and.accumulate(stays_ahead, axis=1)
    return np.asarray(settled.sum(axis=1) + settled[:, -1])  # The last is settled with the others.


def ordered_sum(values: Array, axis: int) -> Array:
    """From first to last. The order of `np.sum` depends on the array's shape."""
    return np.asarray(np.cumsum(values, axis).take(-1, axis))


def _places(columns: int, pair: int) -> Array:
    """Each column's place in one order."""
    digests = [hashlib.sha256(b"%d %d" % (pair, column)).digest() for column in range(columns)]
    return np.argsort(sorted(range(columns), key=digests.__getitem__))
