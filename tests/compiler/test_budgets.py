"""No sum rounds: each primitive's worst case, at real sizes, against rational numbers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchproof.bundle.manifest import TensorSpec
from batchproof.compiler.exact import grid
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.operators import dense
from tests.graphs import rows_for, simple
from tests.operators import CASES
from tests.rationals import fractions, rewritten, rounded_sums

SIZES = [100, 768, 4096]


def near(top, shape, seed=0):
    """Values that have one sign, lie just under `top`, and use every bit."""
    return top * np.random.default_rng(seed).uniform(0.985, 0.9995, shape)


def large_rows(*shape):
    """Just over a power of two, where a grid has the most units."""
    scales = np.array([1.0, -(2.0**30), 2.0**-30, -1.0, 4.0, 0.5]).reshape(-1, *[1] * len(shape))
    return near(1.016, (6, *shape)) * scales


def with_weights(split):
    def build(x, terms):
        def multiply(x, w):
            return x.op("MatMul", w.T)

        return grid.product_with_weights(x, [1], near(2, (3, terms)), multiply, split=split)

    return build


def with_itself(split, product=grid.product_of_activations):
    def build(x, terms):
        return product(x, x.op("Transpose", perm=[0, 2, 1]), terms, split=split)

    return build


# Each primitive: how to call it, and its worst rows for a number of terms.
PRIMITIVES = {
    "exact_sum": (lambda x, n: grid.exact_sum(x, [1], n), large_rows),
    "sum_of_fractions": (lambda x, n: grid.sum_of_fractions(x, [1], n), lambda n: near(1, (6, n))),
    "product_with_weights": (with_weights(split=False), large_rows),
    "product_with_weights, split": (with_weights(split=True), large_rows),
    "product_of_activations": (with_itself(split=False), lambda n: large_rows(2, n)[:2]),
    "product_over_tokens": (
        with_itself(False, grid.product_over_tokens),
        lambda n: large_rows(2, n)[:2],
    ),
    "product_over_tokens, split": (
        with_itself(True, grid.product_over_tokens),
        lambda n: large_rows(2, n)[:2],
    ),
    "product_of_activations, split": (with_itself(split=True), lambda n: large_rows(2, n)[:2]),
}


def rounded(build, rows):
    spec = TensorSpec("x", rows.dtype.name, rows.shape[1:])
    dtype = np.float32 if rows.dtype == np.float32 else np.float64
    builder = Builder(Graph([spec], [], taken={"x", "y"}), dtype)
    builder.name_output(build(Value(builder, "x"), rows.shape[-1]), "y")
    return rounded_sums(builder.graph, {"x": rows})


@pytest.mark.parametrize("terms", SIZES)
@pytest.mark.parametrize("name", PRIMITIVES)
def test_no_worst_case_sum_rounds(name, terms):
    build, rows = PRIMITIVES[name]
    assert rounded(build, rows(terms)) == 0


@pytest.mark.parametrize("name", PRIMITIVES)
def test_control_a_budget_that_forgets_its_terms_rounds(name, monkeypatch):
    monkeypatch.setattr(grid, "bits_left", lambda total: grid.BUDGET)
    build, rows = PRIMITIVES[name]
    assert rounded(build, rows(768)) > 0


@pytest.mark.parametrize("name", PRIMITIVES)
def test_control_a_budget_overspent_by_six_bits_rounds(name, monkeypatch):
    monkeypatch.setattr(grid, "BUDGET", grid.BUDGET + 6)
    build, rows = PRIMITIVES[name]
    assert rounded(build, rows(1024)) > 0


def in_float32(over_tokens):
    def build(x, terms):
        turned = x.op("Transpose", perm=[0, 2, 1])
        return grid.float32_product(x, turned, terms, over_tokens=over_tokens)

    return build, lambda n: large_rows(2, n)


FLOAT32_PRIMITIVES = {
    "exact_sum": PRIMITIVES["exact_sum"],
    "sum_of_fractions": PRIMITIVES["sum_of_fractions"],
    "float32_product": in_float32(over_tokens=False),
    "float32_product, over tokens": in_float32(over_tokens=True),
}


def rounded_in_float32(name, terms):
    """A grid is finest when what sizes it is just under a power of two, so many sizes are tried."""
    build, rows = FLOAT32_PRIMITIVES[name]
    sizes = [1.0] if "fractions" in name else np.geomspace(0.5, 1, 12)
    return rounded(build, np.concatenate([rows(terms)[:1] * x for x in sizes]).astype(np.float32))


@pytest.mark.parametrize("terms", [32, 384, grid.MOST_FLOAT32_TERMS])
@pytest.mark.parametrize("name", FLOAT32_PRIMITIVES)
def test_no_worst_case_sum_rounds_in_float32(name, terms):
    assert rounded_in_float32(name, terms) == 0


@pytest.mark.parametrize("name", FLOAT32_PRIMITIVES)
def test_control_three_more_bits_round_in_float32(name, monkeypatch):
    monkeypatch.setattr(grid, "BUDGET", grid.BUDGET + 3)
    monkeypatch.setattr(grid, "_FLOAT32_UNITS", grid._FLOAT32_UNITS * 8)
    assert rounded_in_float32(name, 512) > 0


def rounded_integers(claimed):
    rows = np.random.default_rng(0).integers(2**62, 2**63, (1, 2**15))
    return rounded(lambda x, _: grid.sum_of_integers(x, [1], claimed), rows)


@pytest.mark.parametrize("terms", [2**15, 2**40])
def test_no_sum_of_integers_rounds(terms):
    assert rounded_integers(terms) == 0


def test_control_longer_limbs_make_a_sum_of_integers_round(monkeypatch):
    monkeypatch.setattr(grid, "_LONGEST_LIMB", 62)
    assert rounded_integers(claimed=1) > 0


def rounded_totals_of_leaves(trees, weights_a_leaf):
    """Each tree has one leaf, and their sum is just under a power of two."""
    owners = np.repeat(np.arange(trees), weights_a_leaf)
    weights = near(1 / len(owners), len(owners))
    leaves = grid.snap_leaves(weights, owners, owners, np.zeros_like(owners))
    assert np.abs(leaves - weights).max() < 2.0**-50
    return int((fractions(leaves.cumsum()) != fractions(leaves).cumsum()).sum())


@pytest.mark.parametrize("weights_a_leaf", [1, 8])
@pytest.mark.parametrize("trees", SIZES)
def test_no_sum_of_leaves_rounds(trees, weights_a_leaf):
    assert rounded_totals_of_leaves(trees, weights_a_leaf) == 0


def test_control_leaves_with_two_more_bits_round(monkeypatch):
    monkeypatch.setattr(grid, "BUDGET", grid.BUDGET + 2)
    assert rounded_totals_of_leaves(768, 1) > 0


def test_every_primitive_has_a_worst_case():
    summing = {name for name in vars(grid) if name.startswith(("sum_", "product_", "exact_"))}
    assert summing == {name.partition(",")[0] for name in PRIMITIVES} | {"sum_of_integers"}


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("large")])
def test_no_rule_has_a_sum_that_rounds(name, split):
    model = CASES[name]()
    exact = rewritten(model, split=split).graph
    rows = {name: abs(value) for name, value in rows_for(model, 1).items()}
    assert rounded_sums(exact, rows, needed=False) == 0


REAL_SIZES = {
    "LayerNormalization": (768, "y = LayerNormalization(x, s)"),
    "Softmax": (100, "k = Mul(x, small); y = Softmax(k)"),
    "ReduceMean": (4096, "k = Mul(x, third); y = ReduceMean(k, axes)"),
    "attention": ("2,512", "k = Mul(x, third); t = Transpose<perm=[0,2,1]>(k); y = MatMul(k, t)"),
}


def rounded_in_rule(name):
    shape, body = REAL_SIZES[name]
    model = simple(shape, body, s=(768,), small=0.01, third=1 / 3, axes=[1])
    rows = {"x": near(3.1, rows_for(model, 4)["x"].shape).astype(np.float32)}
    return rounded_sums(rewritten(model).graph, rows)


@pytest.mark.parametrize("name", REAL_SIZES)
def test_a_rule_gives_its_primitive_the_number_of_terms(name):
    assert rounded_in_rule(name) == 0


@pytest.mark.parametrize("name", REAL_SIZES)
def test_control_a_rule_whose_terms_are_not_counted_rounds(name, monkeypatch):
    monkeypatch.setattr(grid, "bits_left", lambda total: grid.BUDGET + 4)
    assert rounded_in_rule(name) > 0


def test_sums_of_transposed_layers_equal_rational_sums(monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 100)
    body = "t = Tanh(x); a = Gemm(t, w, c); r = Relu(a); d = Gemm(r, w); "
    body += "s = Relu(d); y = Gemm(s, last)"
    model = simple(12, body, w=(12, 12), c=(12,), last=(12, 2))
    exact = rewritten(model).graph
    assert [node.op for node in exact.nodes if node.op in ("Gemm", "Transpose")] == ["Gemm"] * 3
    assert rounded_sums(exact, rows_for(model, 8)) == 0


@given(st.integers(1, 200), st.integers(0, 30), st.integers(0, 2**32))
def test_no_sum_rounds_whatever_the_range_of_the_values(width, decades, seed):
    rng = np.random.default_rng(seed)
    weights, rows = (
        rng.normal(size=shape) * 10.0 ** rng.integers(-decades, decades + 1, shape)
        for shape in ((width, 8), (2, width))
    )
    exact = rewritten(simple(width, "y = MatMul(x, w)", w=weights))
    assert rounded_sums(exact.graph, {"x": rows.astype(np.float32)}) == 0
