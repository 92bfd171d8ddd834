import pickle
import shutil

import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import batchproof
import batchproof_service
import batchproof_training
from batchproof import InputError, load
from batchproof.schema.names import match_names
from tests.loans import loans, records

ROW = {"income": 30_000, "age": 40, "rate": 3, "région": "south", "children": 2}


@pytest.fixture(scope="module")
def model(models):
    return load(models / "batch-exact")


def test_the_public_names():
    assert batchproof.__all__ == [
        "BatchproofError",
        "InputError",
        "Model",
        "ParityError",
        "export",
        "load",
        "promote",
        "replay",
    ]
    assert batchproof_training.__all__ == ["Trained", "train"]
    assert batchproof_service.__all__ == ["create_app"]


def test_a_frame_dicts_and_an_array_give_the_same_answers(model):
    frame = loans(50, seed=2)
    forms = [frame[frame.columns[::-1]], frame.convert_dtypes(), frame.to_dict("list")]
    forms += [records(frame), frame.iloc[:, :5].to_numpy()]
    assert [model.predict(form) for form in forms] == [model.predict(frame)] * 5
    assert model.predict([]) == model.predict(frame[:0]) == []


def test_spelling_does_not_change_an_answer(model):
    typed = {" INCOME": "30,000.0", "age": "40", "rate": " 3 ", "Région": "South ", "children": "2"}
    assert model.predict([typed]) == model.predict(ROW)


def test_a_name_may_be_respelled_unless_it_is_another_columns():
    assert match_names(["bill_length"], ["Bill Length"]) == ["Bill Length"]
    with pytest.raises(InputError, match="column 'X': This column is absent"):
        match_names(["x", "X"], ["x"])


def test_every_unseen_category_gets_one_answer_and_is_named(model):
    east, west, known = model.predict([ROW | {"région": r} for r in ("east", "west", "north")])
    assert east == west
    assert (east["unseen"], "unseen" in known) == (["région"], False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"age": "old"}, "row 1, column 'age': 'old' is not a number"),
        ({"agee" if k == "age" else k: v for k, v in ROW.items()}, "absent. Is it 'agee'"),
        ([1, 2], "row 1: Expected 5 values, got 2"),
    ],
)
def test_a_bad_row_is_named(model, row, message):
    with pytest.raises(InputError, match=message):
        model.predict([ROW, row])


def test_a_row_that_fails_inside_the_model_is_named(models):
    rows = [{"item": item, "context": [0, 0, 0, 0]} for item in (1, 2, 10, 3)]
    with pytest.raises(InputError, match="In row 2, column 'item': An index is out of range"):
        load(models / "lookup", device="cpu").predict(rows)


def test_a_pickled_model_needs_no_folder(models, tmp_path, model):
    pickled = pickle.dumps(load(shutil.copytree(models / "batch-exact", tmp_path / "m")))
    shutil.rmtree(tmp_path / "m")
    assert pickle.loads(pickled).predict(ROW) == model.predict(ROW)


@pytest.mark.filterwarnings("ignore")  # Dask's own, at shutdown
def test_dask_gives_the_bits_of_a_single_process(model):
    def score(part, model):
        risks = [answer["probabilities"]["default"] for answer in model.predict(part)]
        return pd.Series(risks, part.index, float)

    frame = loans(3000, seed=3)
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with Client(n_workers=2, threads_per_worker=2, **options):
        parts = dask.dataframe.from_pandas(frame, npartitions=7)
        risks = parts.map_partitions(score, model, meta=(None, float)).compute()
    assert np.asarray(risks).tobytes() == np.asarray(score(frame, model)).tobytes()
