"""`--precision`: the same promise from bytes, and what it costs in accuracy."""

import re
from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import given

from batchproof import BatchproofError, ParityError, load
from batchproof.bundle.folder import MODEL
from batchproof.compiler.judge import distance
from batchproof.compiler.lowering import narrow
from batchproof.compiler.pipeline import compile_model
from batchproof.options.exporting import ExportOptions
from batchproof.runtime.engine import Engine
from batchproof.tensors import changed_rows
from tests.batches import alone, batchings, changed
from tests.bert import POSITIONS, texts, write_bert
from tests.graphs import dense, error, export, in_reference, plain, rows_for, simple
from tests.operators import NARROW_CASES
from tests.rationals import rewritten, rounded_sums

# The errors that these graphs stay under. Those of the next precision down are far over them.
ERRORS = {"int16": 5e-4, "int8": 4e-2}
each_precision = pytest.mark.parametrize("precision", ERRORS)
each_case = pytest.mark.parametrize("name", NARROW_CASES)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def bundle(name, precision):
        return export(NARROW_CASES[name](), tmp_path_factory.mktemp("m"), precision=precision)

    return bundle


@each_precision
@each_case
def test_the_answers_are_the_sources_within_the_precision(exported, name, precision):
    bundle, source = exported(name, precision), NARROW_CASES[name]()
    rows, served = rows_for(source, seed=9), onnx.load(bundle.path / MODEL)
    assert (bundle.manifest.arithmetic, bundle.manifest.precision) == ("exact", precision)
    assert "MatMulInteger" in {node.op_type for node in served.graph.node}
    found = error(Engine(bundle, device="cpu").run(rows)["y"], plain(source)(rows)["y"])
    assert ERRORS[precision] / 100 < found < ERRORS[precision]


@each_precision
@each_case
def test_the_bytes_depend_on_no_batch_thread_or_runtime(exported, device, name, precision):
    bundle, rows = exported(name, precision), rows_for(NARROW_CASES[name](), 12)
    rows["x"][:3] *= np.float32([1e-42, 1e-20, 0]).reshape(3, *[1] * (rows["x"].ndim - 1))
    served, engine = onnx.load(bundle.path / MODEL), Engine(bundle, device=device, threads=2)
    expected = alone(Engine(bundle, device="cpu", threads=1).run, rows)
    with np.errstate(all="ignore"):
        assert not changed_rows(expected, in_reference(served, rows)).any()
    assert changed(plain(served, optimise=True), rows, expected=expected) == 0

    @given(batchings(12))
    def check(batches):
        assert changed(engine.run, rows, batches, expected) == 0

    check()


def test_control_onnxruntimes_own_int8_changes_with_the_batch():
    body = "q, s, z = DynamicQuantizeLinear(x); p = MatMulInteger(q, w, z); "
    model = simple(64, body + "f = Cast<to=1>(p); y = Mul(f, s)", w=np.ones((64, 4), np.uint8))
    assert changed(plain(model), rows_for(model)) > 40


def test_no_float32_sum_rounds():
    model = NARROW_CASES["attention"]()
    rows = {"x": abs(rows_for(model, 1)["x"]) + 3}
    assert rounded_sums(rewritten(model, precision="int8").graph, rows) == 0


@each_precision
def test_a_bundle_is_smaller_than_its_source(exported, precision):
    size = (exported("dense", precision).path / MODEL).stat().st_size
    assert size < NARROW_CASES["dense"]().ByteSize()


def test_a_channel_that_is_always_large_does_not_take_the_bits_of_the_others():
    sizes = np.where(np.arange(96) % 32, 1.0, 300.0)
    weights = np.random.default_rng(0).normal(size=(96, 400)) / sizes[:, None]
    model = simple(96, "s = Mul(x, sizes); y = MatMul(s, w)", sizes=sizes, w=weights)
    assert compile_model(model, precision="int8").lowered.error < 0.02


def test_a_layer_norm_counts_the_small_values_beside_a_huge_one():
    bias, weights = np.r_[150, np.ones(767)], np.random.default_rng(0).normal(0, 0.01, (64, 768))
    body = "t = Tanh(x); a = Gemm(t, w, c); y = LayerNormalization(a, gain)"
    model = simple(64, body, w=weights, c=bias * (-1) ** np.arange(768), gain=np.ones(768))
    assert compile_model(model, precision="int16").lowered.error < 2e-3


@pytest.mark.parametrize("size", [1e15, 3e38])
def test_a_row_too_large_for_float32_sums_is_refused(exported, size):
    model, rows = load(exported("dense", "int8").path), np.ones((2, 200), np.float32)
    rows[1] = size
    with pytest.raises(BatchproofError, match="too large"):
        model.predict(rows)


@each_precision
def test_calibrating_on_a_refused_sentinel_makes_it_answered(precision, tmp_path):
    body = "p = MatMul(x, a); t = Tanh(p); y = MatMul(t, b)"
    model = simple(128, body, a=(128, 256), b=(256, 128))
    rows = rows_for(model, 600)
    rows["x"][2, 3] = 99999999
    with pytest.raises(BatchproofError, match=r"In row 2: .* --calibrate"):
        load(export(model, tmp_path, precision=precision).path).run(rows)
    bundle = export(model, tmp_path, precision=precision, rows=rows)
    ours, theirs = load(bundle.path).run(rows)["y"], plain(model)(rows)["y"]
    assert bundle.manifest.precision == precision  # The second product is still of bytes.
    assert error(ours[2], theirs[2]) < ERRORS[precision] > error(ours, theirs)


