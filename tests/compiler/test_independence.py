import numpy as np
import onnx
import pytest

from batchproof import BatchproofError, load
from batchproof.compiler import pipeline
from batchproof.compiler.analysis import row_mixing
from tests.batches import alone
from tests.graphs import (
    error,
    export,
    graph,
    plain,
    rows_for,
    simple,
)

LIVE_NORM = "[bad] y, m2, v2 = BatchNormalization<training_mode=1>(x, g, b, m, v)"
MIXING = {
    LIVE_NORM: "takes its mean and variance from the batch.*--calibrate",
    "[bad] s = ReduceMean(x, zero); y = Sub(x, s)": "across the batch.*another axis",
    "[bad] s = ReduceMax(x); y = Div(x, s)": "across the batch",
    "[bad] y = Softmax<axis=0>(x)": "across the batch axis",
    "t = Transpose(x); [bad] s = Softmax(t); y = Transpose(s)": "across the batch axis",
    "[bad] y = CumSum(x, axis)": "across the batch axis",
    "t = Transpose(x); [bad] p = MatMul(x, t); y = MatMul(p, x)": "pairs every row",
    "t = Transpose(x); [bad] p = MatMul(t, x); y = MatMul(x, p)": "across the batch",
    "[bad] q, s, z = DynamicQuantizeLinear(x); y = DequantizeLinear(q, s, z)": "Quantise stat",
    "[bad] y = Dropout(x, half, yes)": r"at random.*model\.eval\(\)",
    "[bad] r = RandomNormalLike(x); y = Add(x, r)": "draws random numbers",
    "s = Shape<end=1>(x); n = Cast<to=1>(s); [bad] y = Div(x, n)": "batch size",
}
CONSTANTS = {"norm": 4, "zero": [0], "axis": 0, "half": 0.5, "yes": True}


@pytest.mark.parametrize("arithmetic", [None, "float32"])
@pytest.mark.parametrize("body", MIXING)
def test_a_graph_that_mixes_rows_is_refused_with_the_node_and_the_reason(
    body, arithmetic, tmp_path
):
    with pytest.raises(BatchproofError, match=f"node 'bad'.*{MIXING[body]}"):
        export(simple(4, body, **CONSTANTS), tmp_path, arithmetic=arithmetic)
    assert not list(tmp_path.iterdir())


def test_the_trial_run_catches_what_the_rules_miss(monkeypatch):
    monkeypatch.setattr(row_mixing, "_suspicion", lambda *_: None)
    with pytest.raises(BatchproofError, match="Softmax node 'bad' mixes rows"):
        pipeline.compile_model(simple(4, "r = Relu(x); [bad] y = Softmax<axis=0>(r)"))


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(x); s = Softmax<axis=0>(t); y = Transpose(s)",
        "y = Dropout(x, half)",
        "s = Shape(x); c = ConstantOfShape(s); y = Add(x, c)",
    ],
)
def test_a_graph_that_only_looks_as_if_it_mixes_rows_is_kept(body, tmp_path):
    model = simple(4, body, **CONSTANTS)
    rows = rows_for(model)
    assert error(load(export(model, tmp_path).path).run(rows)["y"], plain(model)(rows)["y"]) < 1e-6


@pytest.mark.parametrize("suffix", [".npy", ".csv"])
def test_calibration_freezes_a_norm_at_the_statistics_of_the_rows(cli, tmp_path, suffix):
    model = simple(4, LIVE_NORM, norm=4)
    rows, data = rows_for(model, 200)["x"] * 3 + 7, tmp_path / f"rows{suffix}"
    np.save(data, rows) if suffix == ".npy" else np.savetxt(data, rows, delimiter=",")
    onnx.save(model, tmp_path / "live.onnx")
    assert (
        cli("export", tmp_path / "live.onnx", "--out", tmp_path / "m", "--calibrate", data).status
        == 0
    )
    first = load(tmp_path / "m").run({"x": rows[:3]})["y"]
    assert error(first, plain(model)({"x": rows})["y"][:3]) < 1e-5


