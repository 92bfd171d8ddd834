import io
import signal
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from batchproof import load
from batchproof.bundle.folder import open_bundle
from batchproof.cli import main
from batchproof.schema.answers import output_for
from batchproof.tables import header, writers
from tests.loans import loans, records

READERS = {
    "csv": pd.read_csv,
    "tsv.gz": partial(pd.read_csv, sep="\t"),
    "jsonl": partial(pd.read_json, lines=True, precise_float=True),
    "parquet": pd.read_parquet,
}


@pytest.fixture
def predict(cli, models, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "CHUNK_CELLS", 500)

    def predict(frame, *flags):
        frame.to_csv(tmp_path / "in.csv", index=False)
        return cli("predict", models / "batch-exact", tmp_path / "in.csv", *flags)

    return predict


@pytest.mark.parametrize("suffix", READERS)
def test_rows_come_out_in_order_with_the_models_bits(predict, models, tmp_path, suffix):
    frame = loans().assign(id=[f"L{n}" for n in range(600)])
    predict(frame[frame.columns[::-1]], "--out", tmp_path / f"out.{suffix}", "--keep", "id")
    out = READERS[suffix](tmp_path / f"out.{suffix}")
    answers = load(models / "batch-exact").predict(frame)
    assert list(out) == ["id", "prediction", "probability_default", "probability_repaid"]
    assert out.to_numpy().tolist() == [
        [name, answer["prediction"], *answer["probabilities"].values()]
        for name, answer in zip(frame.id, answers, strict=True)
    ]


def test_a_bad_row_is_named_and_nothing_is_written(predict, tmp_path):
    frame = loans().astype({"age": object})
    frame.loc[449, "age"] = "old"
    (tmp_path / "out.csv").write_text("earlier")
    assert "row 450 (line 451), column 'age'" in predict(frame, "--out", tmp_path / "out.csv").err
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    assert predict(frame).out == ""


def test_the_data_is_never_overwritten(predict, tmp_path):
    assert "would replace the data" in predict(loans(), "--out", tmp_path / "in.csv").err


def test_text_never_becomes_a_formula(predict):
    frame = loans(4).assign(**{"=name": ["=1+1", "@SUM(A1)", "-2+3", "-2.5"]})
    out = pd.read_csv(io.StringIO(predict(frame, "--keep", "=name").out))
    assert out["'=name"].tolist() == ["'=1+1", "'@SUM(A1)", "'-2+3", "-2.5"]


def test_unseen_categories_are_counted(predict):
    assert "'région': 9 of the rows had a category" in predict(loans(9).assign(région="east")).err


def test_an_imported_model_scores_an_array(cli, models, tmp_path):
    np.save(tmp_path / "rows.npy", [[1, 0, 0], [0, 1, 1]])
    out = cli("predict", models / "sums", tmp_path / "rows.npy").out
    assert out.splitlines() == ["prediction_0,prediction_1", "4.0,1.0", "8.0,1.0"]


def test_an_index_is_not_read_by_position(cli, models, tmp_path):
    (tmp_path / "in.csv").write_text(",a,b,c\n0,1,0,0\n1,0,1,1\n")
    result = cli("predict", models / "sums", tmp_path / "in.csv")
    assert result.out.splitlines()[1:] == ["4.0,1.0", "8.0,1.0"]
    assert "Left out 'column1'" in result.err


def test_a_long_file_in_another_encoding_has_the_bits_of_single_rows(cli, models, tmp_path):
    frame = loans(2500)
    frame.to_csv(tmp_path / "in.csv", index=False, encoding="cp1252", sep=";", decimal=",")
    out = cli("predict", models / "loss", tmp_path / "in.csv", "--encoding", "cp1252").out
    answers = load(models / "loss").predict(records(frame))
    assert out.split()[1:] == [repr(answer["prediction"]) for answer in answers]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_no_draft(models, tmp_path, monkeypatch, request, stop):
    # A shell starts its background jobs with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt(*_):
        assert list(tmp_path.glob(".draft-*"))
        signal.raise_signal(stop)

    monkeypatch.setattr(writers, "csv_lines", interrupt)
    loans(9).to_csv(data := tmp_path / "in.csv", index=False)
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["predict", str(models / "loss"), str(data), f"--out={tmp_path}/out.csv"]))
    assert stopped.value.code == 128 + stop
    assert list(tmp_path.iterdir()) == [data]


def test_numbers_out_of_range_are_counted(predict):
    assert "'rate': 9 of the rows had a number far" in predict(loans(9).assign(rate=900)).err


@pytest.mark.parametrize("threshold", [None, (0, 0.25), (1, 0.7)])
def test_a_file_predicts_the_class_that_an_answer_does(models, threshold):
    manifest = open_bundle(models / "batch-exact").manifest
    manifest = replace(manifest, table=replace(manifest.table, threshold=threshold))
    outputs = {"probabilities": np.float32([[0.5, 0.5], [0.25, 0.75], [0.3, 0.7], [0.1, 0.9]])}
    expected = [answer["prediction"] for answer in output_for(manifest).answers(outputs)]
    indices, labels = output_for(manifest).columns(outputs)["prediction"]
    assert [labels[index] for index in indices] == expected


def test_an_encoding_is_refused_for_a_file_that_is_not_text(cli, models, tmp_path):
    loans(9).to_parquet(data := tmp_path / "in.parquet")
    result = cli("predict", models / "loss", data, "--encoding=cp1252")
    assert (result.status, "--encoding is for a text file" in result.err) == (2, True)
