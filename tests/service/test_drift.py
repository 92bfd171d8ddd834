"""What drift says of a column and of the score, and which requests it leaves out."""

import os
from collections import Counter
from functools import partial

import msgspec
import numpy as np
import onnx
import pandas as pd
import pytest

import batchproof
from batchproof.bundle.folder import open_bundle
from batchproof.bundle.manifest import Column, Table
from batchproof.bundle.stats import NormStats, Stats
from batchproof.runtime.engine import Engine
from batchproof.schema.columns import column_stats
from batchproof.scorer import Scorer
from batchproof_service.metrics import SHARED_FOLDER
from batchproof_service.models.drift.findings import judge
from batchproof_service.models.drift.monitor import Monitor
from batchproof_service.models.drift.profiles import OTHER
from batchproof_service.models.drift.sums import add, column_sums, norm_sums
from batchproof_training import train
from tests.graphs import simple
from tests.loans import OUTCOME, loans, records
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
        ([0] * 999, [0] * 990 + [1] * 10, "ok", "Now 1% of values differ"),
        ([0] * 60, [0] * 940 + [1] * 60, "not judged", "Now 6% of values differ"),
        ([0] * 99, [-1e-4, 1e-4] * 30, "drifted", "Now 100% of values differ"),
        ([2008] * 99, [2009] * 60, "drifted", "the mean is 2009 "),
        ([np.nan] * 99, [np.nan] * 60, "ok", "It was always missing, and still is."),
        ([np.nan] * 99, [3] * 60, "drifted", "the mean is now 3 "),
        (AGES, [np.nan] * 60, "drifted", "now every row is missing it"),
        (AGES, [90] * 49, "not judged", "from 49 rows, and a verdict needs 50"),
        (AGES, [90] * 50, "drifted", "is now 90 "),
        ([30, 50] + [np.nan] * 18, [90] * 6 + [np.nan] * 54, "not judged", "from 6 values"),
        ([30, 50] * 5, [90] * 500, "not judged", "The reference has 10 values"),
        (AGES[:34], [*AGES[:140], *[-900] * 34], "not judged", "34 values lay far outside"),
        (AGES, AGES + 1, "ok", "is now 41 "),
        (
            AGES,
            AGES[:60] + 1,
            "not judged",
            "by over 0.28 standard deviations would have been seen",
        ),
        (AGES, np.tile(AGES, 4) + 2.5, "drifted", "is now 42.5 "),
        (AGES, [*AGES, *AGES[:6] * 1000], "not judged", "6 values lay far outside"),
        (AGES, [*AGES, *AGES[:60] * 1000], "drifted", "60 values lay far outside"),
        (AGES, [*AGES + 5, 1e9], "drifted", "1 value lay far outside"),
    ],
)
def test_verdicts(trained, recent, verdict, words):
    found = finding(trained, recent)
    assert (found["verdict"], found["flagged"]) == (verdict, verdict == "drifted")
    assert words in found["summary"]


DRAWS = {
    "normal": lambda rng, count: rng.normal(size=count),
    "skewed": lambda rng, count: rng.lognormal(size=count),
    "rare flag": lambda rng, count: 1.0 * (rng.random(count) < 0.003),
    "rare amount": lambda rng, count: rng.lognormal(0, 2, count) * (rng.random(count) < 0.01),
}


def verdicts(trained, recent, categories=()):
    """Of 60 seeded trials. Each of the two draws its rows from a generator."""
    each = map(np.random.default_rng, range(60))
    return Counter(finding(trained(rng), recent(rng), categories)["verdict"] for rng in each)


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize(("reference", "rows"), [(100, 4000), (500, 256), (4000, 4000)])
def test_unchanged_traffic_raises_no_alarm(kind, reference, rows):
    found = verdicts(partial(DRAWS[kind], count=reference), partial(DRAWS[kind], count=rows))
    assert found["drifted"] == 0
    assert reference < 4000 or found["ok"] >= 50