def errors_beside_outlying_pixels(bundle):
    """For each image that is answered, the error in the outputs that do not read those pixels."""
    source = NARROW_CASES["convolution"]()
    rows = rows_for(source, 24, seed=3)
    rows["x"][:, :3, 0, 0] = np.geomspace(3, 3000, 24)[:, None]
    ours, theirs = Engine(bundle, device="cpu").run(rows)["y"], plain(source)(rows)["y"]
    pairs = zip(ours[..., 1:, 1:], theirs[..., 1:, 1:], strict=True)
    return [error(a, b) for a, b in pairs if np.isfinite(a).all()]


@each_precision
def test_an_image_with_outlying_pixels_keeps_its_accuracy_or_is_refused(exported, precision):
    errors = errors_beside_outlying_pixels(exported("convolution", precision))
    assert 6 < len(errors) < 24
    assert max(errors) < distance.MEAN_LIMITS[precision]


def test_control_without_a_limit_outlying_pixels_take_the_bits_of_the_rest(monkeypatch, tmp_path):
    monkeypatch.setitem(narrow._HEADROOM, "int8", 1e6)
    bundle = export(NARROW_CASES["convolution"](), tmp_path, precision="int8")
    assert max(errors_beside_outlying_pixels(bundle)) > distance.ROW_LIMITS["int8"]


def test_values_that_the_model_itself_makes_large_are_not_refused(tmp_path):
    """As a vision network's last layers are quiet on noise, and not on a photograph."""
    body = "a = Gemm(x, w, c); r = Relu(a); y = MatMul(r, v)"
    weights = np.random.default_rng(0).normal(0, 0.1, (128, 256))
    model = simple(128, body, w=weights, c=np.full(256, -2.0), v=(256, 128))
    rows = {"x": 2 * np.sign(weights.T[:8]).astype(np.float32)}
    ours = load(export(model, tmp_path, precision="int8").path).run(rows)["y"]
    assert error(ours, plain(model)(rows)["y"]) < ERRORS["int8"]


def test_a_convolution_along_an_open_length_is_padded_at_any_length(tmp_path):
    model = simple("15,T", "y = Conv(x, w)", w=(101, 15, 3))
    bundle = export(model, tmp_path, precision="int16", max_length=40)
    loaded = load(bundle.path)
    assert bundle.manifest.precision == "int16"
    for length in range(3, 8):
        x = np.random.default_rng(length).normal(size=(1, 15, length)).astype(np.float32)
        assert error(loaded.run({"x": x})["y"][0], plain(model)({"x": x})["y"][0]) < ERRORS["int16"]


@each_precision
def test_a_model_past_the_limit_is_refused_with_the_next_precision(precision, monkeypatch):
    monkeypatch.setitem(distance.MEAN_LIMITS, precision, ERRORS[precision] / 100)
    finer = {"int16": "full", "int8": "int16"}[precision]
    with pytest.raises(ParityError, match=f"over the limit .* Use --precision {finer}"):
        compile_model(dense(), precision=precision)


def test_a_small_difference_of_large_sums_is_refused_at_int8():
    weights = np.random.default_rng(0).normal(size=(96, 400))
    body = "a = MatMul(x, w); b = MatMul(x, near); y = Sub(a, b)"
    model = simple(96, body, w=weights, near=weights + np.roll(weights, 1) / 100)
    with pytest.raises(ParityError, match="Cannot export at int8"):
        compile_model(model, precision="int8")


def test_a_model_with_nothing_to_gain_stays_at_full_and_says_so():
    compiled = compile_model(simple(64, "y = MatMul(x, w)", w=(64, 64)), precision="int8")
    assert compiled.lowered.precision == "full"
    assert compiled.notes[0].startswith("Warning: the precision is full, not int8.")


def test_float32_takes_no_precision():
    with pytest.raises(BatchproofError, match="--precision is for exact arithmetic"):
        ExportOptions(arithmetic="float32", precision="int8")


@each_precision
def test_export_counts_the_labels_that_changed_on_the_calibration_rows(cli, precision, tmp_path):
    model = simple(96, "a = MatMul(x, w); y = Softmax(a)", w=(96, 400))
    rows = rows_for(model, 400, seed=2)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "rows.npy", rows["x"])
    options = (
        f"--precision={precision}",
        "--calibrate",
        tmp_path / "rows.npy",
        "--out",
        tmp_path / "m",
    )
    printed = cli("export", tmp_path / "m.onnx", *options).out
    ours, theirs = load(tmp_path / "m").run(rows)["y"], plain(model)(rows)["y"]
    differing = (ours.argmax(1) != theirs.argmax(1)).sum()
    assert (differing > 0) == (precision == "int8")
    assert f"of 400 rows; {differing} labels changed" in printed
    assert f"Precision: {precision}" in printed
    assert f"Precision: {precision}" in cli("inspect", tmp_path / "m").out


@each_precision
def test_a_text_keeps_its_bytes_beside_longer_ones(cli, precision, tmp_path):
    source, tokenizer = write_bert(tmp_path, width=64)
    (tmp_path / "texts.txt").write_text("\n".join(texts(48)))
    options = f"--precision={precision}", "--pooling=mean", f"--max-length={POSITIONS}"
    files = "--tokenizer", tokenizer, "--calibrate", tmp_path / "texts.txt", "--out", tmp_path / "m"
    printed = cli("export", source, *options, *files).out
    assert "padding leaves answers alone" in printed
    assert float(re.search(r"([\d.]+)% of the ten nearest", printed)[1]) > 85
    model, unseen = load(tmp_path / "m", device="cpu"), texts(24, seed=1)
    assert model.predict(unseen) == [model.predict([text])[0] for text in unseen]