def test_an_output_with_its_rows_on_another_axis_is_turned():
    model = graph("(float[N,4] x) => (float[] y)", "y = Transpose(x)")
    assert [spec.shape for spec in pipeline.compile_model(model).traced.outputs] == [(4,)]


def test_an_output_with_no_rows_is_refused():
    model = graph("(float[N,4] x) => (float[] y)", "y = Reshape(x, flat)", flat=[-1])
    with pytest.raises(BatchproofError, match="output 'y' does not have one row for each"):
        pipeline.compile_model(model)


@pytest.mark.parametrize("rows", [3, 512, 100_000])
def test_a_slice_of_the_first_rows_is_refused(rows):
    model = simple(4, "[bad] y = Slice(x, zero, end)", zero=[0], end=[rows])
    with pytest.raises(BatchproofError, match="Slice node 'bad' keeps only some"):
        pipeline.compile_model(model)


@pytest.mark.parametrize("rows", [3, 512])
def test_a_computed_limit_on_the_rows_is_found_by_trial(rows):
    body = "n = Shape<end=1>(x); e = Min(n, end); "
    body += "s = Squeeze(e); r = Range(zero, s, one); y = Gather(x, r)"
    with pytest.raises(BatchproofError, match="does not have one row for each input row"):
        pipeline.compile_model(simple(4, body, zero=0, one=1, end=[rows]))


def test_a_slice_of_every_row_is_kept():
    model = simple(4, "y = Slice(x, zero, end)", zero=[0], end=[2**63 - 1])
    assert pipeline.compile_model(model).lowered.arithmetic == "exact"


def test_what_only_looks_like_mixing_is_not_called_so():
    body = "[bad] m = ReduceMax(x, first); z = Mul(m, zero); y = Add(x, z)"
    with pytest.raises(BatchproofError, match=r"cannot tell .* looks as if ReduceMax node 'bad'"):
        pipeline.compile_model(simple(4, body, first=[0], zero=0.0))


def test_a_lookup_in_a_neighbours_row_is_refused():
    body = (
        "n = Shape<end=1>(x); s = Squeeze(n); r = Range(zero, s, one); p = Sub(r, one); "
        "[bad] y = Gather(x, p)"
    )
    with pytest.raises(BatchproofError, match="Cannot export: Gather node 'bad'"):
        pipeline.compile_model(simple(4, body, zero=0, one=1))


BATCH_OF_ONE = {
    "a class token": ("y = Concat<axis=1>(token, x)", {"token": (1, 1, 4)}),
    "a recurrent state": (
        "t = Transpose<perm=[1,0,2]>(x); a = LSTM<hidden_size=2>(t, w, r, , , h, h); "
        "s = Reshape(a, steps); y = Transpose<perm=[1,0,2]>(s)",
        {"w": (1, 8, 4), "r": (1, 8, 2), "h": (1, 1, 2), "steps": [3, 1, 2]},
    ),
    "sequence-first heads": (
        "t = Transpose<perm=[1,0,2]>(x); f = Reshape(t, flat); h = Reshape(f, heads); "
        "q = Transpose<perm=[1,0,2]>(h); s = Softmax<axis=1>(q); y = Reshape(s, row)",
        {"flat": [3, 4], "heads": [3, 2, 2], "row": [1, 12]},
    ),
}


@pytest.mark.parametrize("name", BATCH_OF_ONE)
def test_a_baked_batch_of_one_is_freed(name, tmp_path):
    body, weights = BATCH_OF_ONE[name]
    model = graph("(float[1,3,4] x) => (float[] y)", body, **weights)
    rows, freed = rows_for(model, 7), load(export(model, tmp_path, arithmetic="exact").path)
    assert error(freed.run(rows)["y"], alone(plain(model), rows)["y"]) < 2e-6


def test_a_batch_of_one_that_cannot_be_freed_is_not_called_mixed():
    model = graph("(float[1,3] x) => (float[] y)", "[all] m = ReduceMean(x); y = Sub(x, m)")
    with pytest.raises(BatchproofError, match="cannot open it at ReduceMean node 'all'"):
        pipeline.compile_model(model)
