"""Integers are exact in all their 64 bits, and a bad one is the same error on every device."""

import json

import numpy as np
import pytest

from batchproof import InputError, load
from batchproof.runtime.engine import Engine
from tests.batches import changed
from tests.graphs import export, graph

STAMP = 1_790_000_000_000_000_000  # in nanoseconds, where float64 counts in steps of 256
ROWS = np.array(
    [
        [STAMP, STAMP + 1, STAMP - 1],
        [-STAMP - 1, -STAMP, -STAMP - 2],
        [2**53, 1, 0],
        [2**31, 2**32 + 1, 1],
        [2**63 - 1, -(2**63), -1],
        [-1, 0, 1],
    ]
)


def integers(body, **weights):
    return graph("(int64[N,3] x) => (int64[] y)", body, **weights)


@pytest.mark.parametrize(
    ("body", "truth"),
    [
        ("y = ReduceSum<keepdims=0>(x, axes)", ROWS.sum(axis=1)),
        ("y = ReduceMax<keepdims=0>(x, axes)", ROWS.max(axis=1)),
        ("y = ReduceMin(x, axes)", ROWS.min(axis=1, keepdims=True)),
        ("y = ArgMax<axis=1, keepdims=0>(x)", ROWS.argmax(axis=1)),
        ("y = ArgMin<axis=1, keepdims=0>(x)", ROWS.argmin(axis=1)),
        ("y = Max(x, axes)", np.maximum(ROWS, 1)),
        ("y = Min(x, axes)", np.minimum(ROWS, 1)),
        ("y = Clip(x, five)", np.maximum(ROWS, 5)),
    ],
)
def test_large_integers_keep_every_bit(body, truth, device, tmp_path):
    bundle = export(integers(body, axes=[1], five=5), tmp_path, arithmetic="exact")
    assert load(bundle.path, device=device).run({"x": ROWS})["y"].tolist() == truth.tolist()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_file_of_large_integers_is_read_whole(suffix, cli, tmp_path):
    export(integers("y = Identity(x)"), tmp_path / "model")
    rows = ROWS.tolist()
    lines = ["a,b,c", *(",".join(map(str, row)) for row in rows)]
    if suffix == ".jsonl":
        lines = [json.dumps(dict(zip("abc", row, strict=True))) for row in rows]
    (data := tmp_path / f"rows{suffix}").write_text("\n".join(lines))
    printed = cli("predict", tmp_path / "model", data).out.split()[1:]
    assert [list(map(int, line.split(","))) for line in printed] == rows


@pytest.mark.parametrize("arithmetic", ["exact", "float32"])
@pytest.mark.parametrize(
    ("body", "bad", "message"),
    [
        ("y = Gather(table, x)", 4, "index is out of range .* -4 to 3"),
        ("s = Add(x, one); y = Gather(table, s)", -6, "index is out of range"),
        ("y = Div(lowest, x)", 0, "cannot be divided"),
        ("y = Div(lowest, x)", -1, "cannot be divided"),
    ],
)
def test_a_bad_integer_fails_its_own_row(body, bad, message, arithmetic, device, tmp_path):
    model = integers(body, table=[5, 6, 7, 8], one=1, lowest=-(2**63))
    bundle = export(model, tmp_path, arithmetic=arithmetic)
    rows = {"x": np.array([[1, 2, 1], [1, bad, 2], [2, 2, 2]])}
    assert changed(Engine(bundle, device=device).run, rows) == 0
    with pytest.raises(InputError, match=f"In row 1: .*{message}"):
        load(bundle.path, device=device).run(rows)
