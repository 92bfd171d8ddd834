"""Exporting with an open length: what padding does to the float64 bits, and export's verdict."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from batchproof import BatchproofError
from batchproof.compiler.exact import functions, grid
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.pipeline import compile_model
from batchproof.tensors import changed_rows
from tests.bert import POSITIONS, VOCABULARY, bert
from tests.core.runtime.faults import with_fault
from tests.graphs import error, graph, plain, simple


def tokens(length, padded, count=24):
    ids = np.random.default_rng(length).integers(1, len(VOCABULARY), (count, length))
    rows = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}
    return {name: np.pad(x, [(0, 0), (0, padded - length)]) for name, x in rows.items()}


def changed_by_padding(compiled, length, padded):
    wide = replace(compiled.lowered.graph, outputs=compiled.lowered.wide_outputs)
    return changed_rows(*(run_graph(wide, tokens(length, n), 24) for n in (length, padded))).sum()


@pytest.fixture(scope="module", params=["mean", "cls"])
def embedder(request):
    return compile_model(bert(), max_length=POSITIONS, pooling=request.param, normalize=True)


@pytest.mark.parametrize(("length", "padded"), [(1, 2), (3, 64), (17, 18), (40, 55)])
def test_padding_changes_no_float64_bit_of_a_transformer(embedder, length, padded):
    assert embedder.length.padding
    assert changed_by_padding(embedder, length, padded) == 0


def test_control_a_grid_along_the_tokens_sees_the_padding_and_export_notices(monkeypatch):
    monkeypatch.setattr(grid, "product_over_tokens", grid.product_of_activations)
    compiled = compile_model(bert(), max_length=POSITIONS, pooling="mean")
    assert changed_by_padding(compiled, 3, 64) > 20
    assert not compiled.length.padding


def test_pooling_and_normalising_give_what_numpy_does():
    rows = tokens(9, 12)
    (hidden,) = plain(bert())(rows).values()
    for pooling, pooled in (("mean", hidden[:, :9].mean(axis=1)), ("cls", hidden[:, 0])):
        compiled = compile_model(bert(), max_length=POSITIONS, pooling=pooling, normalize=True)
        truth = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        assert error(run_graph(compiled.lowered.graph, rows, 24)["embedding"], truth) < 5e-6


def test_an_input_that_tells_a_row_from_its_padding_is_found():
    assert compile_model(bert(), max_length=POSITIONS).length.masks == ("attention_mask",)


def test_a_length_past_the_models_positions_is_refused():
    with pytest.raises(BatchproofError, match=r"fails on a row of length 65\. Give a --max-length"):
        compile_model(bert(), max_length=POSITIONS + 1)


# A body, the shortest length that it takes, and whether zeros after a row leave its answer alone.
SIGNALS = {
    "mean": ("y = ReduceMean<keepdims=0>(x, last)", 1, False),
    "sum": ("y = ReduceSum<keepdims=0>(x, last)", 1, True),
    "Conv": ("y = Conv<pads=[1,1]>(x, w)", 1, True),
    "strided Conv": ("c = Conv<strides=[2]>(x, w); y = GlobalMaxPool(c)", 3, False),
    "pools": (
        "m = MaxPool<kernel_shape=[2]>(x); y = AveragePool<kernel_shape=[2], strides=[2]>(m)",
        2,
        False,
    ),
    "InstanceNormalization": ("y = InstanceNormalization(x, s, s)", 1, False),
    "CumSum": ("y = CumSum(x, two)", 1, True),
    "ArgMax": ("p = ArgMax<axis=2>(x); y = Cast<to=1>(p)", 1, False),
    "a mean behind a decision": ("m = ReduceMean(x, last); a = Add(m, s9); y = Sign(a)", 1, False),
    "tokens as rows": (
        "t = Transpose<perm=[0,2,1]>(x); f = Reshape(t, flat); a = Abs(f); r = Sqrt(a); "
        "shape = Shape(t); y = Reshape(r, shape)",
        1,
        True,
    ),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_a_signal_of_any_length_is_exact(name):
    body, shortest, padding = SIGNALS[name]
    weights = {"w": (4, 2, 3), "s": (2,), "last": [2], "two": 2, "s9": 9.0, "flat": [-1, 2]}
    model = graph("(float[N,2,L] x) => (float[] y)", body, **weights)
    compiled = compile_model(model, max_length=50, arithmetic="exact")
    assert compiled.length.shortest <= shortest + 1
    assert compiled.length.padding == bool(padding)
    for length in (compiled.length.shortest + 1, 7, 50):
        rows = {"x": np.random.default_rng(0).normal(size=(5, 2, length)).astype(np.float32)}
        assert (
            error(run_graph(compiled.lowered.graph, rows, 5)["y"], plain(model)(rows)["y"]) < 5e-6
        )


def attending(mask_value, weights="w = Softmax(masked)"):
    """Pooling by attention. A token whose values are all zero leaves only the padding's terms."""
    return graph(
        "(float[N,L,4] x, float[N,L] mask) => (float[] y)",
        "v = Add(x, bias); kept = Cast<to=9>(mask); s = ReduceMax<keepdims=0>(x, last);"
        f"masked = Where(kept, s, hidden); {weights};"
        "u = Unsqueeze(w, last); p = Mul(u, v); t = ReduceSum<keepdims=0>(p, along);"
        "y = Mul(t, huge)",
        bias=np.ones(4),
        last=[2],
        along=[1],
        hidden=mask_value,
        huge=1e30,
        zero=0.0,
    )