@pytest.mark.parametrize(("new", "drifted"), [(0, False), (0.9, True)])
def test_many_rare_categories_are_no_drift_by_themselves(new, drifted):
    rng = np.random.default_rng(0)
    trained, recent = rng.integers(0, 200, 800), rng.integers(0, 200, 4000)
    named = np.bincount(trained, minlength=200) >= 5
    index = np.where(named, named.cumsum() - 1, -1)
    recent = np.where(rng.random(4000) < new, -1, index[recent])
    found = finding(index[trained], recent, tuple(map(str, range(named.sum()))))
    assert found["now"]["shares"][OTHER] > found["then"]["shares"][OTHER] + 0.1
    assert found["flagged"] == drifted


@pytest.mark.parametrize("reference", [60, 500, 4000])
@pytest.mark.parametrize("change", ["mean", "spread", "skewed spread", "share"])
def test_a_change_of_the_margins_size_is_seldom_ok(change, reference):
    def normal(mean, std, count):
        return lambda rng: rng.normal(mean, std, count)

    def skewed(scale, count):
        return lambda rng: (rng.exponential(size=count) - 1) * scale

    def flags(share, count):
        return lambda rng: rng.random(count) < share

    found = verdicts(
        *{
            "mean": (normal(0, 1, reference), normal(0.2, 1, 2000)),
            "spread": (normal(0, 1, reference), normal(0, 1.25, 2000)),
            "skewed spread": (skewed(1, reference), skewed(1.25, 2000)),
            "share": (flags(0.2, reference), flags(0.15, 2000), PLANS),
        }[change]
    )
    assert found["ok"] <= 12  # A tenth is promised, and 13 of 60 would be three errors above it.


def test_what_is_not_judged_says_how_large_a_change_would_have_been_seen():
    found = finding([0] * 80 + [1] * 20, [0] * 1700 + [1] * 300, PLANS)
    # The measured 5%, and 1.28 errors of sqrt(0.2 * 0.8 * (1 / 100 + 1 / 2000)).
    assert (found["verdict"], found["detectable"]) == ("not judged", pytest.approx(2.049, 1e-3))
    assert found["summary"].endswith(
        "With 2,000 rows against a reference of 100, only a change of share by over 10.3% of the "
        "rows would have been seen. The margin is 5%."
    )


@pytest.mark.parametrize(("share", "verdict"), [(0.02, "ok"), (0, "drifted"), (0.05, "drifted")])
def test_a_rare_class_cannot_vanish_or_double_within_the_margin(share, verdict):
    table = Table((Column("prediction", "category", PLANS),), target="", classes=(), layout=())
    then, now = (1.0 * (np.arange(4000) < 4000 * x)[:, None] for x in (0.02, share))
    stats = Stats(outputs=column_stats(table, then), output_rows=4000)
    sums = column_sums(now, table, stats.outputs, "outputs") | {"rows": np.array(4000)}
    assert judge(sums, {}, stats, None, table).verdict == verdict


@pytest.mark.parametrize(("usual", "verdict"), [(0.7, "ok"), (1.0, "drifted"), (None, "ok")])
def test_a_layers_spread_is_set_against_its_usual_one(usual, verdict):
    norm = NormStats("n", [0.0], [1.0], [1.0], [0.0], 1e-5, 1000, True, "", 0.0, usual)
    sums = norm_sums([np.tile([[-0.7], [0.7]], (500, 1))], [norm])
    assert judge(sums, {}, Stats(norms=(norm,)), None, NO_SCORE).norms[0].verdict == verdict


@pytest.mark.parametrize(("scale", "verdict"), [(1, "ok"), (3, "drifted"), (1000, "drifted")])
def test_a_layer_says_what_its_drift_means(scale, verdict):
    norm = NormStats("n", [0.0], [1.0], [1.0], [0.0], 1e-5, 1000, True, "", 0.0)
    sums = norm_sums([np.tile([[-1.0], [1.0]], (50, 1)) * scale], [norm])
    (found,) = judge(sums, {}, Stats(norms=(norm,)), None, NO_SCORE).norms
    assert (found.verdict, found.capped) == (verdict, scale == 1000)
    assert ("less accurate" in found.summary) == (verdict == "drifted")
    assert ("times its spread" in found.summary) != found.capped


