"""Whatever a row holds, each output is accurate, or the row is refused."""

import math

import numpy as np
import pytest

from batchproof import BatchproofError, InputError, load
from batchproof.bundle.manifest import PASSED
from batchproof.compiler import acceptance
from batchproof.compiler.analysis.float64 import run_float64
from batchproof.compiler.exact import accuracy
from batchproof.compiler.operators import dense
from batchproof.compiler.options import Options
from batchproof.compiler.pipeline import compile_model, read
from batchproof.runtime.engine import Engine
from tests.graphs import export, plain, rows_for, simple


def weights(shape, density):
    rng = np.random.default_rng(1)
    return rng.normal(0, (shape[0] * density) ** -0.5, shape) * (rng.random(shape) < density)


def layer(width, density):
    return simple(width, "p = MatMul(x, w); y = Sigmoid(p)", w=weights((width, width), density))


MODELS = {
    **{
        f"{width} wide, {density:.0%} dense": lambda w=width, d=density: layer(w, d)
        for width in (8, 64, 300)
        for density in (1, 0.2)
    },
    "two layers": lambda: simple(
        200,
        "a = MatMul(x, v); r = Relu(a); p = MatMul(r, w); y = Tanh(p)",
        v=weights((200, 100), 0.02),
        w=weights((100, 400), 0.05),
    ),
    "small Conv": lambda: simple("2,30", "c = Conv(x, w); y = Tanh(c)", w=(3, 2, 3)),
    "large Conv": lambda: simple("8,200", "c = Conv(x, w); y = Tanh(c)", w=(16, 8, 3)),
    "activations": lambda: simple("6,6", "r = Relu(x); p = MatMul(x, r); y = Sigmoid(p)"),
}


