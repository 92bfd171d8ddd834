"""Exporting with an open length: what padding does to the float64 bits, and export's verdict."""

from dataclasses import replace

import numpy as np
import pytest

from batchproof import BatchproofError
from batchproof.tensors import changed_rows
from batchproof_training.export.conversion import convert
from batchproof_training.export.exact import grid
from batchproof_training.graph.evaluate import run_graph
from tests.bert import POSITIONS, VOCABULARY, bert
from tests.graphs import error, graph, plain


def tokens(length, padded, count=24):
    ids = np.random.default_rng(length).integers(1, len(VOCABULARY), (count, length))
    rows = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}
    return {name: np.pad(x, [(0, 0), (0, padded - length)]) for name, x in rows.items()}


def changed_by_padding(draft, length, padded):
    wide = replace(draft.served, outputs=draft.wide_outputs)
    return changed_rows(*(run_graph(wide, tokens(length, n), 24) for n in (length, padded))).sum()


@pytest.fixture(scope="module", params=["mean", "cls"])
def embedder(request):
    return convert(bert(), max_length=POSITIONS, pooling=request.param, normalize=True)


@pytest.mark.parametrize(("length", "padded"), [(1, 2), (3, 64), (17, 18), (40, 55)])
def test_padding_changes_no_float64_bit_of_a_transformer(embedder, length, padded):
    assert embedder.length.padding
    assert changed_by_padding(embedder, length, padded) == 0


def test_control_a_grid_along_the_tokens_sees_the_padding_and_export_notices(monkeypatch):
    monkeypatch.setattr(grid, "product_over_tokens", grid.product_of_activations)
    draft = convert(bert(), max_length=POSITIONS, pooling="mean")
    assert changed_by_padding(draft, 3, 64) > 20
    assert not draft.length.padding


def test_pooling_and_normalising_give_what_numpy_does():
    rows = tokens(9, 12)
    (hidden,) = plain(bert())(rows).values()
    for pooling, pooled in (("mean", hidden[:, :9].mean(axis=1)), ("cls", hidden[:, 0])):
        draft = convert(bert(), max_length=POSITIONS, pooling=pooling, normalize=True)
        truth = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        assert error(run_graph(draft.served, rows, 24)["embedding"], truth) < 5e-6


def test_an_input_that_tells_a_row_from_its_padding_is_found():
    assert convert(bert(), max_length=POSITIONS).length.masks == ("attention_mask",)


def test_a_length_past_the_models_positions_is_refused():
    with pytest.raises(BatchproofError, match=r"fails on a row of length 65\. Give a --max-length"):
        convert(bert(), max_length=POSITIONS + 1)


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
    weights = {"w": (4, 2, 3), "s": (2,), "last": [2], "two": 2, "flat": [-1, 2]}
    model = graph("(float[N,2,L] x) => (float[] y)", body, **weights)
    draft = convert(model, max_length=50, arithmetic="exact")
    assert draft.length.shortest <= shortest + 1
    assert draft.length.padding == bool(padding)
    for length in (draft.length.shortest + 1, 7, 50):
        rows = {"x": np.random.default_rng(0).normal(size=(5, 2, length)).astype(np.float32)}
        assert error(run_graph(draft.served, rows, 5)["y"], plain(model)(rows)["y"]) < 5e-6
