"""Metrics and drift."""

import json

import pytest

from batchproof.bundle.folder import open_bundle
from tests.loans import loans, records
from tests.wire import eventually, flood, instances, metric, predict, serving, through


def drift_after(models, frame):
    with through("ASGI door", models / "batch-exact") as (_, client):
        predict(client, "batch-exact", records(frame)).raise_for_status()
        drift = client.get("/v1/models/batch-exact/stats").json()["drift"]
        flagged = [column["name"] for column in drift["columns"] if column["flagged"]]
        assert metric(client, "batchproof_drift_flagged", kind="column") == len(flagged)
        assert (drift["rows"], len(drift["norms"])) == (len(frame), 2)
        return flagged, any(norm["flagged"] for norm in drift["norms"])


def test_the_frozen_statistics_are_served(client, models):
    stored = json.loads((models / "batch-exact/1/stats.json").read_text())
    assert stored.items() < client.get("/v1/models/batch-exact/stats").json().items()


def test_the_route_and_the_metrics_flag_a_shifted_column_and_nothing_else(models):
    frame = loans(1500, seed=9)
    assert drift_after(models, frame) == ([], False)
    assert drift_after(models, frame.assign(rate=frame.rate + 6)) == (["rate"], True)


@pytest.mark.parametrize("workers", [1, 2])
def test_metrics_add_up_whichever_worker_is_asked(models, workers):
    path, row = "/v1/models/batch-exact:predict", records(loans(1))[0] | {"région": "east"}
    requests = [(path, instances([row, row]))] * 300 + [(path, b"{")] * 20
    bundle = open_bundle(models / "batch-exact")
    with serving(models / "batch-exact", workers=workers) as (server, client):
        client.headers["connection"] = "close"
        flood(server.url, requests)
        eventually(lambda: metric(client, "batchproof_drift_rows") == 600)
        for _ in range(3):
            assert metric(client, "batchproof_requests_total", status="200") == 300
            assert metric(client, "batchproof_errors_total", model="batch-exact") == 20
            assert metric(client, "batchproof_batch_rows_sum") == 600
            assert metric(client, "batchproof_unseen_categories_total", column="région") == 600
            assert metric(client, "batchproof_queue_rows") == 0
            assert metric(client, "batchproof_queue_seconds_sum") > 0
            assert metric(client, "batchproof_compute_seconds_sum") > 0
            identity = {"version": "1", "hash": bundle.model_hash, "arithmetic": "exact"}
            assert metric(client, "batchproof_model_info", device="cpu", **identity) == 1
