from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest

from batchproof.explain.shapley import contributions, every_order, fixed_orders


def played(plan, game):
    columns = plan.before.shape[1]
    members = np.vstack([plan.members(np.arange(plan.count)), np.ones(columns, bool)])
    return contributions(plan, np.array([[game(kept) for kept in members]], float))[0].tolist()


@pytest.mark.parametrize("columns", [1, 2, 5])
def test_enumeration_is_the_mean_effect_over_every_order(columns):
    worth = np.random.default_rng(0).integers(-99, 99, 2**columns).tolist()
    orders, totals = list(permutations(range(columns))), [0] * columns
    for order in orders:
        for place, column in enumerate(order):
            before = sum(1 << earlier for earlier in order[:place])
            totals[column] += worth[before | 1 << column] - worth[before]
    found = played(every_order(columns), lambda kept: worth[kept @ (1 << np.arange(columns))])
    assert found == [float(Fraction(total, len(orders))) for total in totals]


def test_reversed_orders_are_exact_for_interactions_of_two():
    pairs = np.random.default_rng(0).integers(-9, 9, (10, 10))
    sampled, full = (played(p(10), lambda k: k @ pairs @ k) for p in (fixed_orders, every_order))
    assert sampled == full


def test_control_they_are_not_for_interactions_of_three():
    sampled, full = (played(p(10), lambda k: k[:3].all()) for p in (fixed_orders, every_order))
    assert sampled != full
    assert sum(sampled) == 1