def drift_after(model, *traffic):
    """Each part of the traffic comes in a second of its own."""
    scorer = Scorer(Engine(open_bundle(model), device="cpu", threads=1))
    monitor = Monitor(scorer.bundle)
    for rows in traffic:
        inputs = scorer.encode(records(rows) if isinstance(rows, pd.DataFrame) else rows)
        monitor.observe(inputs, scorer.run(inputs))
        monitor.digest()
    return monitor.report()


def flagged(findings):
    return [found.name for found in findings if found.flagged]


@pytest.mark.parametrize("model", ["batch-exact", "loss"])
@pytest.mark.parametrize("rows", [60, 1500])
def test_held_out_rows_stay_quiet(models, model, rows):
    drift = drift_after(models / model, loans(rows, seed=9))
    assert (drift.rows, len(drift.columns), len(drift.norms)) == (rows, 5, 2)
    assert flagged(drift.columns + drift.outputs + drift.norms) == []
    assert {found.verdict for found in drift.norms} == {"ok" if rows > 60 else "not judged"}


def test_a_small_tables_class_that_vanishes_has_drifted(tmp_path):
    path = train(loans(300), out=tmp_path, positive="default", **OUTCOME).path
    frame, model = loans(1000, seed=9), batchproof.load(path)
    repaid = [answer["prediction"] == "repaid" for answer in model.predict(frame)]
    score, prediction = drift_after(path, frame[repaid]).outputs
    assert open_bundle(path).stats().output_rows == 300
    assert (score.name, prediction.verdict) == ("probability of default", "drifted")
    assert {answer["explained"]["class"] for answer in model.explain(frame[:20])} == {"default"}


def test_one_calibration_row_leaves_no_trace_and_nothing_is_judged(tmp_path):
    onnx.save(simple(2, "y = MatMul(x, w)", w=[[1.0], [2.0]]), source := tmp_path / "in.onnx")
    row = pd.DataFrame({"a": [7312.25], "b": [9046.5]})
    model = batchproof.export(source, out=tmp_path / "m", calibrate=row)
    probe = open_bundle(model).manifest.probe
    stored = [*(x.read_bytes() for x in model.iterdir()), *(probe.inputs | probe.outputs).values()]
    for value in (7312.25, 9046.5, 7312.25 + 2 * 9046.5):
        for form in (str(value).encode(), np.float32(value).tobytes(), np.float64(value).tobytes()):
            assert not any(form in content for content in stored)
    assert drift_after(model, np.ones((500, 2))).verdict == "not judged"


def test_confidence_is_recorded_only_on_rows_that_were_held_out(tmp_path):
    trained = train(loans(200), target="région", out=tmp_path, hidden=(8,), epochs=2)
    stats = open_bundle(trained.path).stats()
    assert [seen.rows for seen in stats.outputs] == [trained.validation.rows, None]
    assert stats.output_rows == 200


@pytest.mark.parametrize(
    ("column", "change", "reaches_a_layer"),
    [
        ("rate", lambda cells: cells + 6, True),
        ("age", lambda cells: 49 + (cells - 49) / 4, False),
        ("income", lambda cells: cells.mask(cells.index % 3 == 0), False),
        ("région", lambda cells: cells.mask(cells.index % 5 == 0, "east"), False),
        ("children", lambda cells: "0", False),
    ],
    ids=["shift", "spread", "missing", "unseen", "shares"],
)
def test_the_changed_column_is_the_one_flagged(models, column, change, reaches_a_layer):
    frame = loans(1500, seed=9)
    drift = drift_after(models / "batch-exact", frame.assign(**{column: change(frame[column])}))
    assert flagged(drift.columns) == [column]
    assert flagged(drift.norms) or not reaches_a_layer


def older(frame):
    return frame.assign(age=frame.age + 15)


