"""`batchproof export` on files as they come."""

import shutil

import numpy as np
import onnx
import pytest

from batchproof import BatchproofError, load
from batchproof.bundle.folder import open_bundle
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.judge import distance
from batchproof.compiler.pipeline import compile_model
from batchproof.compiler.publish import pack, publish
from batchproof.tensors import take
from tests.batches import changed
from tests.graphs import dense, error, export, graph, plain, rows_for, simple


@pytest.fixture
def run(cli, tmp_path):
    def run(model, *flags):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, model := tmp_path / "in.onnx")
        return cli("export", model, "--out", tmp_path / "out", *flags)

    return run


def assert_same_values(path, model, rows):
    ours = load(path).run(rows)
    for name, truth in plain(model)(rows).items():
        assert error(ours[name], truth) < 2e-6


@pytest.mark.parametrize("opset", [13, 15, 17, 21, 23, onnx.defs.onnx_opset_version()])
def test_any_opset_from_13_on_is_exported(run, tmp_path, opset):
    body = "a = Gemm(x, w); n = BatchNormalization(a, g, b, m, v); f = Flatten(n); y = Softmax(f)"
    assert "1 of 1 folded" in run(simple(6, body, w=(6, 4), norm=4, opset=opset)).out
    model = simple(6, body, w=(6, 4), norm=4)
    assert_same_values(tmp_path / "out", model, rows_for(model))


@pytest.mark.parametrize("batch", ["?", "1", "8"])
def test_an_unnamed_or_baked_in_batch_size_is_freed(run, tmp_path, batch):
    def build(size):
        target = [int(size) if size.isdigit() else -1, 6]
        body = "f = Reshape(x, target); y = MatMul(f, w)"
        return graph(f"(float[{size},2,3] x) => (float[{size},4] y)", body, w=(6, 4), target=target)

    assert run(build(batch)).status == 0
    assert_same_values(tmp_path / "out", build("N"), rows_for(build("N"), 5))


def test_an_open_size_besides_the_batch_needs_a_shape(run):
    model = simple("L,3", "y = Relu(x)")
    assert "--shape x=N,3" in run(model).err
    assert run(model, "--shape", "x=7,3").status == 0


def test_external_data_is_read_from_the_models_own_folder_only(run, tmp_path):
    (tmp_path / "in").mkdir()
    file = tmp_path / "in" / "model.onnx"
    onnx.save(dense(), file, save_as_external_data=True, location="weights")
    assert run(file).status == 0
    assert_same_values(tmp_path / "out", dense(), rows_for(dense()))

    outside = shutil.move(tmp_path / "in" / "weights", tmp_path / "weights")
    (tmp_path / "in" / "link").symlink_to(outside)
    for location in ("../weights", str(outside), "link", "absent"):
        model = onnx.load(file, load_external_data=False)
        for entry in (e for t in model.graph.initializer for e in t.external_data):
            entry.value = location if entry.key == "location" else entry.value
        file.write_bytes(model.SerializeToString())
        assert "inside the model's folder" in run(file).err
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_dir()] == ["1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (b"GIF89a a picture", "not an ONNX model"),
        (dense().SerializeToString()[:5000], "cut short"),
        (simple(4, "y = Relu(unknown)").SerializeToString(), "not a valid ONNX model"),
        (simple(4, "y = MatMul(x, w)", w=(5, 2)).SerializeToString(), "cannot run the model"),
        (simple(1, "y = MatMul(x, w)", w=[[np.nan]]).SerializeToString(), "NaN or infinite"),
    ],
    ids=["empty", "foreign", "truncated", "invalid", "wrong shapes", "NaN weights"],
)
def test_a_bad_file_gets_one_line_and_leaves_no_bundle(run, tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content)
    result = run(tmp_path / "bad.onnx")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err
    assert not (tmp_path / "out").exists()


def test_an_export_that_fails_its_own_check_writes_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setitem(distance.MEAN_LIMITS, "full", 1e-12)
    assert "over the limit" in run(dense(), "--arithmetic", "exact").err
    assert not (tmp_path / "out").exists()


