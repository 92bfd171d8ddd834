"""Comparing with answers that the original gave, and naming an ONNX file's classes."""

from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import batchproof
from batchproof import BatchproofError, ParityError, load
from batchproof.compiler.frontend.imported import Library
from batchproof.compiler.frontend.sources import import_source
from batchproof.compiler.judge import parity
from tests.graphs import simple

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 8)).round(2), columns=[*"abcdefgh"])
OUTCOME = np.where(ROWS.a - 2 * ROWS.f + ROWS.g > 1, "default", "repaid")
MODEL = LogisticRegression().fit(ROWS.to_numpy(), OUTCOME)
RISK = MODEL.predict_proba(ROWS.to_numpy())[:, 0]


def converted(model, folder, **options):
    file = to_onnx(model, ROWS.to_numpy("f4"), options={"zipmap": False, **options})
    onnx.save(file, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture
def run(cli, tmp_path):
    def export(frame, *flags):
        frame.to_csv(tmp_path / "rows.csv", index=False)
        given = ("--calibrate", tmp_path / "rows.csv", "--expected", "old", *flags)
        return cli("export", converted(MODEL, tmp_path), "--out", tmp_path / "out", *given)

    return export


@pytest.mark.parametrize("old", [1 - RISK, (1 - RISK).round(4), MODEL.predict(ROWS.to_numpy())])
def test_answers_that_match_are_recorded(old, run, cli, tmp_path):
    assert "Against the column 'old': the largest" in run(ROWS.assign(old=old)).out
    shown = cli("inspect", tmp_path / "out").out
    assert "Against the column 'old'" in shown
    assert "Not compared" not in shown


def test_inspect_says_when_there_was_no_such_check(cli, tmp_path):
    batchproof.export(converted(MODEL, tmp_path), out=tmp_path / "out")
    assert "Not compared with the model that this was" in cli("inspect", tmp_path / "out").out


SWAPPED = ROWS[[*"abcdegfh"]]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (ROWS.assign(old=RISK), "scores of the class 'default'. Pass --positive default."),
        (SWAPPED.assign(old=1 - RISK), "It matches with 'g' and 'f' swapped."),
        (ROWS.assign(old=1 - RISK + 1e-3 * (ROWS.index == 16)), "on 1 of 80 rows"),
    ],
)
def test_a_mismatch_publishes_nothing_and_shows_its_likely_cause(frame, cause, run, tmp_path):
    result = run(frame)
    assert (result.status, (tmp_path / "out").exists()) == (1, False)
    assert cause in result.err
    assert "Row  Expected" in result.err


def test_python_raises_the_same(tmp_path):
    with pytest.raises(ParityError, match="Pass --positive default"):
        batchproof.export(
            converted(MODEL, tmp_path),
            out=tmp_path / "o",
            calibrate=ROWS.assign(old=RISK),
            expected="old",
        )


def test_every_column_is_shown(run):
    assert "a, b, c, d, e, f, g, h" in run(ROWS.assign(old=RISK), "--positive", "DEFAULT").out


@pytest.mark.parametrize("listed", [False, True])
def test_classes_get_their_names_and_the_keys_that_existed_stay(listed, cli, tmp_path):
    file = converted(MODEL, tmp_path, output_class_labels=listed)
    (answer,) = load(path := batchproof.export(file, out=tmp_path / "o", calibrate=ROWS)).predict(
        ROWS[:1]
    )
    assert list(answer) == ["prediction", "label", "probabilities", "class_probabilities"]
    assert answer["class_probabilities"] == dict(
        zip(MODEL.classes_, answer["probabilities"], strict=True)
    )
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    header = cli("predict", path, tmp_path / "rows.csv").out.splitlines()[0]
    assert (
        header
        == "prediction,probabilities_0,probabilities_1,probability_default,probability_repaid"
    )
    assert load(path).explain(ROWS[:1])[0]["explained"]["score"] == f"log-odds of {answer['label']}"


def test_the_prediction_follows_the_threshold_and_no_label_contradicts_it(tmp_path):
    path = batchproof.export(
        converted(MODEL, tmp_path), out=tmp_path / "o", positive="default", threshold=0.2
    )
    answers = load(path).predict(ROWS.to_numpy())
    assert (
        [x["prediction"] == "default" for x in answers]
        == (RISK >= 0.2).tolist()
        != (RISK >= 0.5).tolist()
    )
    assert "label" not in answers[0]


def test_the_models_own_class_names_keep_their_meaning_in_any_order(tmp_path):
    path = batchproof.export(MODEL, out=tmp_path, classes=["Repaid", "Default"])
    ours = [answer["probabilities"]["Default"] for answer in load(path).predict(ROWS.to_numpy())]
    np.testing.assert_allclose(ours, RISK, atol=1e-7)


