"""What drift says of a column, and which requests it leaves out."""

import msgspec
import numpy as np
import pytest

from batchproof.bundle.manifest import Column, Table
from batchproof.bundle.stats import NormStats, Stats
from batchproof.schema.columns import column_stats
from batchproof_service.models.drift.findings import judge
from batchproof_service.models.drift.sums import add, column_sums, norm_sums
from tests.loans import loans, records
from tests.wire import DOORS, eventually, metric, predict, through

AGES = np.tile([30.0, 50.0], 500)
PLANS = ("monthly", "yearly")
NO_SCORE = Table((), target="", classes=(), layout=())


def finding(trained, recent, categories=()):
    column = Column("c", "category" if categories else "number", categories)
    table = Table((column,), target="y", classes=(), layout=("c", "y"))
    stats = Stats(len(trained), column_stats(table, np.array(trained, float)[:, None]))
    parts = np.array_split(np.array(recent, float)[:, None], 2)
    sums = add([column_sums(part, table, stats.columns, "columns") for part in parts])
    drift = judge(sums | {"rows": np.array(len(recent))}, {}, stats, table, NO_SCORE)
    return msgspec.to_builtins(drift.columns[0])


def test_a_number_is_told_in_its_own_units():
    found = finding(AGES, AGES + 15)
    assert (found["verdict"], found["capped"], found["shift"]) == ("drifted", False, 1.5)
    assert found["then"] == {"mean": 40, "std": 10, "missing": 0}
    assert found["now"] == {"mean": 55, "std": 10, "missing": 0}
    assert found["summary"] == (
        "The mean was 40 (standard deviation 10) and is now 55 (standard deviation 10)."
    )


def test_a_category_is_told_by_its_shares():
    found = finding([0, 1] * 500, [0] * 70 + [1] * 10 + [-1] * 10 + [np.nan] * 10, PLANS)
    assert found["then"] == {"shares": {"monthly": 0.5, "yearly": 0.5}, "missing": 0}
    assert found["now"]["shares"] == {"monthly": 0.7, "yearly": 0.1, "(rare or unseen)": 0.1}
    assert found["summary"] == (
        '"monthly" was 50% of rows and is now 70%. "yearly" was 50% of rows and is now 10%. '
        "It was missing in 0% of rows, and now in 10%."
    )


def test_values_a_thousand_times_too_large_get_their_real_mean():
    found = finding(AGES, AGES * 1000)
    assert (found["verdict"], found["capped"]) == ("drifted", True)
    assert found["now"] == pytest.approx({"mean": 40_000, "std": 10_000, "missing": 0})
    assert "is now 40,000 (standard deviation 10,000)" in found["summary"]


def test_a_capped_shift_is_a_lower_bound():
    found = finding(AGES, [940] * 90 + [-8060] * 10)
    assert found["capped"]
    assert (found["shift"], found["now"]["mean"]) == (0, 40)


def test_a_value_too_large_to_add_up_gives_no_mean():
    found = finding(AGES, [*AGES, 1e300])
    assert (found["now"]["mean"], found["capped"]) == (None, True)
    assert "too large to average" in found["summary"]


@pytest.mark.parametrize(
    ("trained", "recent", "verdict", "words"),
    [
        ([0.1] * 99, [np.float32(0.1)] * 60, "ok", "It was always 0.1, and still is."),
        ([0] * 99, [0] * 99 + [1], "ok", "Now 1% of values differ"),
        ([0] * 99, [-1e-4, 1e-4] * 30, "drifted", "Now 100% of values differ"),
        ([2008] * 99, [2009] * 60, "drifted", "the mean is 2009 "),
        ([np.nan] * 99, [np.nan] * 60, "ok", "It was always missing, and still is."),
        ([np.nan] * 99, [3] * 60, "drifted", "the mean is now 3 "),
        (AGES, [np.nan] * 60, "drifted", "now every row is missing it"),
        (AGES, [90] * 49, "not judged", "from 49 rows, and a verdict needs 50"),
        (AGES, [90] * 50, "drifted", "is now 90 "),
        ([30, 50] + [np.nan] * 18, [90] * 6 + [np.nan] * 54, "not judged", "from 6 values"),
    ],
)
def test_verdicts(trained, recent, verdict, words):
    found = finding(trained, recent)
    assert (found["verdict"], found["flagged"]) == (verdict, verdict == "drifted")
    assert words in found["summary"]


@pytest.mark.parametrize(("scale", "verdict"), [(1, "ok"), (3, "drifted"), (1000, "drifted")])
def test_a_layer_says_what_its_drift_means(scale, verdict):
    norm = NormStats("n", [0.0], [1.0], [1.0], [0.0], 1e-5, 1000, True, "", 0.0)
    sums = norm_sums([np.tile([[-1.0], [1.0]], (50, 1)) * scale], [norm])
    (found,) = judge(sums, {}, Stats(norms=(norm,)), None, NO_SCORE).norms
    assert (found.verdict, found.capped) == (verdict, scale == 1000)
    assert ("less accurate" in found.summary) == (verdict == "drifted")
    assert ("times its spread" in found.summary) != found.capped


@pytest.mark.parametrize("door", DOORS)
def test_checks_are_answered_and_logged_but_are_not_traffic(door, models, cli, tmp_path):
    rows = records(loans(20).assign(age=10_000, région="east"))
    path, check = "/v1/models/batch-exact", {"X-Batchproof-Check": "1"}
    with through(door, models / "batch-exact", decision_log=tmp_path) as (server, client):
        checked = client.post(f"{path}:predict", json={"instances": rows}, headers=check)
        assert any(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
        assert metric(client, "batchproof_requests_total", status="200") == 1
        client.post(
            f"{path}:explain", json={"instances": rows[:1]}, headers=check
        ).raise_for_status()
        if door == "quick door":
            assert cli("verify", f"{server.url}/v2/models/batch-exact").status == 0

        assert predict(client, "batch-exact", rows).json() == checked.json()
        eventually(lambda: metric(client, "batchproof_out_of_range_values_total"))
        assert metric(client, "batchproof_out_of_range_values_total") == 20
        assert metric(client, "batchproof_unseen_categories_total") == 20
        drift = client.get(f"{path}/stats").json()["drift"]
        assert (drift["rows"], drift["fewest_rows"]) == (20, 50)
        assert {found["verdict"] for found in drift["columns"] + drift["norms"]} == {"not judged"}
        assert "batchproof_drift_flagged{" not in client.get("/metrics").text
        assert metric(client, "batchproof_drift_capped", kind="column") == 1
