"""Exact arithmetic: every operator, the proof that sums do not round, and each known trap."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.numpy_helper import from_array

from batchproof import BatchproofError, InputError, load
from batchproof.graphs.reading import input_specs
from batchproof.graphs.tracing import open_traced
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import run_session
from batchproof_training.export.checks import disagreement
from batchproof_training.export.conversion import convert
from batchproof_training.export.exact import dense, grid, rewrite
from batchproof_training.export.exact.rewrite import FAMILIES, ExactGraph, make_exact
from batchproof_training.export.prepare.tidy import tidy
from batchproof_training.graph import layout
from batchproof_training.graph.evaluate import run_graph
from tests.batches import changed
from tests.graphs import error, export, graph, plain, rows_for, simple
from tests.operators import CASES

fractions = np.frompyfunc(Fraction, 1, 1)


def as_graph(model):
    return tidy(model, input_specs(model, {})[0])


def rewritten(model, **options):
    source = convert(model, arithmetic="float32").served
    return make_exact(source, layout.trace(source, rows_for(model)), **options)


def traced(graph, rows):
    return graph.constants | rows | run_session(open_traced(graph.to_model()), rows)


def rounded_sums(graph, rows):
    """How many results of the graph's products and sums differ from their rational values."""
    values, count, sums = traced(graph, rows), 0, 0
    for node in graph.nodes:
        if node.op in ("MatMul", "Gemm"):
            a, b, *bias = (fractions(values[name]) for name in node.inputs)
            a, b = (m.T if node.attrs.get(t) else m for m, t in ((a, "transA"), (b, "transB")))
            truth = a @ b + sum(bias)
        elif node.op == "ReduceSum":
            truth = fractions(values[node.inputs[0]]).sum(tuple(values[node.inputs[1]]))
        else:
            continue
        count += int((fractions(values[node.output]).ravel() != truth.ravel()).sum())
        sums += truth.size
    assert sums
    return count


def worst_case(width=256):
    """Weights and rows that all have one sign, are near their largest, and use every bit."""
    rng = np.random.default_rng(0)
    model = graph(f"(double[N,{width}] x) => (double[] y)", "y = MatMul(x, w)")
    model.graph.initializer.append(from_array(rng.uniform(1.97, 1.999, (width, 10)), "w"))
    rows = rng.uniform(1.0, 1.01, (60, width)) * 2.0 ** rng.integers(-30, 30, (60, 1))
    return model, {"x": rows * rng.choice([-1, 1], (60, 1))}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_keeps_its_values_and_its_bytes(name, device, tmp_path):
    model = CASES[name]()
    bundle, rows = export(model, tmp_path, arithmetic="exact"), rows_for(model, 19)
    on_cpu = Engine(bundle, device="cpu", threads=1).run(rows)
    engine = Engine(bundle, device=device, threads=3)
    for output, truth in plain(model)(rows).items():
        assert error(on_cpu[output], truth) < 5e-6
    assert changed(engine.run, rows, [[7], [3, 3, 18], range(19)], on_cpu) == 0


SUMMING = ["Gemm", "attention", "Conv 1-D", "LayerNormalization", "Softmax", "ReduceMean"]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", [*SUMMING, "Conv strided dilated grouped", "MatMul from the left"])
def test_float64_sums_equal_rational_sums(name, split):
    model = CASES[name]()
    assert rounded_sums(rewritten(model, split=split).graph, rows_for(model, 2)) == 0


def test_sums_of_transposed_layers_equal_rational_sums(monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 100)
    body = "a = Gemm(x, w, c); r = Relu(a); d = Gemm(r, w); s = Relu(d); y = Gemm(s, last)"
    model = simple(12, body, w=(12, 12), c=(12,), last=(12, 2))
    exact = rewritten(model).graph
    assert [node.op for node in exact.nodes if node.op in ("Gemm", "Transpose")] == ["Gemm"] * 3
    assert rounded_sums(exact, rows_for(model, 8)) == 0


