"""The judge: it sees what the compiler and its reference both get wrong, and excuses noise."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from batchproof.compiler import acceptance, operators, pipeline
from batchproof.compiler.analysis import float32_steps
from batchproof.compiler.judge import parity
from batchproof.compiler.pipeline import compile_model
from batchproof.errors import ParityError
from batchproof.runtime.engine import Engine
from tests.bert import POSITIONS, bert
from tests.compiler.test_decisions import buckets
from tests.graphs import export, graph, rows_for, simple


@pytest.fixture
def wide_decisions(monkeypatch):
    """The compiler and its float64 reference both decide in float64."""
    monkeypatch.setattr(float32_steps, "_rounds", lambda node, types: False)


def test_export_prints_the_mean_and_the_worst_row(cli, tmp_path):
    onnx.save(simple(40, "y = Gemm(x, w)", w=(40, 30)), tmp_path / "m.onnx")
    printed = cli("export", tmp_path / "m.onnx", "--out", tmp_path / "m").out
    (line,) = (x for x in printed.splitlines() if x.startswith("Against the source"))
    assert line.endswith("in the worst of 256 rows")
    assert line in cli("inspect", tmp_path / "m").out


def test_an_open_length_is_judged_from_the_shortest_to_the_longest(monkeypatch):
    lengths, opened = set(), parity._session

    def watched(model):
        run = opened(model)
        return lambda row: lengths.add(row["input_ids"].shape[1]) or run(row)

    monkeypatch.setattr(parity, "_session", watched)
    (found,) = compile_model(
        bert(), max_length=POSITIONS, pooling="mean", normalize=True
    ).stats.parity
    assert lengths >= {1, 2, 3, 5, 9, 17, 33, POSITIONS}
    assert 0 < found.mean < found.worst < 1e-5


def test_a_mistake_that_the_reference_shares_is_refused_at_its_node(wide_decisions, cli, tmp_path):
    onnx.save(buckets(8, 128, 8), file := tmp_path / "m.onnx")
    export_as = ("export", file, "--out", tmp_path / "m", "--max-length=40", "--arithmetic")
    result = cli(*export_as, "exact")
    assert (result.status, list(tmp_path.glob("m/*"))) == (1, [])
    assert "from the Cast node that computes 'far' on. Or use --arithmetic float32" in result.err


def test_the_advice_works_and_is_the_default(wide_decisions):
    """Only the longest rows reach the wrong bucket, so the mean alone would hardly show it."""
    compiled = compile_model(buckets(64, 1024, 8), max_length=130)
    assert compiled.lowered.arithmetic == "float32"
    assert "the Cast node that computes 'far'" in compiled.stats.fallback[0]
    assert compiled.stats.parity[0].worst == 0


def test_a_mistake_made_before_the_reference_runs_is_refused_in_any_arithmetic(monkeypatch):
    tidy = pipeline.tidy

    def careless(*arguments):
        tidied = tidy(*arguments)
        tidied.nodes[1].attrs["alpha"] = 0.11
        return tidied

    monkeypatch.setattr(pipeline, "tidy", careless)
    model = simple(9, "a = Gemm(x, w); [leak] b = LeakyRelu<alpha=0.1>(a); y = Neg(b)", w=(9, 9))
    with pytest.raises(ParityError, match=r"even in float32.*from LeakyRelu node 'leak' on"):
        compile_model(model)


def test_one_wrong_label_is_refused(monkeypatch):
    body = "g = Greater(x, k); y = ReduceMax(g, along)"
    model = graph("(float[N,4] x) => (bool[] y)", body, k=9.0, along=[1])
    rows = rows_for(model, 200)
    rows["x"][17, 2] = 9

    def or_equal(context, node):
        return context.value(node.inputs[0]).op("GreaterOrEqual", 9.0)

    right = operators._ALL["Greater"]
    monkeypatch.setitem(operators._ALL, "Greater", replace(right, lower=or_equal))
    with pytest.raises(ParityError, match="1 labels differ, from the Greater node"):
        compile_model(model, rows=rows, arithmetic="exact")
    monkeypatch.setitem(operators._ALL, "Greater", right)
    assert compile_model(model, rows=rows, arithmetic="exact").stats.parity[0].labels_changed == 0


def cancelling():
    return simple(6, "a = Add(x, k); b = Mul(a, a); y = Sub(b, square)", k=1e5, square=1e10)


def test_the_sources_own_noise_is_excused_and_still_printed():
    compiled = compile_model(cancelling(), arithmetic="exact")
    assert compiled.stats.parity[0].worst > 1e-3


def test_control_without_the_noise_that_model_would_be_refused(monkeypatch):
    monkeypatch.setattr(parity, "_DRAWS", 0)
    with pytest.raises(ParityError):
        compile_model(cancelling(), arithmetic="exact")


def losing_a_sum():
    """The last running sum is 0. Beside a huge value float32 leaves noise, which Log flattens."""
    body = (
        "m = ReduceMean(x, along); c = Sub(x, m); s = CumSum(c, one); n = ReduceL2(s, last); "
        "d = Sub(x, n); a = Abs(d); p = Add(a, one_more); l = Log(p); y = LpNormalization(l)"
    )
    return simple("12,6", body, along=[1], one=1, last=[2], one_more=1.0)


def test_a_hard_row_is_excused_if_the_source_gives_our_answer_in_float64():
    assert compile_model(losing_a_sum()).lowered.arithmetic == "exact"


def test_control_without_float64_that_model_would_be_refused(monkeypatch):
    monkeypatch.setattr(parity, "_reference_in_float64", parity._reference)
    with pytest.raises(ParityError, match="on a row of huge"):
        compile_model(losing_a_sum(), arithmetic="exact")


def test_where_onnxruntime_departs_from_the_standard_export_says_so():
    body = 'y = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)'
    compiled = compile_model(simple("1,7", body), arithmetic="exact")
    assert "onnxruntime departs from the ONNX standard" in compiled.notes[0]


def test_a_norm_frozen_from_real_rows_is_judged_as_frozen():
    body = "n, m2, v2 = BatchNormalization<training_mode=1>(x, g, b, m, v); y = Relu(n)"
    model = simple(5, body, norm=5)
    assert compile_model(model, rows=rows_for(model)).stats.parity[0].worst < 1e-6


def test_control_a_result_that_fails_verifys_trials_is_not_published(monkeypatch, tmp_path):
    run = Engine.run

    def by_batch_size(engine, inputs):
        outputs = run(engine, inputs)
        return {"y": np.nextafter(outputs["y"], np.inf)} if len(inputs["x"]) == 3 else outputs

    monkeypatch.setattr(Engine, "run", by_batch_size)
    with pytest.raises(ParityError, match="in verify's trial of the result, 6 of 8 rows changed"):
        export(simple(4, "y = Tanh(x)"), tmp_path / "m")
    assert not (tmp_path / "m").exists()


def test_a_fault_in_the_judge_is_not_taken_for_a_row_with_no_answer(monkeypatch):
    def broken(*_):
        raise KeyError("a fault")

    monkeypatch.setattr(parity, "_repeated", broken)
    with pytest.raises(KeyError, match="a fault"):
        compile_model(simple(4, "y = Tanh(x)"))


def test_a_model_whose_label_is_dropped_for_a_threshold_is_still_judged():
    signature = "(float[N,2] x) => (float[] y, string[] label)"
    body = "y = Softmax(x); best = ArgMax<axis=1, keepdims=0>(y); label = Gather(names, best)"
    model = graph(signature, body, names=np.array(["no", "yes"], object))
    assert compile_model(model, without_labels=True).stats.parity[0].rows > 100


def test_huge_rows_do_not_hide_the_errors_of_the_others(monkeypatch):
    model = simple(4, "y = Relu(x)")
    rows = rows_for(model)
    rows["x"][::4, 0] = 1e9
    right = operators._ALL["Relu"]
    shifted = replace(right, lower=lambda context, node: right.lower(context, node) + 0.01)
    monkeypatch.setitem(operators._ALL, "Relu", shifted)
    monkeypatch.setattr(acceptance, "hard_rows", lambda *_: [])
    with pytest.raises(ParityError, match="from the Relu node"):
        compile_model(model, rows=rows, arithmetic="exact")
