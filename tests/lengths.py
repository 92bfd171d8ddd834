"""Small graphs with an open length, and rows for them."""

import numpy as np

from batchproof.tensors import ragged
from tests.graphs import graph

LONGEST = 40


def masked_mean():
    """`y` is a mean over the places that `mask` keeps, and `tokens` has a value for each place."""
    return graph(
        "(float[N,L,6] x, float[N,L] mask) => (float[N,13] y, float[N,L,13] tokens)",
        "h = MatMul(x, w); tokens = Tanh(h); k = Unsqueeze(mask, last); kept = Mul(tokens, k);"
        "s = ReduceSum<keepdims=0>(kept, along);"
        "n = ReduceSum<keepdims=0>(k, along); y = Div(s, n)",
        w=(6, 13),
        last=[2],
        along=[1],
    )


def plain_mean():
    return graph(
        "(float[N,L,6] x) => (float[N,13] y)",
        "h = MatMul(x, w); y = ReduceMean<keepdims=0>(h, along)",
        w=(6, 13),
        along=[1],
    )


def rows_of(specs, lengths):
    rng = np.random.default_rng(3)
    rows = {
        "x": ragged(rng.standard_normal((size, 6), np.float32) for size in lengths),
        "mask": ragged(np.ones(size, np.float32) for size in lengths),
    }
    return {spec.name: rows[spec.name] for spec in specs}