@given(st.integers(1, 200), st.integers(0, 30), st.integers(0, 2**32))
def test_no_sum_rounds_whatever_the_range_of_the_values(width, decades, seed):
    rng = np.random.default_rng(seed)
    weights, rows = (
        rng.normal(size=shape) * 10.0 ** rng.integers(-decades, decades + 1, shape)
        for shape in ((width, 3), (4, width))
    )
    exact = rewritten(simple(width, "y = MatMul(x, w)", w=weights))
    assert rounded_sums(exact.graph, {"x": rows.astype(np.float32)}) == 0


def test_no_worst_case_sum_rounds():
    model, rows = worst_case()
    assert rounded_sums(rewritten(model).graph, rows) == 0


def test_control_three_more_bits_make_worst_case_sums_round(monkeypatch):
    monkeypatch.setattr(grid, "BUDGET", grid.BUDGET + 3)
    model, rows = worst_case()
    assert rounded_sums(rewritten(model).graph, rows) > 100


def test_control_plain_float64_only_looks_exact():
    model = simple(
        300,
        "d = Cast<to=11>(x); e = Cast<to=11>(w); p = MatMul(d, e); y = Cast<to=1>(p)",
        w=(300, 4),
    )
    rows, lucky = rows_for(model), as_graph(model)
    assert changed(plain(model), rows) == 0
    assert rounded_sums(lucky, rows) > 100
    assert disagreement(ExactGraph(lucky, ["p"]), rows, 64) is not None


def test_a_bias_is_never_the_start_of_a_sum():
    model = simple(40, "y = Gemm(x, w, c)", w=(40, 6), c=np.full(6, 1e-9 / 3))
    exact = rewritten(model)
    assert {len(node.inputs) for node in exact.graph.nodes if node.op in ("Gemm", "MatMul")} == {2}
    assert disagreement(exact, rows_for(model), 64) is None


TEMPTING = [
    ("r = Div(k, x); t = Tanh(x); y = Mul(r, t)", 1.0),
    ("t = Tanh(x); p = MatMul(t, w); y = Mul(p, k)", 0.3),
    ("t = Tanh(x); p = MatMul(t, w); y = Add(p, k)", np.full(60, 1e-9 / 3)),
    ("t = Tanh(x); p = MatMul(t, w); y = Add(t, p)", 0.0),
    ("s = Div(x, k); y = MatMul(s, w)", 3.0),
    ("r = Relu(x); y = Clip(r, k)", 0.1),
]


@pytest.mark.parametrize(("body", "k"), TEMPTING)
def test_the_optimiser_finds_nothing_to_change(body, k):
    model = simple(60, body, w=(60, 60), k=k)
    assert disagreement(rewritten(model), rows_for(model), 64) is None


@pytest.mark.parametrize(("op", "k"), [("Mul", 1 + 2**-30), ("Div", 1 + 2**-30), ("Add", 1e-60)])
def test_the_optimiser_deletes_no_step(op, k):
    model = graph("(double[N,6] x) => (double[] y)", f"a = Abs(x); b = {op}(a, k); y = Sqrt(b)")
    model.graph.initializer.append(from_array(np.array(k), "k"))
    assert disagreement(rewritten(model), {"x": np.array([[-2.0, -3, -5, -7, 0, 0]])}, 1) is None


def test_control_without_the_last_pass_the_optimiser_changes_bits(monkeypatch):
    monkeypatch.setattr(rewrite, "dodge_optimiser", lambda graph: None)
    model = simple(60, TEMPTING[0][0], k=1.0)
    found = disagreement(rewritten(model), rows_for(model), 64)
    assert found == "onnxruntime with its optimiser on"


@pytest.mark.parametrize(("shape", "op", "more"), [("8", "MatMul", ()), ("8,5", "Conv", (1,))])
def test_a_feature_a_million_times_its_neighbours_costs_no_accuracy(shape, op, more):
    weights = np.random.default_rng(0).normal(size=(8, 8, *more))
    weights[(slice(None), 3) if more else 3] /= 1e6
    model = simple(shape, f"y = {op}(x, w)", w=weights)
    rows = rows_for(model)
    rows["x"][:, 3] *= 1e6
    conversion = convert(model, arithmetic="exact", rows=rows)
    assert (conversion.notes, conversion.error < 1e-6) == ([], True)


