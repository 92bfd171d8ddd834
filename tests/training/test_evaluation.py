import re

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import batchproof
from batchproof.compiler.export import export_model
from tests.graphs import graph
from tests.loans import loans

NUMBERS = ["age", "rate"]


@pytest.fixture
def later():
    return loans(300, seed=1)


@pytest.fixture
def evaluate(cli, tmp_path):
    def run(model, frame, *options):
        frame.to_csv(tmp_path / "later.csv", index=False)
        return cli("evaluate", model, tmp_path / "later.csv", "--device=cpu", *options)

    return run


@pytest.fixture
def imported(tmp_path):
    def export(model, frame):
        graph = to_onnx(model, frame[NUMBERS].to_numpy(np.float32)[:1])
        (tmp_path / "source.onnx").write_bytes(graph.SerializeToString())
        return export_model(tmp_path / "source.onnx", tmp_path / "theirs", columns=NUMBERS)[0].path

    return export


def test_the_figures_are_those_of_the_models_own_answers(evaluate, models, later):
    model = models / "batch-exact"
    answers = pd.DataFrame(batchproof.load(model, device="cpu").predict(later))
    risk, true = [p["default"] for p in answers.probabilities], later.outcome == "default"
    accuracy = np.average(answers.prediction == later.outcome, weights=later.age)
    auc = metrics.roc_auc_score(true, risk, sample_weight=later.age)
    out = evaluate(model, later, "--weight", "age").out
    assert f"accuracy: {accuracy:.4f} on 300 rows" in out
    assert f" AUC {auc:.4f}" in out


def test_rows_with_no_label_or_a_new_one_are_accounted_for(evaluate, models, later):
    later.loc[:1, "outcome"], later.loc[2:4, "outcome"] = None, "sold"
    result = evaluate(models / "batch-exact", later)
    assert "298 rows" in result.out
    assert all(part in result.err for part in ("Left out 2", "Counted 3", "'sold'"))


def test_unseen_categories_are_counted_among_the_rows_that_are_judged(evaluate, models, later):
    assert "has not seen" not in evaluate(models / "batch-exact", later).err
    later.loc[:9, "région"], later.loc[0, "outcome"] = "islands", None
    notice = "Column 'région': 9 of the rows had a category that batch-exact version 1 has not seen"
    assert notice in evaluate(models / "batch-exact", later).err


@pytest.mark.parametrize("labels", [("default", "repaid"), (1, 0), (7, 3), (True, False)])
def test_an_imported_classifier_is_judged_by_its_own_labels(evaluate, imported, later, labels):
    true, x = later.outcome == "default", later[NUMBERS].to_numpy()
    later["outcome"] = np.where(true, *labels)
    model = LogisticRegression().fit(x, later.outcome)
    out = evaluate(imported(model, later), later, "--target=outcome").out
    auc = metrics.roc_auc_score(later.outcome, model.predict_proba(x)[:, 1])
    assert f"accuracy: {model.score(x, later.outcome):.4f}" in out
    assert f" AUC {auc:.4f}" in out


@pytest.mark.parametrize("outputs", ["float[N,2] y", "float[N,3] embedding, float[N,2] y"])
def test_logits_are_judged_under_their_classes_names(evaluate, later, tmp_path, outputs):
    body = "y = MatMul(x, w); embedding = MatMul(x, e)"
    logits = graph(f"(float[N,2] x) => ({outputs})", body, w=np.diag([0.0, 1.0]), e=(2, 3))
    (source := tmp_path / "logits.onnx").write_bytes(logits.SerializeToString())
    batchproof.export(source, out=tmp_path / "m", columns=NUMBERS, classes=["repaid", "default"])
    auc = metrics.roc_auc_score(later.outcome == "default", later.rate)
    assert f" AUC {auc:.4f}" in evaluate(tmp_path / "m", later, "--target=outcome").out


def test_a_better_model_is_told_from_a_worse_one_the_same_way_each_time(
    evaluate, imported, models, later
):
    theirs = imported(LinearRegression().fit(later[NUMBERS].to_numpy(), later.loss), later)
    first, again = (evaluate(models / "loss", later, "--against", theirs).out for _ in range(2))
    assert first == again
    assert re.search(r"RMSE .* -[\d.]+ to -[\d.]+ +better", first)
    assert "too few rows" in evaluate(models / "loss", later[:1], "--against", theirs).out
    assert "--target" in evaluate(theirs, later).err


def test_a_model_does_not_differ_from_itself(evaluate, models, later):
    out = evaluate(models / "batch-exact", later, "--against", models / "batch-exact").out
    assert out.count("+0.0000 to +0.0000  no clear difference") == 4


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("batch-exact", ["--target=outcom"], "no column 'outcom'"),
        ("batch-exact", ["--target=région"], "none of the model's classes"),
        ("batch-exact", ["--weight=income"], "A weight is a number"),
        ("loss", ["--target=outcome"], "row 1"),
        ("sums", ["--target=loss"], "no column names"),
    ],
)
def test_what_cannot_be_judged_is_explained(evaluate, models, later, model, options, words):
    result = evaluate(models / model, later, *options)
    assert result.status == 2
    assert words in result.err
