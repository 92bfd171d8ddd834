import json
import subprocess
import sys
import time

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx.numpy_helper import to_array

from batchproof import BatchproofError, load
from batchproof.bundle.folder import open_bundle, versions
from batchproof_training import train
from benchmarks.accuracy import every_fifth
from tests.loans import OUTCOME, QUICK, loans


@pytest.mark.parametrize("name", ["batch-exact", "layer-exact", "none-exact", "batch-float32"])
def test_each_norm_learns(models, name):
    fresh = loans(seed=1)
    predicted = [answer["prediction"] for answer in load(models / name).predict(fresh)]
    assert np.mean(predicted == fresh.outcome) > 0.85


def test_a_regression_answers_in_the_targets_units(models):
    fresh = loans(seed=1)
    predicted = [answer["prediction"] for answer in load(models / "loss").predict(fresh)]
    assert np.sqrt(np.mean((predicted - fresh.loss) ** 2)) < 0.4 * fresh.loss.std()


def test_the_same_data_and_seed_give_the_same_files(models, tmp_path):
    first = open_bundle(models / "batch-exact").manifest
    out = tmp_path / "batch-exact"  # The report names the model.
    again, other = (train(loans(), out=out, seed=seed, **OUTCOME).path for seed in (0, 1))
    assert open_bundle(again).manifest == first
    assert open_bundle(other).model_hash != first.files["model.onnx"]


@pytest.mark.parametrize("freeze", ["running", "population"])
def test_stats_json_holds_the_frozen_statistics(tmp_path, freeze):
    path = train(loans(), out=tmp_path, freeze=freeze, **OUTCOME).path
    source = onnx.load(path / "source.onnx").graph
    values = {tensor.name: to_array(tensor).tolist() for tensor in source.initializer}
    nodes = [node for node in source.node if node.op_type == "BatchNormalization"]
    norms = json.loads((path / "stats.json").read_text())["norms"]
    assert len(nodes) == 2
    for node, norm in zip(nodes, norms, strict=True):
        frozen = [norm[key] for key in ("gamma", "beta", "mean", "variance")]
        assert frozen == [values[name] for name in node.input[1:]]
        assert set(norm["variance"]) != {1}
    assert b"BatchNormalization" not in (path / "model.onnx").read_bytes()


@pytest.mark.parametrize("rows", [5, 42, 82])
def test_few_rows_constant_columns_and_zero_variance_train(tmp_path, rows):
    x = np.zeros((rows, 3))
    x[0, 1], x[:, 2] = 1, np.arange(rows) * 1e30
    model = load(train((x, np.arange(rows) % 2), out=tmp_path, **QUICK).path)
    assert sum(model.predict(x)[0]["probabilities"].values()) == pytest.approx(1)


def test_a_path_a_frame_and_records_give_one_model(models, tmp_path):
    loans().to_csv(tmp_path / "loans.csv", index=False)
    for data in (tmp_path / "loans.csv", loans().to_dict("records"), loans().to_dict("list")):
        trained = train(data, out=tmp_path / "m", **OUTCOME)
        assert load(trained.path).model_hash == load(models / "batch-exact").model_hash


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target": "outcom"}, "no column 'outcom'.*Close names: 'outcome'"),
        ({}, {"target": 40}, "There is no column 40"),
        ({"outcome": "repaid"}, {}, "only one value, 'repaid'"),
        ({"outcome": None}, {}, "empty in every row"),
        ({"age": [*range(599), "old"]}, {}, "row 600, column 'age': 'old' is not a number"),
        ({"rate": [*range(599), np.inf]}, {}, "row 600, column 'rate'"),
        ({}, {"task": "regression"}, "column 'outcome'.* is not a number"),
        ({}, {"norm": "group"}, "The norm is batch or layer or none"),
        ({}, {"hidden": (10**5, 10**5)}, "weights, the limit"),
    ],
)
def test_a_table_that_cannot_train_says_why_and_writes_nothing(tmp_path, change, options, message):
    with pytest.raises(BatchproofError, match=message):
        train(loans().assign(**change), out=tmp_path / "m", **OUTCOME | options)
    assert not (tmp_path / "m").exists()


def test_the_command_prints_how_each_column_was_read(cli, tmp_path):
    frame = loans().assign(
        customer_id=[f"C{n}" for n in range(600)],
        opened=pd.date_range("2020-01-01", periods=4).strftime("%d/%m/%Y").repeat(150),
        note=[f"called the branch on day number {n}" for n in range(600)],
    )
    frame.loc[:2, "outcome"] = None
    frame.to_csv(data := tmp_path / "loans.csv", index=False)
    options = ["--ignore", "loss", "--epochs", 5, "--hidden", 8, "--test", data]
    out = cli("train", data, "--target", "Outcome", "--out", tmp_path / "m", *options).out
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert lines >= {
        "age number 18 to 79",
        "children category 4 values: '0', '1', '2', '3+'",
        "customer_id left out an ID: nearly every value differs",
        "opened left out dates",
        "note left out free text",
        "loss left out ignored as asked",
        "Left out 3 rows of loans.csv with no value for the target 'outcome'.",
    }
    assert all(part in out for part in ("Epoch 5 of 5", "Validation accuracy", "Test accuracy"))
    assert "Predicts outcome: one of default, repaid" in cli("inspect", tmp_path / "m").out


def test_the_report_stands_alone_and_keeps_names_as_text(tmp_path):
    frame = loans().rename(columns={"age": "<script>x</script>"})
    report = (train(frame, out=tmp_path, **OUTCOME).path / "report.html").read_text()
    assert "&lt;script&gt;x" in report
    assert not any(mark in report for mark in ("<script", "src=", "href="))
    assert all(part in report for part in ("<svg", "norm2", "repaid"))


def test_a_run_killed_while_it_writes_leaves_the_repository_whole(tmp_path):
    script = (
        "import os, sys, time; from batchproof_training import train; from tests.loans import *\n"
        "os.fsync = lambda _: time.sleep(60)\n"
        "train(loans(), out=sys.argv[1], **OUTCOME)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as process:
        while process.poll() is None and not list(tmp_path.glob("*/*")):
            time.sleep(0.02)
        process.kill()
    assert (len(list(tmp_path.iterdir())), versions(tmp_path)) == (1, [])
    assert load(train(loans(), out=tmp_path, **OUTCOME).path).version == "1"


@pytest.mark.parametrize(
    ("file", "target", "test", "least"),
    [
        ("penguins.csv", "species", None, 0.97),
        ("penguins_raw.csv", "Species", None, 0.97),
        ("adult.data", -1, "adult.test", 0.860),
        ("optdigits.tra", -1, "optdigits.tes", 0.970),
        ("Telco-Customer-Churn.csv", "Churn", None, 0.77),
    ],
)
@pytest.mark.slow
def test_published_tables_train_as_they_are(folder_in, tmp_path, file, target, test, least):
    data = folder_in("BATCHPROOF_DATA")
    trained = train(data / file, target=target, test=test and data / test, out=tmp_path)
    assert (trained.test or trained.validation).value >= least


@pytest.mark.slow
def test_whole_numbers_on_a_scale_are_a_regression(folder_in, tmp_path):
    wine = folder_in("BATCHPROOF_DATA") / "winequality-white.csv"
    assert train(wine, target="quality", out=tmp_path, epochs=1).validation.metric == "rmse"
    # A quarter of every fifth row repeats a training row. Memorising earns nothing on the rest.
    assert train(**every_fifth(wine, "quality", ";"), out=tmp_path).test.value <= 0.76
