"""The decision that reasons are given for, and the rows that they compare with."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier

import batchproof
from batchproof import BatchproofError, load
from batchproof.bundle.folder import sha256
from tests.explaining import assert_explains, by_definition, effects, imported
from tests.graphs import graph, simple
from tests.loans import loans

LOANS = loans(400).astype({"région": "category", "children": "category"})
X, APPROVED = LOANS.drop(columns=["loss", "outcome"]), LOANS[LOANS.outcome == "repaid"]
DECISION = {"classes": ["repaid", "default"], "positive": "default", "threshold": 0.2}
ROOT = simple(2, "d = MatMul(x, w); y = Sqrt(d)", w=[[1.0], [-1.0]])


@pytest.fixture(scope="module")
def booster(tmp_path_factory):
    file = tmp_path_factory.mktemp("m") / "model.txt"
    fitted = LGBMClassifier(n_estimators=12, n_jobs=1, verbose=-1)
    fitted.fit(X, LOANS.outcome == "default").booster_.save_model(file)
    return file


@pytest.fixture(scope="module")
def lender(booster):
    return batchproof.export(booster, out=booster.parent / "m", reference=APPROVED, **DECISION)


def test_an_applicant_declined_below_one_half_gets_the_reasons_for_declining(lender):
    answers = assert_explains(load(lender), X)
    declined = [a for a in answers if 0.2 <= a["probabilities"]["default"] < 0.5]
    assert len(declined) > 20
    for answer in declined:
        about = answer["explained"]
        assert answer["prediction"] == about["class"] == "default"
        assert 1 / (1 + np.exp(-about["at_row"])) == pytest.approx(
            answer["probabilities"]["default"]
        )
        assert answer["reasons"][0]["contribution"] > 0


def test_the_first_class_can_be_the_positive_one(booster, tmp_path):
    options = DECISION | {"positive": "repaid", "threshold": 0.7}
    for answer in imported(tmp_path, booster, **options).predict(X):
        assert (answer["prediction"] == "repaid") == (answer["probabilities"]["repaid"] >= 0.7)


def test_a_lone_probability_is_that_of_the_last_class(tmp_path):
    def lone(body):
        return graph("(float[N,2] x) => (float[N,1] y)", body, w=[[1.0], [-2.0]])

    options = {"columns": [*"ab"], "reference": [[0, 0]], **DECISION}
    model = imported(tmp_path, lone("s = MatMul(x, w); y = Sigmoid(s)"), **options)
    declined, approved = model.explain([[1, 1], [0, 1]])
    assert declined["probabilities"] == pytest.approx({"repaid": 0.7310586, "default": 0.2689414})
    assert (declined["prediction"], approved["prediction"]) == ("default", "repaid")
    assert [(r["column"], r["contribution"]) for r in declined["reasons"]] == [("a", 1), ("b", -2)]
    (other := tmp_path / "other").mkdir()
    with pytest.raises(BatchproofError, match="If it is a logit, add a sigmoid"):
        imported(other, lone("y = MatMul(x, w)"), classes=["repaid", "default"])


def test_a_long_file_gives_a_hundred_rows_from_all_along_it(booster, lender, cli, tmp_path):
    APPROVED.to_csv(tmp_path / "approved.csv", index=False, sep=";", encoding="utf-8-sig")
    flags = ["--classes", "repaid,default", "--positive", "default", "--threshold", 0.2]
    result = cli(
        "export", booster, "--out", tmp_path, "--reference", tmp_path / "approved.csv", *flags
    )
    assert f"100 of the {len(APPROVED)} rows" in result.out
    assert load(tmp_path).model_hash == load(lender).model_hash
    chosen = APPROVED.iloc[np.arange(100) * len(APPROVED) // 100]
    assert (
        imported(tmp_path, booster, reference=chosen, **DECISION).model_hash
        == load(lender).model_hash
    )
    assert "approved.csv" in cli("inspect", tmp_path / "1").out


def test_the_hash_covers_the_reference(booster, lender, tmp_path):
    other = batchproof.export(booster, out=tmp_path, reference=X.iloc[0].to_dict(), **DECISION)
    assert load(other).model_hash != load(lender).model_hash
    (answer,) = load(other).explain(X[:1])
    assert all((r["value"], r["contribution"]) == (r["reference"], 0) for r in answer["reasons"])

    manifest = json.loads((other / "manifest.json").read_bytes())
    manifest["files"]["reasons.msgpack"] = sha256((lender / "reasons.msgpack").read_bytes())
    shutil.copy(lender / "reasons.msgpack", other)
    (other / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BatchproofError, match=r"reasons\.msgpack of .* is not the one"):
        load(other)


def test_a_pickle_carries_the_reference(lender):
    assert pickle.loads(pickle.dumps(load(lender))).explain(X[:2]) == load(lender).explain(X[:2])


def test_a_code_is_never_averaged(tmp_path):
    frame = pd.DataFrame({"code": [1, 1, 5, 90, 90, 90, 7], "size": [0.5, 1, 1, 1, 1, 1, 5]})
    (answer,) = imported(tmp_path, ROOT, calibrate=pd.concat([frame] * 3)).explain([[9, 1]])
    assert {r["column"]: r["reference"] for r in answer["reasons"]} == {"code": 7, "size": 1.5}


def test_a_trained_model_takes_a_reference_and_tries_every_order_against_each_row(root, tmp_path):
    source = root / "tests/stored/format-1/categories/1/source.onnx"
    model = imported(tmp_path, source, reference=X[-3:])

    def chance(rows):
        return [answer["probabilities"]["default"] for answer in model.predict(rows)]

    answers = assert_explains(model, X[:4], explain_class="default")
    np.testing.assert_allclose(effects(answers), by_definition(chance, X[:4], X[-3:]), atol=1e-14)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": [[2, 1]]}, "no column names"),
        ({"columns": [*"ab"], "reference": []}, "no rows to take as the reference"),
        ({"columns": [*"ab"], "reference": {"a": 1}}, "Cannot read the reference rows.*'b'"),
        ({"columns": [*"ab"], "reference": "absent.csv"}, "absent.csv"),
        ({"columns": [*"ab"], "reference": [[1, 2]]}, "refuses its reference"),
    ],
)
def test_a_reference_that_cannot_serve_stops_the_export(options, message, tmp_path):
    with pytest.raises(BatchproofError, match=message):
        imported(tmp_path, ROOT, **options)
    assert not (tmp_path / "m").exists()
