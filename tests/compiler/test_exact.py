"""Exact arithmetic: every operator, and each known trap."""

import json

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from batchproof import BatchproofError, InputError, load
from batchproof.compiler.acceptance import disagreement
from batchproof.compiler.lowering import lower
from batchproof.compiler.lowering.lower import ExactGraph
from batchproof.compiler.options import Options
from batchproof.compiler.pipeline import compile_model, fold, read, trace
from batchproof.runtime.engine import Engine
from tests.batches import changed
from tests.graphs import error, export, graph, plain, rows_for, simple
from tests.operators import CASES
from tests.rationals import rewritten, rounded_sums, traced


def as_graph(model):
    return read(model, Options()).graph


@pytest.mark.parametrize("name", CASES)
def test_an_operator_keeps_its_values_and_its_bytes(name, device, tmp_path):
    model = CASES[name]()
    bundle, rows = export(model, tmp_path, arithmetic="exact"), rows_for(model, 19)
    on_cpu = Engine(bundle, device="cpu", threads=1).run(rows)
    engine = Engine(bundle, device=device, threads=3)
    for output, truth in plain(model)(rows).items():
        assert error(on_cpu[output], truth) < 5e-6
    assert changed(engine.run, rows, [[7], [3, 3, 18], range(19)], on_cpu) == 0


def test_control_plain_float64_only_looks_exact():
    model = simple(
        300,
        "d = Cast<to=11>(x); e = Cast<to=11>(w); p = MatMul(d, e); y = Cast<to=1>(p)",
        w=(300, 4),
    )
    rows, lucky = rows_for(model), as_graph(model)
    assert changed(plain(model), rows) == 0
    assert rounded_sums(lucky, rows) > 100
    assert disagreement(ExactGraph(lucky, ["p"], "full"), rows, 64) is not None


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


def tiny_step(op, k):
    model = graph("(double[N,6] x) => (double[] y)", f"a = Abs(x); b = {op}(a, k); y = Sqrt(b)")
    model.graph.initializer.append(from_array(np.array(k), "k"))
    return disagreement(rewritten(model), {"x": np.array([[-2.0, -3, -5, -7, 0, 0]])}, 1)


@pytest.mark.parametrize(("op", "k"), [("Mul", 1 + 2**-30), ("Div", 1 + 2**-30), ("Add", 1e-60)])
def test_the_optimiser_deletes_no_step(op, k):
    assert tiny_step(op, k) is None


def test_control_without_the_last_pass_the_optimiser_changes_bits(monkeypatch):
    monkeypatch.setattr(lower, "dodge_optimiser", lambda graph: None)
    assert tiny_step("Mul", 1 + 2**-30) == "onnxruntime with its optimiser on"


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
    with pytest.raises(
        InputError, match=r"row 1, column 'x\[2\]'.* (not a finite number|is missing)"
    ):
        load(models / "sums").predict(np.float32([[1, 2, 3], [1, 2, value]]))


def test_a_nan_made_inside_is_not_lost_in_a_maximum(tmp_path):
    model = simple(9, "a = Add(x, k); s = Sqrt(a); y = ReduceMax(s, axes)", axes=[1], k=10.0)
    loaded = load(export(model, tmp_path, arithmetic="exact").path)
    for place in range(9):
        rows = np.ones((3, 9), np.float32)
        rows[1, place] = -11
        with pytest.raises(InputError, match="In row 1: The model's output overflows or is not"):
            loaded.predict(rows)


@pytest.mark.parametrize("bad", range(3))
@pytest.mark.parametrize("order", ["[1,0,2]", "[0,1,2]", "[2,0,1]"])
def test_a_bad_row_is_blamed_wherever_its_values_lie(order, bad, tmp_path):
    shape = [[-1, 4, 4][axis] for axis in json.loads(order)]
    body = (
        f"t = Transpose<perm={order}>(x); f = Reshape(t, flat); s = Sqrt(f); "
        f"u = Reshape(s, back); y = Transpose<perm={np.argsort(json.loads(order)).tolist()}>(u)"
    )
    bundle = export(simple("4,4", body, flat=[-1, 4], back=shape), tmp_path, arithmetic="exact")
    rows = np.ones((3, 4, 4), np.float32)
    rows[bad, 1, 2] = -1
    answers = Engine(bundle).run({"x": rows})["y"]
    assert np.isnan(answers).any(axis=(1, 2)).tolist() == [row == bad for row in range(3)]
    with pytest.raises(InputError, match=f"In row {bad}: .* Sqrt"):
        load(bundle.path).predict(rows)


