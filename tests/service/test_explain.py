import shutil

import pytest

from batchproof import load
from tests.loans import loans, records
from tests.wire import metric, serving


@pytest.fixture(scope="module")
def folder(tmp_path_factory, root, ready):
    folder = tmp_path_factory.mktemp("explained")
    for name in ("categories", "imported"):
        shutil.copytree(root / "tests/stored/format-1" / name / "1", folder / name / "1")
    shutil.copytree(ready, folder / "cancer/1")
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "--max-rows=20000") as (_, client):
        yield client


def explain(client, model, rows, **more):
    return client.post(f"/v1/models/{model}:explain", json={"instances": rows, **more})


@pytest.mark.parametrize("count", [1, 625])
def test_the_route_gives_the_reasons_that_python_does(client, folder, count):
    rows, model = records(loans(count)), load(folder / "categories")
    response = explain(client, "categories/versions/1", rows).json()
    assert response["predictions"] == model.explain(rows)
    assert response["model_hash"] == model.model_hash


def test_a_request_may_name_the_class(client, folder):
    rows, model = records(loans(4)), load(folder / "categories")
    response = explain(client, "categories", rows, **{"class": "repaid"}).json()
    assert response["predictions"] == model.explain(rows, explain_class="repaid")
    assert response["predictions"] != model.explain(rows)
    refused = explain(client, "categories", rows, **{"class": "late"})
    assert (refused.status_code, "no class 'late'" in refused.json()["error"]) == (400, True)


def test_made_up_rows_count_against_the_limit(client):
    response = explain(client, "categories", records(loans(626)))
    assert response.status_code == 413
    assert "Send at most 625 at a time" in response.json()["error"]


def test_made_up_rows_are_not_traffic(client):
    explain(client, "categories", records(loans(3).assign(région="east")))
    assert metric(client, "batchproof_unseen_categories_total", column="région") == 3


def test_a_model_without_columns_says_what_to_export_with(client):
    response = explain(client, "imported", [[1]])
    assert response.status_code == 400
    assert "--calibrate" in response.json()["error"]