WEIGHTS = {
    "Softmax": "w = Softmax(masked)",
    "Exp": "w = Exp(masked)",
    "Sigmoid": "w = Sigmoid(masked)",
}


def weight_of_padding(name):
    rows = {"x": np.float32([[[-1] * 4, [0] * 4]]), "mask": np.float32([[1, 0]])}
    compiled = compile_model(attending(-1e9, WEIGHTS[name]), max_length=8, arithmetic="exact")
    return np.abs(run_graph(compiled.lowered.graph, rows, 1)["y"]).max()


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_masked_token_has_no_weight_at_all(name):
    assert weight_of_padding(name) == 0


@pytest.mark.parametrize("name", WEIGHTS)
def test_control_a_weight_of_1e_56_counts_once_the_real_terms_are_zero(name, monkeypatch):
    monkeypatch.setattr(functions, "vanishing", lambda power: power)
    assert weight_of_padding(name) > 0


def test_padding_changes_no_bit_of_a_row_whose_own_values_vanish():
    model = bert()
    for weights in model.graph.initializer:
        if weights.name in ("word_table", "type_table", "position_table", "bias"):
            values = numpy_helper.to_array(weights).copy()
            values[: 3 if weights.name == "position_table" else None] = 0
            weights.CopyFrom(numpy_helper.from_array(values, weights.name))
    assert (
        changed_by_padding(compile_model(model, max_length=POSITIONS, pooling="mean"), 3, 64) == 0
    )


def like_cudnn(node, makers, emit):
    """Its ReduceMax starts from the lowest finite number."""
    if node.op_type != "ReduceMax":
        return None
    return emit("Max", emit("ReduceMax", *node.input), np.finfo(np.float64).min)


HIDING = {
    "Softmax": "y = Softmax(masked)",
    "PyTorch's attention": "w = Softmax(masked); n = IsNaN(w); y = Where(n, zero, w)",
    "ReduceMax": "m = ReduceMax(masked, along); y = Max(m, zero)",
    "ReduceLogSumExp": "m = ReduceLogSumExp(masked, along); y = Max(m, zero)",
    "ArgMax": "i = ArgMax<axis=1>(masked); y = Cast<to=1>(i)",
}


@pytest.mark.parametrize("name", HIDING)
def test_a_row_of_minus_infinity_gets_the_same_answer_from_cudnns_reduce_max(name):
    body = f"kept = Greater(x, zero); masked = Where(kept, x, hidden); {HIDING[name]}"
    model = simple(9, body, zero=0.0, hidden=-np.inf, along=[1])
    served, rows = (
        compile_model(model, arithmetic="exact").lowered.graph,
        {"x": -np.ones((1, 9), np.float32)},
    )
    on_gpu = onnx.load_from_string(with_fault(served.to_model().SerializeToString(), like_cudnn))
    ours = run_graph(served, rows, 1)
    assert not changed_rows(ours, plain(on_gpu)(rows)).any()
    assert np.array_equal(ours["y"], plain(model)(rows)["y"], equal_nan=True)


def last_token(step="length"):
    """`x[arange(rows), mask.sum(1) - 1]`, as TorchScript writes it."""
    return graph(
        "(float[N,L,3] x, int64[N,L] mask) => (float[] y)",
        "size = Shape(x); rows = Gather(size, zero); length = Gather(size, one);"
        f"each = Range(zero, rows, one); starts = Mul(each, {step}); flat = Flatten<axis=2>(x);"
        "count = ReduceSum<keepdims=0>(mask, along); own = Sub(count, one);"
        "index = Add(own, starts); y = Gather(flat, index)",
        zero=0,
        one=1,
        along=[1],
    )


def test_last_token_pooling_stays_within_its_row():
    compiled = compile_model(last_token(), max_length=12, arithmetic="exact")
    x = np.random.default_rng(0).normal(size=(3, 5, 3)).astype(np.float32)
    rows = {"x": x, "mask": (np.arange(5) < [[2], [5], [1]]).astype(np.int64)}
    assert (run_graph(compiled.lowered.graph, rows, 3)["y"] == x[[0, 1, 2], [1, 4, 0]]).all()
    assert compiled.length.padding


def test_control_a_lookup_that_strays_into_other_rows_is_refused():
    with pytest.raises(BatchproofError, match="a row's place in the batch"):
        compile_model(last_token("one"), max_length=12)
