import hashlib
import io
import json
import tracemalloc
from functools import partial

import numpy as np
import onnx
import pandas as pd
import pyarrow.parquet
import pytest

from batchproof import BatchproofError, InputError, load
from batchproof.explain import estimate, mixtures, shapley
from tests.explaining import assert_explains, effects, imported
from tests.graphs import simple
from tests.loans import loans, records

PINNED = {"loans": "2d72d7fe46eeb430", "cancer": "62d1f97767d038f7"}


@pytest.fixture(scope="module")
def stored(root, ready):
    """Two stored bundles with rows: one has few enough columns to enumerate, and one has not."""
    folder = root / "tests/stored/format-1/categories"
    columns = json.loads((ready / "stats.json").read_bytes())["columns"]
    rows = [[c["high" if i % n else "low"] for i, c in enumerate(columns)] for n in (1, 2, 3)]
    return {
        "loans": (folder, json.loads((folder / "answers.json").read_bytes())["rows"]),
        "cancer": (ready, rows),
    }


def digest(answers):
    return hashlib.sha256(effects(answers).astype("<f8").tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("name", PINNED)
def test_a_stored_bundle_gives_the_reasons_it_gave_in_any_batch(stored, name, device, monkeypatch):
    path, rows = stored[name]
    model = load(path, device=device)
    answers = assert_explains(model, rows)
    assert digest(answers) == PINNED[name]
    monkeypatch.setattr(mixtures, "RUN_BYTES", 2**14 if name == "cancer" else 700)
    model = load(path, device=device)
    assert [model.explain([row])[0] for row in rows[:3]] == answers[:3]


def test_control_the_order_of_the_sum_shows_in_the_bits():
    plan, scores = (
        shapley.paired_orders(shapley.orders(30, range(16))),
        np.random.default_rng(0).random((1, 930)) ** 9,
    )
    turned = shapley.Plan(**vars(plan) | {"before": plan.before[::-1], "after": plan.after[::-1]})
    assert (shapley.contributions(plan, scores) != shapley.contributions(turned, scores)).any()


def test_control_other_orders_give_other_reasons(stored, monkeypatch):
    monkeypatch.setattr(shapley, "FIRST_PAIRS", 15)
    path, rows = stored["cancer"]
    assert digest(load(path).explain(rows)) != PINNED["cancer"]


def test_the_stated_reference_row_has_the_stated_score(stored):
    path, rows = stored["loans"]
    model = load(path)
    for answer in model.explain(rows[:4]):
        reference = {r["column"]: r["reference"] for r in answer["reasons"]}
        assert (reference["age"], reference["région"]) == (50.45, "south")
        label, about = answer["prediction"], answer["explained"]
        assert about["score"] == f"probability of {label}"
        assert about["at_row"] == answer["probabilities"][label]
        assert about["at_reference"] == model.predict(reference)[0]["probabilities"][label]
        assert np.diff([r["contribution"] for r in answer["reasons"]]).max() <= 0
    assert model.explain([]) == []


def test_a_caller_may_name_the_class(stored, cli, tmp_path):
    path, rows = stored["loans"]
    model = load(path)
    default, repaid = (model.explain(rows, explain_class=name) for name in ("default", "repaid"))
    assert {answer["explained"]["score"] for answer in default} == {"probability of default"}
    np.testing.assert_allclose(effects(default), -effects(repaid), atol=1e-6)

    loans(9).to_csv(tmp_path / "in.csv", index=False)
    predict = partial(cli, "predict", path, tmp_path / "in.csv", "--explain-class")
    assert predict("repaid", "--reasons", 1).out.count("probability of repaid") == 9
    assert "error: There is no class 'late'" in predict("late", "--reasons", 1).err
    assert "what --reasons K explains" in predict("repaid").err


def test_a_regression_explains_its_value(root):
    model = load(root / "tests/stored/format-1/regression")
    (answer,) = assert_explains(model, records(loans(1)))
    assert answer["explained"]["at_row"] == answer["prediction"]
    assert np.diff([abs(r["contribution"]) for r in answer["reasons"]]).max() <= 0
    with pytest.raises(InputError, match="no class 0: the model gives a value"):
        model.explain(records(loans(1)), explain_class=0)


def test_a_wide_models_made_up_rows_are_never_all_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(mixtures, "RUN_BYTES", 2**17)
    monkeypatch.setattr(estimate, "MOST_ROWS", 0)
    frame = pd.DataFrame(np.random.default_rng(0).random((20, 200), "f4")).add_prefix("c")
    model = imported(
        tmp_path, simple(200, "s = MatMul(x, w); y = Abs(s)", w=(200, 1)), calibrate=frame
    )
    tracemalloc.start()
    model.explain(frame[:1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * shapley.FIRST_PAIRS * 199 * 200 * 4 / 2


def test_a_refused_mixture_names_the_callers_row(tmp_path):
    frame = pd.DataFrame({"a": [1.0, 3.0] * 10, "b": [0.0, 2.0] * 10})
    source = simple(2, "d = MatMul(x, w); y = Sqrt(d)", w=[[1.0], [-1.0]])
    with pytest.raises(InputError, match="row 1: The model refuses a mixture"):
        imported(tmp_path, source, calibrate=frame).explain([[2, 1], [9, 8]])


def test_a_model_that_cannot_give_reasons_says_what_to_export_with(root, cli, tmp_path):
    with pytest.raises(BatchproofError, match=r"no column names.*--calibrate DATA.*--columns"):
        load(root / "tests/stored/format-1/imported").explain([])
    onnx.save(simple(2, "y = Relu(x)"), tmp_path / "in.onnx")
    cli("export", tmp_path / "in.onnx", "--out", tmp_path / "m", "--columns", "a,b")
    (tmp_path / "in.csv").write_text("a,b\n1,2\n")
    result = cli("predict", tmp_path / "m", tmp_path / "in.csv", "--reasons", 1)
    assert result.status == 2
    assert "no statistics" in result.err


def test_a_scored_file_has_the_main_reasons_and_its_model(stored, cli, tmp_path):
    path, frame, data = stored["loans"][0], loans(40), tmp_path / "in.csv"
    model = load(path)
    frame.to_csv(data, index=False)
    cli("predict", path, data, "--reasons", 9, "--out", tmp_path / "out.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert table.schema.metadata[b"batchproof.model_hash"].decode() == model.model_hash
    assert table.schema.metadata[b"batchproof.model_version"] == b"1"
    assert table.column_names[-1] == "reason_5_contribution"
    second = [answer["reasons"][1] for answer in model.explain(frame)]
    named = [reason["column"] if reason["contribution"] else None for reason in second]
    assert table["reason_2"].to_pylist() == named
    assert None in named  # A column that moved nothing is not given as a reason.
    assert table["reason_2_contribution"].to_pylist() == [r["contribution"] for r in second]

    out = pd.read_csv(io.StringIO(cli("predict", path, data, "--reasons", 1, "--stamp").out))
    assert list(out)[-3:] == ["reason_1_contribution", "model_version", "model_hash"]
    assert set(out.model_hash) == {model.model_hash}
