"""`top_k` keeps a classifier's best classes."""

import csv

import numpy as np
import onnx
import pytest

from batchproof import InputError, export, load
from tests.graphs import simple

ROWS = np.array([[1, 3, 2, 0], [5, 0, 0, 5]], "f4")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Models whose scores are their rows: one with the classes a to d, and one with none."""
    folder = tmp_path_factory.mktemp("top")
    onnx.save(simple(4, "y = Relu(x)"), folder / "model.onnx")
    export(folder / "model.onnx", out=folder / "named", classes=list("abcd"))
    export(folder / "model.onnx", out=folder / "plain")
    return folder


def test_the_best_come_first_and_ties_keep_the_models_order(folder):
    model = load(folder / "named")
    kept = [list(answer["class_scores"].items()) for answer in model.predict(ROWS, top_k=3)]
    assert kept == [[("b", 3), ("c", 2), ("a", 1)], [("a", 5), ("d", 5), ("b", 0)]]
    assert model.predict(ROWS, top_k=9) == model.predict(ROWS)


def test_a_file_gets_a_class_and_a_score_for_each_rank(folder, cli):
    np.save(folder / "rows.npy", ROWS)
    lines = cli("predict", folder / "named", folder / "rows.npy", "--top-k=2").out.splitlines()
    assert list(csv.reader(lines)) == [
        ["prediction", "top_1", "top_1_score", "top_2", "top_2_score"],
        ["b", "b", "3.0", "c", "2.0"],
        ["a", "a", "5.0", "d", "5.0"],
    ]


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [("plain", 1, "has none"), ("named", 0, "from 1"), ("named", True, "from 1")],
)
def test_a_top_k_that_cannot_be_honoured_is_refused(folder, name, count, message):
    with pytest.raises(InputError, match=message):
        load(folder / name).predict(ROWS, top_k=count)
