import io
from functools import partial

import numpy as np
import pandas as pd
import pytest

from batchproof import load
from batchproof.tables import grid
from tests.loans import loans

READERS = {
    "csv": pd.read_csv,
    "tsv.gz": partial(pd.read_csv, sep="\t"),
    "jsonl": partial(pd.read_json, lines=True, precise_float=True),
    "parquet": pd.read_parquet,
}


@pytest.fixture
def predict(cli, models, tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "CHUNK_CELLS", 500)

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
