"""What an answer says besides its probabilities."""

import msgspec
import numpy as np
import pandas as pd
import pytest

from batchproof import load
from batchproof.bundle.folder import open_bundle
from batchproof.bundle.signature import PROBABILITIES
from batchproof.schema.answers import output_for
from tests.loans import loans, records
from tests.wire import eventually, metric, predict

ROW = records(loans(1))[0]


def test_a_number_in_the_wrong_unit_is_listed_and_counted(client, models):
    rows = [ROW, ROW | {"rate": 837, "age": -300}, ROW | {"rate": 12, "income": None}]
    counter = "batchproof_out_of_range_values_total"
    before = metric(client, counter, model="none-exact", column="rate")
    answers = predict(client, "none-exact", rows).json()["predictions"]
    assert [answer.get("out_of_range") for answer in answers] == [None, ["age", "rate"], None]
    assert load(models / "none-exact").predict(pd.DataFrame(rows)) == answers
    eventually(lambda: metric(client, counter, model="none-exact", column="rate") == before + 1)
    assert "out_of_range" in client.get("/openapi.json").text


def test_control_fresh_rows_are_in_range(models):
    answers = load(models / "none-exact").predict(loans(seed=1))
    assert sum("out_of_range" in answer for answer in answers) <= 1


@pytest.mark.parametrize(
    ("threshold", "predicted"),
    [
        (None, "repaid repaid default"),
        ((0, 0.25), "repaid default default"),
        ((1, 0.8), "repaid default default"),
    ],
)
def test_the_rarer_class_is_predicted_from_the_threshold_on(models, threshold, predicted):
    manifest = open_bundle(models / "none-exact").manifest
    table = msgspec.structs.replace(manifest.table, threshold=threshold)
    outputs = {PROBABILITIES: np.array([[0.125, 0.875], [0.25, 0.75], [0.75, 0.25]], "f4")}
    answers = output_for(msgspec.structs.replace(manifest, table=table)).answers(outputs)
    assert [answer["prediction"] for answer in answers] == predicted.split()
