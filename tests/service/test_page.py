import json
import os
import re
import shutil

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.preprocessing import OneHotEncoder

from batchproof_training import train
from batchproof_training.export.files import export_file
from tests.loans import OUTCOME, loans, records
from tests.pipelines import people, pipeline
from tests.wire import predict, serving

TAG = "<img src=x onerror=alert(1)>"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page(program):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)
        yield browser.new_page()
        browser.close()


def test_the_page_predicts_proves_and_shows_drift(page, models, tmp_path):
    train(loans().rename(columns={"age": TAG}), out=tmp_path / "loans", **OUTCOME)
    shutil.copytree(models / "lookup", tmp_path / "lookup")
    fetched, errors = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with serving(tmp_path) as (server, client):
        predict(client, "loans", records(loans(500, 1).assign(age=79).rename(columns={"age": TAG})))
        page.goto(server.url)
        trained, imported = (page.locator("section").nth(n) for n in (0, 1))
        expect(trained.locator(".promise")).to_contain_text("exact arithmetic on cpu")
        expect(trained.locator("tr.bad").first).to_contain_text(TAG)
        assert page.locator("img").count() == 0

        for typed, shown in (("old", "'old' is not a number"), ("40", "outcome: ")):
            trained.get_by_label(TAG).fill(typed)
            trained.get_by_role("button", name="Predict").click()
            expect(trained.locator(".answer")).to_contain_text(shown)
        for section in (trained, imported):
            section.locator(".prove").click()
            expect(section.locator(".proof")).to_contain_text("All 24 rows have the same bits")

        # The control: a server whose answers show how many rows they were sent with.
        def by_batch(route):
            rows = json.loads(route.request.post_data)["instances"]
            route.fulfill(json={"predictions": [{"prediction": len(rows)} for _ in rows]})

        page.route("**/*:predict", by_batch)
        trained.locator(".prove").click()
        expect(trained.locator(".proof")).to_contain_text("rows changed with their batch")
        assert all(url.startswith(server.url) for url in fetched)
        assert errors == []


def test_a_locked_server_shows_nothing_until_it_has_the_key(page, models):
    with serving(models / "sums", env=os.environ | {"BATCHPROOF_API_KEY": "s3cret"}) as (server, _):
        page.goto(server.url)
        page.get_by_label("needs its key").fill("s3cret")
        assert "sums" not in page.content()
        page.get_by_role("button", name="Unlock").click()
        expect(page.locator("h2")).to_have_text("sums")


@pytest.mark.parametrize("calibrated", [False, True])
def test_an_imported_pipeline_gets_a_form(page, tmp_path, calibrated):
    onnx.save(pipeline(OneHotEncoder)[1], tmp_path / "in.onnx")
    people().to_csv(data := tmp_path / "rows.csv")
    export_file(tmp_path / "in.onnx", tmp_path / "m", calibrate=data if calibrated else None)
    with serving(tmp_path / "m") as (server, _):
        page.goto(server.url)
        page.get_by_label("job").select_option("cook")
        for typed, shown in (("", "'net_pay': The value is missing"), ("30", re.compile("^[01]$"))):
            page.get_by_label("net_pay").fill(typed)
            page.get_by_role("button", name="Predict").click()
            expect(page.locator(".answer")).to_contain_text(shown)
        page.locator(".prove").click()
        expect(page.locator(".proof")).to_contain_text("All 24 rows have the same bits")


def test_a_model_with_an_open_length_is_proved_on_rows_of_many_lengths(page, text_models):
    with serving(text_models / "bert") as (server, _):
        page.goto(server.url)
        page.get_by_role("button", name="Predict").click()
        expect(page.locator(".answer")).to_contain_text(re.compile(r"^\[-?\d"))
        page.locator(".prove").click()
        expect(page.locator(".proof")).to_contain_text("All 24 rows have the same bits")


def test_the_page_works_behind_a_proxy_that_strips_a_prefix(page, server, client):
    def proxy(route):
        request = route.request
        path = request.url.removeprefix(f"{server.url}/scoring")
        if path == request.url:
            return route.abort()
        answer = client.request(request.method, path or "/", content=request.post_data)
        return route.fulfill(
            status=answer.status_code, headers=dict(answer.headers), body=answer.content
        )

    page.route("**/*", proxy)
    page.goto(f"{server.url}/scoring")
    expect(page.locator("h2").first).to_be_visible()
    expect(page.get_by_role("link", name="API")).to_have_attribute(
        "href", f"{server.url}/scoring/docs"
    )
