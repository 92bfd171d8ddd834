"""A float that becomes a decision is rounded as its source rounds it."""

import math

import numpy as np
import pytest

from batchproof import InputError, load
from batchproof.compiler.analysis import float32_steps
from batchproof.compiler.analysis.float64 import run_float64
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.pipeline import compile_model
from tests.graphs import export, graph, plain, simple
from tests.rationals import rewritten

# Each row lies on a boundary: a tenth is not a float, so x * 10 is whole only once it is rounded.
TENTHS = {"x": (np.arange(1, 121, dtype=np.float32) / 10).reshape(-1, 3)}
DECISIONS = {
    "Cast": "i = Cast<to=7>(s); y = Cast<to=1>(i)",
    "Floor": "y = Floor(s)",
    "Ceil": "y = Ceil(s)",
    "Round": "h = Add(s, half); y = Round(h)",
    "Sign": "r = Round(s); d = Sub(s, r); y = Sign(d)",
    "Equal": "r = Round(s); e = Equal(s, r); y = Cast<to=1>(e)",
    "Less": "r = Round(s); e = Less(s, r); y = Cast<to=1>(e)",
    "an index": "i = Cast<to=7>(s); y = Gather(table, i)",
    "ArgMax": "r = Round(s); c = Concat<axis=1>(r, s); i = ArgMax<axis=1>(c); y = Cast<to=1>(i)",
}


def deciding(name):
    return simple(3, f"s = Mul(x, ten); {DECISIONS[name]}", ten=10.0, half=0.5, table=(200,))


def buckets(exact, farthest, count):
    """The relative positions of T5 and MPNet."""
    return graph(
        "(int64[N,L] ids) => (float[] y)",
        "size = Shape(ids); length = Gather(size, one); n = Range(zero, length, one);"
        "f = Cast<to=1>(n); ratio = Div(f, exact); l = Log(ratio); share = Div(l, whole);"
        "scaled = Mul(share, count); far = Cast<to=7>(scaled); near = Less(f, exact);"
        "bucket = Where(near, zero, far); sum = Add(ids, bucket); y = Cast<to=1>(sum)",
        zero=0,
        one=1,
        exact=float(exact),
        whole=math.log(farthest / exact),
        count=float(count),
    )


@pytest.mark.parametrize("name", DECISIONS)
def test_a_row_on_a_boundary_falls_as_in_the_source(name):
    model = deciding(name)
    compiled, truth = compile_model(model, arithmetic="exact"), plain(model)(TENTHS)["y"]
    assert (run_graph(compiled.lowered.graph, TENTHS, 64)["y"] == truth).all()
    assert (run_float64(compiled.traced.graph, TENTHS)["y"] == truth).all()


@pytest.mark.parametrize("name", DECISIONS)
def test_control_in_float64_it_falls_on_the_other_side(name, monkeypatch):
    monkeypatch.setattr(float32_steps, "_rounds", lambda node, types: False)
    model = deciding(name)
    assert (run_graph(rewritten(model).graph, TENTHS, 64)["y"] != plain(model)(TENTHS)["y"]).any()


@pytest.mark.parametrize("shape", [(8, 128, 8), (16, 128, 16), (8, 256, 8), (10, 1000, 20)])
def test_position_buckets_are_the_sources_at_every_distance(shape):
    model, rows = buckets(*shape), {"ids": np.zeros((1, 1100), np.int64)}
    compiled = compile_model(model, arithmetic="exact", max_length=1100)
    assert (run_graph(compiled.lowered.graph, rows, 1)["y"] == plain(model)(rows)["y"]).all()


@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_a_large_angle_is_the_sources(op, tmp_path):
    model = simple(50, f"a = Mul(x, k); y = {op}(a)", k=0.7)
    x = np.random.default_rng(0).normal(size=(7, 50)) * 10.0 ** np.arange(7)[:, None]
    loaded, x = load(export(model, tmp_path, arithmetic="exact").path), x.astype(np.float32)
    truth = getattr(np, op.lower())((x * np.float32(0.7)).astype(float))
    assert np.abs(loaded.run({"x": x})["y"] - truth).max() < 4e-8
    with pytest.raises(InputError, match=f"from the {op} node"):
        loaded.run({"x": x * 1000})


def test_a_rounding_that_overflows_into_other_arithmetic_refuses_the_row(tmp_path):
    model = simple(3, "s = Mul(x, k); f = Floor(s); d = Sub(s, f); y = Relu(d)", k=1e10)
    with pytest.raises(InputError, match="overflows or is not a number, from the Mul node"):
        load(export(model, tmp_path, arithmetic="exact").path).predict([[1e30, 1, 1]])
