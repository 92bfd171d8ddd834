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

# Changing either changes the reasons that every stored model gives.
ORDERS = 32
# Up to here, all 2^n coalitions cost about what the fixed orders do.
MOST_ENUMERATED = 8


@dataclass(frozen=True)
class Plan:
    """The coalitions to score, and the differences to take.

    Coalition 0 is empty. Number `count` is full: it is the row itself, and need not be made up.
    """

    method: str
    count: int
    members: Callable[[Array], Array]  # coalitions' numbers -> [coalitions, columns] of bool
    before: Array  # [terms, columns]: the coalition that a column joins
    after: Array  # and the one that it then makes
    weights: Sequence[int]  # how many orders each term stands for


def plan_for(columns: int) -> Plan:
    return every_order(columns) if columns <= MOST_ENUMERATED else fixed_orders(columns)


def every_order(columns: int) -> Plan:
    """A coalition's number has a bit for each column. One of s others precedes in s!(n-1-s)!."""
    bits, others = 1 << np.arange(columns), np.arange(2 ** (columns - 1))[:, None]
    before = others % bits + others // bits * 2 * bits  # with a zero put in at the column's bit
    sizes = [term.bit_count() for term in range(len(others))]
    return Plan(
        "Shapley values over every order of the columns",
        2**columns - 1,
        lambda numbers: numbers[:, None] & bits != 0,
        before,
        before + bits,
        [factorial(size) * factorial(columns - 1 - size) for size in sizes],
    )


def fixed_orders(columns: int) -> Plan:
    """Each order comes with its reverse, which shares any interaction of two columns evenly."""
    forward = np.array([_places(columns, pair) for pair in range(ORDERS // 2)], np.int32)
    places = np.concatenate([forward, columns - 1 - forward])
    inner = columns - 1  # the coalitions along an order that are neither empty nor full
    count, first = 1 + ORDERS * inner, np.arange(ORDERS)[:, None] * inner

    def members(numbers: Array) -> Array:
        order, last = np.divmod(numbers[:, None] - 1, inner)
        kept: Array = (places[order[:, 0]] <= last) & (order >= 0)
        return kept

    return Plan(
        f"Shapley values over {ORDERS} fixed orders of the columns",
        count,
        members,
        np.where(places == 0, 0, first + places),
        np.where(places == inner, count, first + places + 1),
        [1] * ORDERS,
    )


def contributions(plan: Plan, scores: Array) -> Array:
    """[rows, columns], from each row's float64 scores for coalitions 0 to `count`."""
    total = np.zeros((len(scores), plan.before.shape[1]))
    for weight, before, after in zip(plan.weights, plan.before, plan.after, strict=True):
        total += weight * (scores[:, after] - scores[:, before])
    return total / sum(plan.weights)


def _places(columns: int, pair: int) -> Array:
    """Each column's place in one order."""
    digests = [hashlib.sha256(b"%d %d" % (pair, column)).digest() for column in range(columns)]
    return np.argsort(sorted(range(columns), key=digests.__getitem__))