def test_no_labels_are_claimed_for_logits_that_have_no_classes(cli, tmp_path):
    onnx.save(simple(2, "y = Neg(x)"), tmp_path / "m.onnx")
    ROWS[["a", "b"]].assign(c=-ROWS.a, d=-ROWS.b).to_csv(tmp_path / "rows.csv", index=False)
    given = "--calibrate", tmp_path / "rows.csv", "--expected", "c", "--expected", "d"
    printed = cli("export", tmp_path / "m.onnx", "--out", tmp_path / "o", *given).out
    (line,) = (line for line in printed.splitlines() if line.startswith("Against the column"))
    assert "label" not in line


def test_export_warns_if_it_could_compare_no_row(monkeypatch, tmp_path):
    monkeypatch.setattr(parity, "judge", lambda *_, **__: None)
    with pytest.warns(UserWarning, match="no rows were compared"):
        batchproof.export(converted(MODEL, tmp_path), out=tmp_path / "out")


def test_a_nan_from_the_library_does_not_excuse_its_other_answers(monkeypatch, tmp_path):
    def scores(rows):
        return np.array([[np.nan, np.nan], [7.0, 7.0]])

    def with_library(*given):
        library = Library("a library", scores, {"a": [1.0, 2.0], "b": [3.0, 4.0]})
        return replace(import_source(*given), library=library)

    monkeypatch.setattr("batchproof.compiler.export.import_source", with_library)
    onnx.save(simple(2, "y = Neg(x)"), tmp_path / "m.onnx")
    with pytest.raises(BatchproofError, match="a library gives an answer that is not a finite"):
        batchproof.export(tmp_path / "m.onnx", out=tmp_path / "o", columns=["a", "b"])


def test_logits_keep_their_values_under_their_names(tmp_path):
    onnx.save(simple(2, "y = Neg(x)"), tmp_path / "m.onnx")
    path = batchproof.export(tmp_path / "m.onnx", out=tmp_path / "o", classes=["cat", "dog"])
    assert load(path).predict([[3, 1]]) == [
        {"prediction": "dog", "y": [-3, -1], "class_scores": {"cat": -3, "dog": -1}}
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["a", "b", "c"]}, "has 3 names for the classes"),
        ({"classes": ["a", "a"]}, "named once"),
        ({"positive": "late"}, "There is no class 'late'"),
        ({"threshold": 0.2}, "--positive default or repaid"),
        ({"threshold": 2, "positive": "default"}, "between 0 and 1"),
        ({"expected": "old"}, "--expected names a column"),
        ({"prompts": {"query": "q: "}}, "for a model with a --tokenizer"),
        ({"classes": ["repaid", "late"]}, "gives the name 'repaid' to the model's class 'default'"),
        ({"max_length": 8}, "--max-length does not apply"),
        ({"missing": -999}, "--missing is for columns"),
        ({"calibrate": ROWS, "columns": list(ROWS), "ignore": "id"}, "Cannot ignore 'id'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, message, tmp_path):
    with pytest.raises(BatchproofError, match=message):
        batchproof.export(converted(MODEL, tmp_path), out=tmp_path / "out", **options)


def test_several_labels_have_their_rows_put_first(tmp_path):
    labels = (ROWS[["a", "b"]] > 0).to_numpy(int)
    forest = RandomForestClassifier(5, max_depth=3, random_state=0).fit(ROWS.to_numpy(), labels)
    first, second = (x[:, 1] for x in forest.predict_proba(ROWS.to_numpy()))
    rows = ROWS.assign(first=first, second=second)
    options = {"out": tmp_path / "o", "calibrate": rows, "expected": ["first", "second"]}
    with pytest.warns(UserWarning, match="'probabilities' from axis 1 were moved"):
        path = batchproof.export(converted(forest, tmp_path), **options)
    ours = load(path).run({"X": ROWS.to_numpy("f4")})["probabilities"]
    np.testing.assert_allclose(ours[..., 1].T, [first, second], atol=1e-6)


@pytest.mark.parametrize(
    ("file", "flags", "status"),
    [
        ("lightgbm_categories.txt", "", 0),
        ("lightgbm_categories.onnx", "", 2),
        ("xgboost_stopped_early.json", "", 0),
        ("boosting_float64.onnx", "", 1),
        ("logistic_classes.onnx", "--positive default", 0),
    ],
)
def test_files_that_the_libraries_wrote_match_or_are_refused(
    file, flags, status, cli, folder_in, tmp_path
):
    path = folder_in("BATCHPROOF_FITTED") / file
    given = ("--calibrate", path.with_suffix(".csv"), "--expected", "expected", *flags.split())
    assert cli("export", path, "--out", tmp_path, *given).status == status