def heavy_tailed(model, count=300):
    """Ordinary rows with a few values of any size, and rows from a Cauchy distribution."""
    rng = np.random.default_rng(2)
    x = rows_for(model, count)["x"]
    flat = x.reshape(count, -1)
    for row in flat[: count * 2 // 3]:
        row[rng.integers(0, len(row), rng.integers(1, 4))] = 10 ** rng.uniform(1, 16)
    flat[count * 2 // 3 :] = rng.standard_cauchy(flat[count * 2 // 3 :].shape)
    return {"x": x}


def judged(model, out):
    """The rows that are answered, and the largest error of one output beyond float32's."""
    bundle, rows = export(model, out, arithmetic="exact"), heavy_tailed(model)
    ours = Engine(bundle, device="cpu").run(rows)
    answered = ours.get(PASSED, np.zeros(300)) == len(bundle.manifest.checks)
    truth = run_float64(read(model, Options()).graph, rows)["y"]
    excess = np.abs(ours["y"] - truth) - 4 * np.abs(plain(model)(rows)["y"] - truth)
    return answered, excess[answered].max()


@pytest.mark.parametrize("name", MODELS)
def test_each_output_of_a_heavy_tailed_row_is_accurate_or_the_row_is_refused(name, tmp_path):
    answered, excess = judged(MODELS[name](), tmp_path)
    assert excess < 2.0**-13
    assert answered.sum() > 20


@pytest.mark.parametrize("name", ["two layers", "300 wide, 20% dense", "large Conv"])
def test_control_without_the_check_some_outputs_are_far_off(name, monkeypatch, tmp_path):
    monkeypatch.setattr(accuracy, "require", lambda *_: None)
    monkeypatch.setattr(acceptance, "hard_rows", lambda *_: [])
    assert judged(MODELS[name](), tmp_path)[1] > 0.01


def test_exports_judge_tries_rows_that_show_a_missing_check(monkeypatch):
    assert not compile_model(layer(300, 0.2)).lowered.split
    monkeypatch.setattr(accuracy, "require", lambda *_: None)
    assert compile_model(layer(300, 0.2)).lowered.split


@pytest.mark.parametrize("name", MODELS)
def test_no_ordinary_row_is_refused(name, tmp_path):
    model = MODELS[name]()
    rows = rows_for(model, 500)["x"] * np.float32(10)
    assert len(load(export(model, tmp_path).path).predict(rows)) == 500


def test_a_row_that_is_large_throughout_is_answered(tmp_path):
    model = simple(300, "y = MatMul(x, w)", w=weights((300, 300), 1))
    rows = {"x": rows_for(model, 200)["x"] * np.float32(1e20)}
    answers = load(export(model, tmp_path).path).run(rows)["y"]
    assert np.abs(answers - plain(model)(rows)["y"]).max() < 1e20 * 1e-5


@pytest.mark.parametrize("sentinel", [99999999, -1e30, 3e38])
def test_a_sentinel_leaves_the_other_outputs_alone(sentinel, tmp_path):
    model = simple(4, "p = MatMul(x, w); y = Sigmoid(p)", w=[[1, 0], [0, 1], [0, -1], [0, 0.5]])
    (answer,) = load(export(model, tmp_path).path).predict([[sentinel, 0.3, -0.7, 0.4]])
    assert answer["y"] == pytest.approx([int(sentinel > 0), 0.7685248], abs=1e-7)


def test_a_refused_row_is_named_and_calibrating_on_such_rows_cures_it(tmp_path):
    model = layer(300, 0.2)
    rows = rows_for(model)
    rows["x"][1::5, 7] = 99999999
    with pytest.raises(
        InputError, match=r"In row 1: A value is too large .* MatMul .* --calibrate"
    ):
        load(export(model, tmp_path).path).run(rows)
    answers = load(export(model, tmp_path, rows=rows).path).run(rows)["y"]
    assert np.abs(answers - plain(model)(rows)["y"]).max() < 1e-5


def test_advice_works_for_a_sentinel_that_the_sample_of_calibration_rows_misses(tmp_path):
    model = layer(300, 0.2)
    rows = rows_for(model, 1500)
    rows["x"][2, 7] = 99999999
    answers = load(export(model, tmp_path, rows=rows).path).run(rows)["y"]
    assert np.abs(answers - plain(model)(rows)["y"]).max() < 1e-5


def test_a_row_that_splitting_cannot_hold_gets_other_advice_which_works(tmp_path):
    model = layer(300, 0.2)
    rows = rows_for(model)
    rows["x"][1, 7] = 1e20
    with pytest.raises(InputError, match=r"In row 1: .* with --arithmetic float32"):
        load(export(model, tmp_path, rows=rows).path).run(rows)
    answers = load(export(model, tmp_path, rows=rows, arithmetic="float32").path).run(rows)["y"]
    assert np.abs(answers - plain(model)(rows)["y"]).max() < 1e-5


HIDDEN_CONSTANTS = {
    "a factor": "t = Tanh(x); s = Sub(t, near); r = Relu(s); m = Mul(r, huge); h = Add(m, t)",
    "a stand-in": "t = Tanh(x); c = Greater(x, far); h = Where(c, huge, t)",
    "a wide clip": "m = Min(x, huge); h = Max(m, low)",
}


@pytest.mark.parametrize("size", [1e5, 1e9, 1e14])
@pytest.mark.parametrize("name", HIDDEN_CONSTANTS)
def test_a_large_constant_that_ordinary_rows_do_not_reach_is_counted(name, size, tmp_path):
    w = weights((8, 4), 1)
    w[0] = 0
    constants = {"near": 1 - 2.0**-14, "far": 20.0, "low": -9.0, "huge": size}
    model = simple(8, f"{HIDDEN_CONSTANTS[name]}; y = MatMul(h, w)", w=w, **constants)
    bundle, rows = export(model, tmp_path, arithmetic="exact"), rows_for(model, 4)
    rows["x"][1:, 0] = 1e15
    ours = Engine(bundle, device="cpu").run(rows)["y"]
    wrong = np.abs(ours - plain(model)(rows)["y"]) > 1e-5  # A refused row's are NaN.
    assert (np.isfinite(ours[0]).all(), wrong.any()) == (True, False)


@pytest.mark.parametrize("op", ["Tanh", "Erf", "Sigmoid", "Softplus", "Softsign"])
def test_a_function_is_accurate_at_every_size(op, tmp_path):
    model = simple(2, f"y = {op}(x)")
    rows = {"x": (np.logspace(-30, 1.9, 500)[:, None] * [1, -1]).astype(np.float32)}
    truth = {
        "Erf": np.vectorize(math.erf), "Tanh": np.tanh, "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Softplus": lambda x: np.logaddexp(x, 0), "Softsign": lambda x: x / (1 + abs(x)),
    }[op](rows["x"].astype(float))  # fmt: skip
    assert np.abs(load(export(model, tmp_path).path).run(rows)["y"] / truth - 1).max() < 1e-5


def lopsided(op, times):
    """A layer in which one input is `times` the others, and its weights as much smaller."""
    w = weights((200, 200), 1)
    w[3] /= times
    model = simple(
        "200,5" if op == "Conv" else 200, f"y = {op}(x, w)", w=w.T[..., None] if op == "Conv" else w
    )
    rows = rows_for(model)
    rows["x"][:, 3] *= times
    return compile_model(model, arithmetic="exact", rows=rows)


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
def test_a_feature_far_larger_than_its_neighbours_costs_no_accuracy(op):
    compiled = lopsided(op, 1e13)
    assert (compiled.notes, compiled.lowered.error < 1e-6) == ([], True)


def test_control_unbalanced_channels_do_not_pass_export(monkeypatch):
    monkeypatch.setattr(dense, "balance", lambda weights: None)
    with pytest.raises(BatchproofError, match="Cannot export in exact arithmetic"):
        lopsided("MatMul", 1e13)
