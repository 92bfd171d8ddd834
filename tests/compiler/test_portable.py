import math
from fractions import Fraction

import numpy as np
import pytest

from batchproof.compiler.ir.portable import _snap, exp, log, product, total


@pytest.mark.parametrize("terms", [1, 128, 512, 513])
def test_a_product_is_the_same_in_any_order_even_with_every_term_near_its_limit(terms):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0.9, 1, (5, terms)), rng.uniform(0.9, 1, (terms, 7))
    order = rng.permutation(terms)
    assert product(a, b).tobytes() == product(a[:, order], b[order]).tobytes()
    np.testing.assert_allclose(product(a, b), a @ b, rtol=1e-12)
    if terms > 1:  # The control
        assert (a @ b).tobytes() != (a[:, order] @ b[order]).tobytes()


def test_float32_products_that_cancel_give_exactly_zero():
    a, b = np.random.default_rng(0).uniform(0.9, 1, (2, 250, 250)).astype(np.float32)
    both, opposed = np.hstack([a, a[:, ::-1]]), np.vstack([b, -b[::-1]])
    assert not product(both, opposed).any()
    assert (both @ opposed).any()  # The control
    np.testing.assert_allclose(product(a, b), a @ b, rtol=2e-6)


@pytest.mark.parametrize(("bits", "exact"), [(22, True), (24, False)])
def test_the_budget_makes_sums_equal_to_the_rationals_and_a_larger_one_does_not(bits, exact):
    rows = _snap(np.random.default_rng(0).uniform(0.9, 1, (8, 512)), -1, bits)
    true = [sum(Fraction(x) ** 2 for x in row) for row in rows.tolist()]
    assert ((rows @ rows.T).diagonal().tolist() == true) == exact


@pytest.mark.parametrize("count", [0, 1, 2, 7, 100])
def test_a_total_does_not_depend_on_how_the_array_lies_in_memory(count):
    x = np.random.default_rng(0).normal(size=(3, count))
    assert total(x, 1).tobytes() == total(x.T.copy(), 0).tobytes()
    np.testing.assert_allclose(total(x, -1), [math.fsum(row) for row in x], atol=1e-13)


def test_exp_and_log_are_as_accurate_as_libms():
    x = np.linspace(-60, 60, 1001)
    np.testing.assert_allclose(exp(x), np.exp(x), rtol=1e-14)
    np.testing.assert_allclose(log(np.exp(x)), x, atol=2e-14)
    assert (exp(np.zeros(1)), log(np.ones(1))) == (1, 0)
