from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest

from batchproof.explain.shapley import (
    contributions,
    every_order,
    mean_and_error,
    orders,
    paired_orders,
    settled_places,
)


def fixed_orders(columns):
    return paired_orders(orders(columns, range(16)))


def played(plan, game):
    members = plan.members(np.arange(plan.count + 1))
    return contributions(plan, np.array([[game(kept) for kept in members]], float))[0].tolist()


@pytest.mark.parametrize("columns", [1, 2, 5])
def test_enumeration_is_the_mean_effect_over_every_order(columns):
    worth = np.random.default_rng(0).integers(-99, 99, 2**columns).tolist()
    every, totals = list(permutations(range(columns))), [0] * columns
    for order in every:
        for place, column in enumerate(order):
            before = sum(1 << earlier for earlier in order[:place])
            totals[column] += worth[before | 1 << column] - worth[before]
    found = played(every_order(columns), lambda kept: worth[kept @ (1 << np.arange(columns))])
    assert found == [float(Fraction(total, len(every))) for total in totals]


def test_reversed_orders_are_exact_for_interactions_of_two():
    pairs = np.random.default_rng(0).integers(-9, 9, (10, 10))
    sampled, full = (played(p(10), lambda k: k @ pairs @ k) for p in (fixed_orders, every_order))
    assert sampled == full


def test_control_they_are_not_for_interactions_of_three():
    sampled, full = (played(p(10), lambda k: k[:3].all()) for p in (fixed_orders, every_order))
    assert sampled != full
    assert sum(sampled) == 1


def test_the_error_is_the_spread_of_the_mean_however_far_apart_the_references_lie():
    effects = np.random.default_rng(0).normal(size=(4000, 5, 2, 1)) + np.arange(5)[:, None, None]
    means, errors = mean_and_error(effects)
    assert np.mean(errors**2) == pytest.approx(means.var(), rel=0.06)


@pytest.mark.parametrize(
    ("weights", "errors", "settled"),
    [
        ([1, 9, 5], [0.5, 0.5, 0.5], 3),
        ([4, 9, 5], [0.5, 0.5, 0.5], 1),
        ([1, 9, 5], [4, 0.5, 0.5], 0),
        ([0, 9, 0], [0, 0.5, 0], 3),
    ],
)
def test_a_place_is_settled_once_no_later_column_could_take_it(weights, errors, settled):
    assert settled_places(np.array([weights]), np.array([errors])).tolist() == [settled]