def test_a_model_with_only_labels_refuses_a_row_that_has_none(tmp_path):
    model = graph("(float[N,3] x) => (int64[] y)", "s = Sqrt(x); y = ArgMax<axis=1>(s)")
    with pytest.raises(InputError, match=r"In row 1: .* Sqrt"):
        load(export(model, tmp_path, arithmetic="exact").path).predict([[1, 2, 3], [1, -2, 3]])


def test_a_row_whose_mask_hides_everything_is_refused(tmp_path):
    body = "k = Less(x, low); m = Where(k, hidden, x); y = Softmax(m)"
    model = simple(3, body, low=-9.0, hidden=-np.inf)
    loaded = load(export(model, tmp_path, arithmetic="exact").path)
    assert loaded.predict([[-10, 1, 1]])[0]["y"] == [0, 0.5, 0.5]
    with pytest.raises(InputError, match=r"In row 0: .* Softmax"):
        loaded.predict([[-10, -10, -10]])


def test_spelled_out_layers_are_made_whole():
    model = CASES["large layers behind a spelled-out layer norm and Gelu"]()
    ops = [node.op for node in fold(trace(read(model, Options()))).graph.nodes]
    assert ops == ["LayerNormalization", "MatMul", "Add", "Gelu", "MatMul"]


def test_a_recurrent_layer_keeps_one_copy_of_its_weights():
    body = "t = Transpose<perm=[1,0,2]>(x); a, h = GRU<hidden_size=90>(t, w, r); "
    model = simple("12,3", body + "y = Transpose<perm=[1,0,2]>(h)", w=(1, 270, 3), r=(1, 270, 90))
    stored = sum(value.size for value in rewritten(model).graph.constants.values())
    assert 270 * 90 < stored < 1.3 * 270 * 90


def test_a_node_with_no_exact_form_means_float32_and_is_named():
    model = simple(4, "[wave] y = Sinh(x)")
    conversion = compile_model(model)
    assert conversion.lowered.arithmetic == "float32"
    assert conversion.stats.fallback[0].endswith("no exact form for Sinh node 'wave'.")
    with pytest.raises(BatchproofError, match="no exact form for Sinh node 'wave'"):
        compile_model(model, arithmetic="exact")


def test_a_fallback_names_every_operator_and_inspect_keeps_the_reason(cli, tmp_path):
    ops = ["Atan", "Sinh", "Atan", "Sinh", "Sinh", "Atan"]
    steps = "".join(f"[n{i}] t{i + 1} = {op}(t{i}); " for i, op in enumerate(ops))
    export(simple(4, f"t0 = Relu(x); {steps}y = Relu(t6)"), tmp_path)
    shown = cli("inspect", tmp_path).out
    assert "no exact form for Atan, Sinh." in shown
    assert "Atan, 3 nodes, from 'n0'. Write it with other operators" in shown


def test_the_error_says_when_its_reference_is_not_all_float64(cli, tmp_path):
    export(CASES["LSTM"](), tmp_path)
    assert "float64, with onnxruntime's own float32 for LSTM:" in cli("inspect", tmp_path).out


@pytest.mark.parametrize(("axis", "flattened"), [(2, False), (1, True)])
def test_a_flattened_softmax_is_made_whole_only_along_the_last_axis(axis, flattened):
    body = f"s = Shape(x); f = Flatten<axis={axis}>(x); p = Softmax(f); y = Reshape(p, s)"
    model = simple("3,5", body)
    exact, rows = rewritten(model).graph, rows_for(model)
    assert (fold(trace(read(model, Options()))).graph.nodes[0].op != "Softmax") == flattened
    assert error(traced(exact, rows)["y"], plain(model)(rows)["y"]) < 1e-6