def test_a_trained_source_exports_again_as_the_next_version(cli, models, tmp_path):
    first = shutil.copytree(models / "batch-exact" / "1", tmp_path / "m" / "1")
    assert cli("export", first / "source.onnx").status == 0
    again = open_bundle(tmp_path / "m")
    assert (again.version, again.model_hash) == ("2", open_bundle(first).model_hash)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("torch_mlp_with_bn", "2 of 2 folded"),
        ("torch_cnn_with_bn", "2 of 2 folded"),
        ("torch_conv1d", "exact"),
        ("torch_cnn_fixed_batch", "exact"),
        ("sklearn_mlp_zipmap", "exact"),
    ],
)
def test_files_from_real_exporters_become_exact(run, folder_in, tmp_path, name, said):
    file = folder_in("BATCHPROOF_EXPORTS") / f"{name}.onnx"
    assert said in run(file).out
    ours, model = load(tmp_path / "out", threads=2), onnx.load(file)
    assert (ours.arithmetic, changed(ours.run, rows_for(model))) == ("exact", 0)
    rows = rows_for(model, 2)
    for output, truth in plain(model)(rows).items():
        truth = [[*row.values()] for row in truth] if isinstance(truth, list) else truth
        np.testing.assert_allclose(ours.run(rows)[output], truth, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "node", "calibrated"),
    [
        ("torch_mlp_training_mode", "BatchNormalization node", 0),
        ("torch_mlp_no_running_stats", "BatchNormalization node", 0),
        ("torch_mlp_live_dropout", "Dropout node", 2),
    ],
)
def test_files_in_training_mode_are_refused(run, folder_in, tmp_path, name, node, calibrated):
    file = folder_in("BATCHPROOF_EXPORTS") / f"{name}.onnx"
    assert node in run(file).err
    np.savez(tmp_path / "rows.npz", **rows_for(onnx.load(file), 100))
    assert run(file, "--calibrate", tmp_path / "rows.npz").status == calibrated


@pytest.mark.slow
def test_resnet_50_folds_whole_and_matches_pytorch(run, folder_in, tmp_path):
    folder = folder_in("BATCHPROOF_RESNET")  # as benchmarks/resnet50.py writes it
    assert "53 of 53 folded" in run(folder / "resnet50.onnx", "--arithmetic", "exact").out
    with np.load(folder / "resnet50.npz") as saved:
        rows, truth = {"pixels": saved["pixels"]}, saved["logits"]
    logits = load(tmp_path / "out", threads=1).run(rows)
    assert error(logits["logits"], truth) < 1e-4
    served = onnx.load(tmp_path / "out/1/model.onnx")
    for threads in (2, 5):
        some = plain(served, threads=threads)(take(rows, [threads - 2]))
        assert some["logits"].tobytes() == logits["logits"][threads - 2].tobytes()


VALID = {
    "a Dropout mask with two readers": lambda: simple(
        4, "d, k = Dropout(x); a = Where(k, d, x); n = Not(k); y = Where(n, x, a)"
    ),
    "a bool ReduceMax": lambda: graph(
        "(float[N,4] x) => (bool[] y)", "p = Greater(x, k); y = ReduceMax(p, a)", k=1.0, a=[1]
    ),
    "an integer Div by an input": lambda: graph(
        "(int64[N,4] x, int64[N,4] d) => (int64[] y)", "y = Div(x, d)"
    ),
    "CastLike of a constant": lambda: simple(4, "c = CastLike(k, x); y = Mul(x, c)", k=3),
}


@pytest.mark.parametrize("name", VALID)
def test_a_valid_graph_is_exact(name, tmp_path):
    model = VALID[name]()
    rows = {name: x + 2 * (x.dtype.kind == "i") for name, x in rows_for(model).items()}
    answers = load(export(model, tmp_path, arithmetic="exact").path).run(rows)
    assert answers["y"].tolist() == plain(model)(rows)["y"].tolist()


def test_what_would_not_load_is_never_published(tmp_path):
    compiled = compile_model(simple(4, "y = Relu(x)"))
    compiled.lowered.graph.nodes[:] = [Node("Softmax", ["x"], ["y"], {"axis": 0})]
    with pytest.raises(BatchproofError, match="would not load: the result gives other bits"):
        publish(pack(compiled, {}), tmp_path / "model")
    assert not list(tmp_path.iterdir())
