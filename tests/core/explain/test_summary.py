"""What is told of a row's reasons, checked against the model's own answers to changed rows."""

import numpy as np
import pandas as pd
import pytest

import batchproof
from batchproof.bundle.folder import open_bundle
from tests.explaining import imported
from tests.graphs import graph

COLUMNS = ["late", "years", "debt"]
# Most have never been late, so the typical `late` is 0, and its mean is 2.
REFERENCE = pd.DataFrame({"late": [0, 0, 0, 8.0], "years": [1, 2, 3, 9.0], "debt": [0.1, 0.2] * 2})
ROWS = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (40, 3)) / 2, columns=COLUMNS)
ROWS.loc[len(ROWS)] = [0, 8, 0]  # Every column counts the same way.
WEIGHTS = np.array([[0.5], [-0.4], [0.3]])
MODELS = {
    "log-odds": ("z = MatMul(x, w); y = Softmax(z)", WEIGHTS * [-0.5, 0.5]),
    "mixtures": ("z = MatMul(x, w); t = Tanh(z); y = Softmax(t)", WEIGHTS * [-0.3, 0.3]),
    "margins": ("z = MatMul(x, w); y = Softmax(z)", WEIGHTS * [-0.1, 0.1, 1.0]),
    "value": ("y = MatMul(x, w)", WEIGHTS),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    models = {}
    for name, (body, w) in MODELS.items():
        width = w.shape[1]
        source = graph(f"(float[N,3] x) => (float[N,{width}] y)", body, w=w.tolist())
        options = {"classes": [*"abc"][:width]} if width > 1 else {}
        folder = tmp_path_factory.mktemp("m")
        models[name] = imported(folder, source, columns=COLUMNS, reference=REFERENCE, **options)
    return models


def summarized(model, rows, explain_class=None):
    answers = model.explain(rows, explain_class=explain_class)
    model._explainer.summarize(model._scorer.encode(rows), answers, explain_class)
    return answers


def over_typical(model, row, reason, explain_class):
    answers = model.predict([row, row | {reason["column"]: reason["reference"]}])
    if explain_class is None:
        return np.subtract(*(np.ravel(answer["prediction"])[0] for answer in answers))
    scores = (answer.get("class_probabilities") or answer["probabilities"] for answer in answers)
    return np.subtract(*(score[explain_class] for score in scores))


@pytest.mark.parametrize(
    ("name", "explain_class"),
    [*((name, c) for name in ("log-odds", "mixtures", "margins") for c in "ab"), ("value", None)],
)
def test_a_value_set_beside_the_typical_one_moves_the_answer_as_told(made, name, explain_class):
    model, directions, withheld = made[name], set(), 0
    answers = summarized(model, rows := ROWS.to_dict("records"), explain_class)
    for row, answer in zip(rows, answers, strict=True):
        summary = answer["reasons_summary"]
        assert summary["class"] == explain_class
        for reason in answer["reasons"]:
            column, sign = reason["column"], np.sign(reason["contribution"])
            moved = np.sign(over_typical(model, row, reason, explain_class))
            if column in summary["comparable"]:
                assert moved == sign != 0
                directions.add(sign)
            if column in summary["main"] and name == "margins":
                assert moved != -sign
            withheld += moved == -sign
    assert directions == {1, -1}
    assert withheld  # The control: these rows have contributions that would mislead.


@pytest.mark.parametrize("name", ["log-odds", "value"])
def test_rounding_is_not_a_reason(made, name):
    (answer,) = summarized(made[name], [REFERENCE.mean().to_dict()])
    assert 0 < max(abs(reason["contribution"]) for reason in answer["reasons"]) < 1e-8
    assert answer["reasons_summary"]["counted"] == answer["reasons_summary"]["main"] == []


def test_a_small_real_effect_is_a_reason(made):
    (answer,) = summarized(made["value"], [REFERENCE.mean().to_dict() | {"debt": 0.5}])
    assert answer["reasons_summary"]["main"] == answer["reasons_summary"]["counted"] == ["debt"]


def test_the_reference_typed_to_four_digits_has_no_reasons(ready):
    model = batchproof.load(ready)
    typed = [float(f"{seen.mean:.4g}") for seen in open_bundle(ready).stats().columns]
    same, larger = summarized(model, [typed, [1.5 * typed[0], *typed[1:]]])
    assert max(abs(reason["contribution"]) for reason in same["reasons"]) > 1e-5
    assert same["reasons_summary"]["counted"] == []
    assert larger["reasons_summary"]["main"] == ["mean_radius"]