@pytest.mark.parametrize("a_second", [1300, 300, 7])
def test_the_latest_rows_are_judged_by_themselves(models, a_second):
    frame = pd.concat([loans(1000, seed=9), older(loans(300, seed=10))])
    seconds = (frame[at : at + a_second] for at in range(0, 1300, a_second))
    drift = drift_after(models / "none-exact", *seconds)
    (found,) = (found for found in drift.columns if found.flagged)
    assert (drift.rows, found.name, found.latest) == (1300, "age", True)
    assert 256 <= found.rows < 400
    assert found.now.mean == pytest.approx(frame.age[-found.rows :].mean())
    assert found.summary.startswith(f"In the latest {found.rows} rows only.")


def test_control_the_same_rows_in_another_order_have_not_drifted(models):
    drift = drift_after(models / "none-exact", older(loans(300, seed=10)), loans(1000, seed=9))
    assert flagged(drift.columns) == []


def test_one_far_value_among_the_latest_rows_is_no_drift(models):
    far = loans(1, seed=10).assign(age=500)
    assert flagged(drift_after(models / "none-exact", loans(2000, seed=9), far).columns) == []


def test_the_latest_rows_are_those_of_all_workers_together(models, tmp_path, monkeypatch):
    monkeypatch.setenv(SHARED_FOLDER, str(tmp_path))
    for worker, rows in enumerate([loans(1000, 9), older(loans(150, 10)), older(loans(150, 11))]):
        drift = drift_after(models / "none-exact", rows)
        for file in tmp_path.glob(f"*/{os.getpid()}.*"):
            file.rename(file.with_stem(f"worker-{worker}"))
    assert (drift.rows, flagged(drift.columns)) == (1300, ["age"])


def test_the_score_is_told_by_its_class_as_the_model_gives_it(models):
    frame = loans(500, seed=9).assign(rate=9)
    score, prediction = drift_after(models / "batch-exact", frame).outputs
    answers = pd.json_normalize(batchproof.load(models / "batch-exact").predict(records(frame)))
    named = score.name.removeprefix("probability of ")
    assert (score.verdict, prediction.verdict) == ("drifted", "drifted")
    assert score.now.mean == pytest.approx(answers[f"probabilities.{named}"].mean())
    assert prediction.now.shares == dict(answers.prediction.value_counts(normalize=True))


def test_an_exported_score_drifts_where_no_column_does(tmp_path):
    a, b = np.random.default_rng(0).normal(size=(2, 600))
    onnx.save(simple(2, "y = MatMul(x, w)", w=[[1.0], [-1.0]]), source := tmp_path / "in.onnx")
    model = batchproof.export(source, out=tmp_path / "m", calibrate=pd.DataFrame({"a": a, "b": b}))
    (recorded,) = open_bundle(model).stats().outputs
    assert (recorded.mean, recorded.std) == pytest.approx(((a - b).mean(), (a - b).std()), abs=1e-5)
    assert flagged(drift_after(model, np.c_[b, a]).outputs) == []
    drift = drift_after(model, np.c_[a, a])
    assert (flagged(drift.columns), flagged(drift.outputs)) == ([], ["prediction"])


def test_a_bundle_with_no_recorded_scores_says_so(root):
    (found,) = drift_after(root / "tests/stored/format-2/promoted").outputs
    assert (found.verdict, found.rows) == ("not judged", 0)
    assert "no record of its usual scores" in found.summary


def test_drift_in_a_column_and_in_the_score_reaches_the_metrics(models):
    with through("ASGI door", models / "loss") as (_, client):
        predict(client, "loss", records(loans(200, seed=9).assign(rate=9))).raise_for_status()
        eventually(lambda: metric(client, "batchproof_drift_rows") == 200)
        for kind in ("column", "output"):
            assert metric(client, "batchproof_drift_flagged", kind=kind) == 1
        (listed,), own = (
            client.get("/v1/drift").json()["models"],
            client.get("/v1/models/loss/stats"),
        )
        assert (listed["model_name"], listed["verdict"]) == ("loss", "drifted")
        assert listed["summary"] == own.json()["drift"]["summary"]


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