def test_control_unbalanced_channels_are_repeatably_wrong_and_the_gate_sees_it(monkeypatch):
    monkeypatch.setattr(dense, "balance", lambda weights: None)
    weights = np.random.default_rng(0).normal(size=(8, 8))
    weights[3] /= 1e13
    model = simple(8, "y = MatMul(x, w)", w=weights)
    rows = rows_for(model)
    rows["x"][:, 3] *= 1e13
    assert error(run_graph(rewritten(model).graph, rows, 64)["y"], plain(model)(rows)["y"]) > 0.01
    with pytest.raises(BatchproofError, match="from float64, over the limit of 1e-05"):
        convert(model, arithmetic="exact", rows=rows)


def test_negative_zero_and_subnormal_outputs_come_out_as_zero(tmp_path):
    model = simple(13, "y = Max(x, zero)", zero=0.0)
    rows = {"x": np.float32([[-0.0] * 13, [1e-40] * 13] * 9)}
    assert plain(model)(rows)["y"].view(np.uint32).any()
    assert not load(export(model, tmp_path).path).run(rows)["y"].view(np.uint32).any()


@pytest.mark.parametrize("name", ["Softmax", "Sigmoid", "Tanh", "Gelu", "Softplus", "attention"])
def test_no_intermediate_comes_near_the_subnormal_range_or_overflows(name):
    model = CASES[name]()
    x = rows_for(model, 1)["x"]
    rows = {"x": np.concatenate([x * np.float32(s) for s in (0, 1e-44, 1e-20, 200, 1e37)])}
    for value in traced(rewritten(model).graph, rows).values():
        if value.dtype == np.float64:
            assert np.isfinite(value).all()
            assert np.abs(value[value != 0]).min(initial=1) > 2.0**-900


def test_a_column_of_zero_weights_gives_its_bias(tmp_path):
    model = simple(2, "y = Gemm(x, w, c)", w=[[0.0, 1], [0, 2]], c=[0.25, 0])
    answer = load(export(model, tmp_path, arithmetic="exact").path).predict([[3, 4]])
    assert answer[0]["prediction"] == [0.25, 11]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_is_refused(models, value):
    with pytest.raises(InputError, match=r"row 1, column 'x\[2\]'.* not a finite number"):
        load(models / "sums").predict(np.float32([[1, 2, 3], [1, 2, value]]))


def test_a_nan_made_inside_is_not_lost_in_a_maximum(tmp_path):
    model = simple(9, "a = Add(x, k); s = Sqrt(a); y = ReduceMax(s, axes)", axes=[1], k=10.0)
    loaded = load(export(model, tmp_path, arithmetic="exact").path)
    for place in range(9):
        rows = np.ones((3, 9), np.float32)
        rows[1, place] = -11
        with pytest.raises(InputError, match="In row 1: The model's output overflows or is not"):
            loaded.predict(rows)


def test_a_node_with_no_exact_form_means_float32_and_is_named():
    model = simple(4, "[wave] y = Sin(x)")
    conversion = convert(model)
    assert conversion.arithmetic == "float32"
    assert conversion.notes == [
        "Using float32, because there is no exact form for Sin node 'wave'."
    ]
    with pytest.raises(BatchproofError, match="no exact form for Sin node 'wave'"):
        convert(model, arithmetic="exact")


def test_the_docs_list_the_operators_that_the_code_has(root):
    lines = [f"| {name} | {', '.join(sorted(rules))} |" for name, rules in FAMILIES.items()]
    table = "\n".join(["| Family | Operators |", "| --- | --- |", *lines])
    assert f"{table}\n\n" in (root / "docs/export.md").read_text(), f"Put this there:\n{table}"
