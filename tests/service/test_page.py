import json
import os
import re
import shutil

import numpy as np
import onnx
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import OneHotEncoder

import batchproof
from batchproof.bundle.folder import open_bundle, promote
from batchproof.compiler.export import export_model
from batchproof_training import train
from tests import images
from tests.bert import bert
from tests.graphs import export, graph, simple
from tests.loans import OUTCOME, loans, records
from tests.pipelines import people, pipeline
from tests.service.test_text_clients import EMBEDDER, RERANKER, folder_of, scoring
from tests.wire import predict, serving, through

TAG = "<img src=x onerror=alert(1)>"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
PROVED = "All 24 rows have the same bits"

expect.set_options(timeout=10_000)


@pytest.fixture(scope="module")
def tab(program):
    """One tab, and each script of its pages that failed or broke the policy."""
    with sync_playwright() as playwright:
        flags = [*OFFLINE, "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=flags)
        page, errors = browser.new_page(viewport={"width": 360, "height": 700}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        yield page, errors
        browser.close()


@pytest.fixture
def page(tab):
    """Whatever a test leaves on the page must fit a small phone."""
    page, errors = tab
    errors.clear()
    yield page
    width = page.evaluate("document.documentElement.scrollWidth")
    page.goto("about:blank")
    page.unroute_all(behavior="ignoreErrors")
    page.context.set_offline(False)
    assert (errors, width) == ([], 360)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """One server, to whose folder each test adds a model of its own."""
    folder = tmp_path_factory.mktemp("live")
    times(1, folder / "first")
    with through("ASGI door", folder, poll_seconds=0.05) as (server, client):
        yield folder, server.url, client


def times(factor, model):
    export(simple(1, "y = Mul(x, k)", k=float(factor)), model)


def calibrated(model, body, columns, width=1, **options):
    """An imported model of named columns, each of which has a mean of 2."""
    source = model.parent / f".{model.name}.onnx"
    signature = f"(float[N,{len(columns)}] x) => (float[N,{width}] y)"
    onnx.save(graph(signature, body, w=options.pop("w")), source)
    rows = pd.DataFrame(dict.fromkeys(columns, np.tile([1.5, 2.5], 30)))
    batchproof.export(source, out=model, calibrate=rows, **options)


def poll(page, selector, text):
    """Have the page poll, without its pause, until it shows the text."""
    for _ in range(200):
        page.evaluate("poll()")
        if page.locator(selector, has_text=text).count():
            return
        page.wait_for_timeout(30)
    expect(page.locator(selector)).to_contain_text(text)


def show(page, url, name):
    page.goto(f"{url}/#model={name}")
    poll(page, ".note", re.compile("."))


def press(page, name):
    page.get_by_role("button", name=name).click()
    return page.locator(".proof" if name == "Send rows" else ".answer")


def test_the_form_starts_typical_and_shows_doubts_and_reasons(page, server):
    fetched = []
    page.on("request", lambda request: fetched.append(request))
    show(page, server.url, "batch-exact")
    expect(page.locator(".promise")).to_contain_text("Exact arithmetic at full precision, on cpu")
    expect(page.get_by_label("age")).to_have_value(str(round(loans().age.mean())))
    expect(page.get_by_label("région", exact=True)).to_have_value(loans()["région"].mode()[0])

    page.get_by_label("age").fill("old")
    expect(press(page, "Predict")).to_contain_text(re.compile("^age: 'old' is not a number"))
    expect(page.get_by_label("age")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("age").fill("4000")
    expect(page.locator(".answer")).to_be_empty()

    page.get_by_label("région", exact=True).select_option(label="Other…")
    page.get_by_label("Another value for région").fill("west")
    answer = press(page, "Give reasons")
    for text in ("outcome: ", "never saw: région", "range: age", "age 4000", "région new to the"):
        expect(answer).to_contain_text(text)
    assert all(request.url.startswith(server.url) for request in fetched)
    assert all(request.headers["x-batchproof-check"] == "1" for request in fetched[1:])


def test_a_value_has_the_digits_that_the_api_gives(page, live):
    folder, url, client = live
    times(1.2345678e-7, folder / "small")
    show(page, url, "small")
    page.get_by_label("as JSON").fill("[1]")
    ((sent,),) = (answer["y"] for answer in predict(client, "small", [[1]]).json()["predictions"])
    assert float(press(page, "Predict").locator("b").inner_text()) == sent


def test_reasons_for_a_class_are_a_sentence_that_names_it(page, live):
    folder, url, _ = live
    body, w = "z = MatMul(x, w); y = Softmax(z)", [[0, 1.0], [0, -0.5], [0, -0.2], [0, 1e-4]]
    columns = ["debt", "years", "income", "age"]
    calibrated(folder / "coded", body, columns, 2, w=w, classes=[10001, 10002])
    show(page, url, "coded")
    for column, value in zip(columns, ("3.25", "1", "3", "2.5"), strict=True):
        page.get_by_label(column).fill(value)
    expect(press(page, "Give reasons").locator("b")).to_have_text("10002")
    expect(page.locator("h4")).to_have_text("Reasons")
    expect(page.locator(".sentence")).to_have_text(
        "The main reasons for “10002” are that debt is 3.25 (typically 2) "
        "and years is 1 (typically 2)."
    )

    # Beside an income that speaks against the class, the age is too slight to be called a reason.
    for column in ("debt", "years"):
        page.get_by_label(column).fill("2")
    expect(press(page, "Give reasons").locator(".sentence")).to_have_text(
        "Nothing in this row counts much more towards “10002” than is typical. "
        "The main reason against it is that income is 3 (typically 2)."
    )


@pytest.mark.parametrize("classes", [["repaid", "default"], None])
def test_each_sentence_agrees_with_its_bars_against_reference_rows(page, live, classes):
    """The typical `late` is 0, but its mean is 2: so 1 is above the one and below the other."""
    folder, url, _ = live
    reference = pd.DataFrame({"late": [0, 0, 0, 8.0], "years": [0.1, 0.2, 0.3, 0.7]})
    options = {"reference": reference, "w": [[1.0], [-2.0]]}
    body, width, name = "y = MatMul(x, w)", 1, "referred-value"
    if classes:
        body, width, name = "z = MatMul(x, w); y = Softmax(z)", 2, "referred-class"
        options |= {"classes": classes, "w": [[0, 1.0], [0, -2.0]]}
    calibrated(folder / name, body, [*reference], width, **options)
    show(page, url, name)
    told = [
        # late, years; the sentence for a class and its bars; those for a value
        ("4", "0.325", "for “default” is that late is 4 (typically 0).", ["+2"],
         "up mainly because late is 4 (typically 0).", ["+2"]),
        ("1", "2", "for “repaid” are that years is 2 (typically 0.325) and late is 1.",
         ["+3.35", "+1"],
         "down mainly because years is 2 (typically 0.325) and late is 1.", ["-3.35", "-1"]),
        ("1", "0.325", "against it is that late is 1.", ["-1"],
         "down mainly because late is 1.", ["-1"]),
        ("2", "0.9", "against it is that years is 0.9", ["-1.15"],
         "down mainly because years is 0.9", ["-1.15"]),
        ("2", "0.325", "towards “default” than is typical.", [], "much from what is typical.", []),
    ]  # fmt: skip
    for late, years, *expected in told:
        sentence, bars = expected[:2] if classes else expected[2:]
        page.get_by_label("late").fill(late)
        page.get_by_label("years").fill(years)
        expect(press(page, "Give reasons").locator(".sentence")).to_contain_text(sentence)
        expect(page.locator("h4 ~ .bars .figure")).to_have_text(bars)


def test_reasons_that_are_estimates_say_so_with_their_errors(page, live):
    folder, url, client = live
    w = [[0.4], [-0.2], [0.01]] + [[0.0]] * 9
    calibrated(folder / "wide", "z = MatMul(x, w); y = Tanh(z)", list("abcdefghijkl"), w=w)
    show(page, url, "wide")
    for column in "abc":
        page.get_by_label(column, exact=True).fill("0")
    expect(press(page, "Give reasons").locator("h4")).to_have_text("Estimated reasons")
    expect(page.locator(".sentence")).to_have_text(
        re.compile(r"^By an estimate, .* up mainly because b is 0 .*, and down mainly because a is")
    )
    expect(page.locator(".doubt").last).to_contain_text("The first 4 are sure of their places.")
    sent = client.post("/v1/models/wide:explain", json={"instances": [[0] * 3 + [2] * 9]}).json()
    first = sent["predictions"][0]["reasons"][0]
    figure = re.fullmatch("≈ (.+)\n± (.+)", page.locator(".answer .figure").first.inner_text())
    expected = (first["contribution"], first["error"])
    assert tuple(map(float, figure.groups())) == pytest.approx(expected, rel=0.05)


def test_an_older_bundles_reasons_name_their_class_and_claim_no_error(page, server, ready):
    assert open_bundle(ready).manifest.format < 3
    show(page, server.url, "breast-cancer")
    page.get_by_label("worst_area").fill("2000")
    answer = press(page, "Give reasons")
    expect(answer.locator(".sentence")).to_contain_text(re.compile("^By an estimate, .* being “"))
    expect(answer).to_contain_text("The error of these estimates is not known")


def test_everything_works_on_the_shipped_example(page, live, ready):
    folder, url, client = live
    shutil.copytree(ready.parent, folder / "shipped")
    show(page, url, "shipped")
    expect(page.locator(".version")).to_have_text("Version 2.")
    expect(press(page, "Give reasons")).to_contain_text("Change a value to see what it does.")
    page.get_by_label("worst_area").fill("900")
    expect(press(page, "Give reasons").locator(".sentence")).to_contain_text(
        "the answer is not “malignant”, but what counts most towards it is that worst_area is 900"
    )
    page.get_by_label("worst_area").fill("2000")
    expect(press(page, "Give reasons").locator(".sentence")).to_contain_text(
        "the main reason for diagnosis being “malignant” is that worst_area is 2000"
    )
    rows = load_breast_cancer().data
    predict(client, "shipped", rows.tolist())
    poll(page, ".verdict .good", "No drift found in 569 recent rows.")
    predict(client, "shipped", (rows * 1.2).tolist())
    poll(page, ".verdict .bad", "drifted")


def test_control_the_proof_fails_when_answers_depend_on_their_batch(page, server):
    def by_batch(route):
        rows = json.loads(route.request.post_data)["instances"]
        route.fulfill(json={"predictions": [{"prediction": len(rows)} for _ in rows]})

    show(page, server.url, "lookup")
    expect(press(page, "Send rows")).to_contain_text(PROVED)
    page.route("**/*:predict", by_batch)
    expect(press(page, "Send rows")).to_contain_text("rows changed with their batch")


def test_drift_says_what_changed_and_leaves_out_the_pages_own_rows(page, live):
    folder, url, client = live
    quick = OUTCOME | {"hidden": (8,), "epochs": 3}
    train(loans().rename(columns={"age": TAG}), out=folder / "loans", **quick)
    show(page, url, "loans")
    expect(press(page, "Send rows")).to_contain_text(PROVED)
    assert client.get("/v1/models/loans/stats").json()["drift"]["rows"] == 0

    shifted = loans(500, 1).assign(age=79, région="south").rename(columns={"age": TAG})
    predict(client, "loans", records(shifted[:10]))
    poll(page, ".verdict", "Not judged: 10 recent rows")
    predict(client, "loans", records(shifted))
    poll(page, ".verdict", "The model's answers and 2 of 5 columns drifted, in 510 recent rows.")
    expect(page.locator(".outputs .finding").first).to_contain_text("probability of ")
    number, category = page.locator(".drifted .finding").all()
    expect(number).to_contain_text(TAG)
    expect(number.locator(".figure").last).to_contain_text("79 ± ")
    expect(category.locator(".figure").first).to_contain_text("→ 100.0%")
    expect(page.locator(".norms summary")).to_contain_text("batch-norm layer")
    assert page.locator("img").count() == 0


def test_a_sudden_change_turns_the_verdict_from_green_to_red(page, live, models):
    folder, url, client = live
    shutil.copytree(models / "none-exact", folder / "sudden")
    show(page, url, "sudden")
    poll(page, "[aria-current] small", "drift not judged")
    predict(client, "sudden", records(pd.concat([loans()] * 2)))
    poll(page, ".verdict .good", "No drift found in 1,200 recent rows.")
    poll(page, "[aria-current] .good", "no drift")
    later = loans(300, seed=10)
    predict(client, "sudden", records(later.assign(age=later.age + 15)))
    poll(page, ".verdict .bad", "1 of 5 columns drifted, in the latest 300 of 1,500 recent rows.")
    show(page, url, "first")
    poll(page, "nav a:has-text('sudden') .bad", "drifted")


def test_the_verdict_is_not_green_while_the_answers_cannot_be_judged(page, live, root):
    folder, url, client = live
    shutil.copytree(root / "tests/stored/format-2/promoted", folder / "older")
    show(page, url, "older")
    predict(client, "older", records(loans(200, seed=9))).raise_for_status()
    poll(page, ".verdict", "No drift found in 200 recent rows, but the model's answers")
    expect(page.locator(".verdict .good")).to_have_count(0)


def test_the_page_follows_versions_and_keeps_what_was_typed(page, live):
    folder, url, _ = live
    times(1, model := folder / "followed")
    show(page, url, "followed")
    page.get_by_label("as JSON").fill("[7]")
    expect(press(page, "Predict")).to_contain_text("y: 7")

    times(2, model)
    poll(page, ".version", "Version 2")
    expect(page.locator(".answer")).to_be_empty()
    expect(press(page, "Predict")).to_contain_text("y: 14")

    promote(model, "1")
    times(3, model)
    poll(page, ".version", re.compile("Version 1, which is promoted. Waiting.*3"))
    shutil.rmtree(model / "1")
    poll(page, ".identity", "Version 1 has a problem")
    shutil.rmtree(model)
    poll(page, ".identity", "no model of this name")
    times(5, model)
    poll(page, ".work:visible", "Predict")
    expect(page.get_by_label("as JSON")).to_have_value("[7]")


def test_a_broken_version_is_named_and_does_not_count_as_waiting(page, live):
    folder, url, _ = live
    times(1, model := folder / "damaged")
    promote(model, "1")
    times(3, model)
    shutil.copytree(model / "1", model / "3")
    (model / "2/model.onnx").write_bytes(b"half")
    show(page, url, "damaged")
    poll(page, "[aria-current] .bad", "version 2 is broken")
    facts = ["serving version 1", "drift not judged", "version 3 waiting", "version 2 is broken"]
    expect(page.locator("[aria-current] small")).to_have_text(facts)
    expect(page.locator(".version")).to_contain_text("Waiting to be promoted: version 3.")
    expect(page.locator(".identity .bad")).to_contain_text(re.compile("^Version 2.*model.onnx"))


def test_the_keyboard_keeps_its_place_when_a_version_takes_over(page, live):
    folder, url, _ = live
    times(1, model := folder / "keyed")
    show(page, url, "keyed")
    page.get_by_role("link", name="keyed").focus()
    times(2, model)
    poll(page, "nav a:focus", "serving version 2")

    page.locator("nav a").last.focus()
    for key in ("Tab", "Control+a", "[", "7", "]", "ArrowLeft"):
        page.keyboard.press(key)
    times(3, model)
    with page.expect_response("**/keyed/versions/3/stats"):
        poll(page, ".version", "Version 3")
    for key in ("0", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".answer")).to_contain_text("y: 210")


def test_the_page_says_when_the_server_is_gone_and_recovers(page, server):
    show(page, server.url, "loss")
    page.get_by_label("age").fill("33")
    page.context.set_offline(True)
    poll(page, "#status", "cannot be reached")
    expect(page.locator(".verdict")).to_be_hidden()
    for button in ("Predict", "Send rows"):
        expect(press(page, button)).to_contain_text("cannot be reached")

    page.context.set_offline(False)
    expect(page.locator(".verdict")).to_be_visible()  # at the page's own pace
    expect(page.locator("#status")).to_be_empty()
    assert "cannot be reached" not in page.locator("section").inner_text()
    expect(page.get_by_label("age")).to_have_value("33")


@pytest.mark.slow
def test_the_page_says_when_the_server_hangs(page, server):
    show(page, server.url, "loss")
    page.route("**/v1/models", lambda route: None)
    expect(page.locator("#status")).to_contain_text("not answer within 5 seconds", timeout=20_000)


def test_a_late_answer_is_not_shown_beside_new_values(page, server):
    show(page, server.url, "loss")
    held = []
    page.route("**/*:predict", lambda route: held.append(route))
    with page.expect_request("**/*:predict"):
        expect(press(page, "Predict")).to_contain_text("Waiting")
    page.get_by_label("age").fill("33")
    with page.expect_request_finished(lambda request: request.method == "POST"):
        held[0].continue_()
    expect(page.locator(".answer")).to_be_empty()


def test_one_models_failure_leaves_the_others(page, server):
    page.route("**/models/loss/**", lambda route: route.fulfill(status=502, body="Bad gateway"))
    page.goto(f"{server.url}/#model=loss")
    expect(page.locator(".trouble")).to_contain_text("status 502")
    page.get_by_role("link", name="sums").click()
    expect(press(page, "Predict")).to_contain_text("2 values")


@pytest.mark.slow
def test_the_key_is_checked_kept_for_the_tab_and_used_by_the_links(page, models):
    with serving(models / "sums", env=os.environ | {"BATCHPROOF_API_KEY": "s3cret"}) as (server, _):
        page.goto(server.url)
        page.get_by_label("needs its key").fill("wröng ✗")
        press(page, "Unlock")
        expect(page.locator("#status")).to_contain_text("refused this key")
        assert "sums" not in page.content()
        page.get_by_label("needs its key").fill("s3cret")
        press(page, "Unlock")
        page.reload()
        expect(page.locator("h2")).to_have_text("sums")
        for link, text in (("API", '"openapi"'), ("Metrics", "batchproof_model_info")):
            page.get_by_role("link", name=link).click()
            expect(page.get_by_role("dialog")).to_contain_text(text)
            press(page, "Close")


@pytest.mark.parametrize("rows", [pytest.param("calibrate", marks=pytest.mark.slow), "reference"])
def test_an_imported_pipeline_gets_a_form_and_shows_every_output(page, live, tmp_path, rows):
    folder, url, _ = live
    onnx.save(pipeline(OneHotEncoder)[1], tmp_path / "in.onnx")
    people().to_csv(data := tmp_path / "rows.csv")
    export_model(tmp_path / "in.onnx", folder / rows, **{rows: data})
    show(page, url, rows)
    page.get_by_label("job", exact=True).select_option("cook")
    page.get_by_label("net_pay").fill("")
    expect(press(page, "Predict")).to_contain_text(re.compile("^net_pay: The value is missing"))
    page.get_by_label("net_pay").fill("45")  # A typical value would be no reason.
    expect(press(page, "Predict")).to_contain_text(re.compile("output_label: [01]"))
    likelier, other = (float(text[:-1]) for text in page.locator(".figure").all_inner_texts())
    assert likelier >= other
    expect(press(page, "Give reasons").locator(".sentence")).to_contain_text("(typically ")
    expect(press(page, "Send rows")).to_contain_text(PROVED)


def test_an_embedder_takes_one_text_with_its_prompt_and_says_when_it_cut(page, live, tmp_path):
    folder, url, _ = live
    model = batchproof.export(folder_of(tmp_path, bert(), EMBEDDER), out=folder / "embedder")
    longest = open_bundle(model).manifest.length.longest
    show(page, url, "embedder")
    expect(page.locator(".note")).to_contain_text("This embedder")
    page.locator("textarea").fill(text := "the card " * 500)
    page.get_by_label("Prompt").select_option("query")
    notice = f"^embedding.*limit of {longest} tokens, and lost its end"
    expect(press(page, "Predict")).to_contain_text(re.compile(notice))
    shown = json.loads(page.locator(".answer pre").text_content().split("\n")[0].split(": ")[1])
    assert shown == batchproof.load(model).predict([f"late {text}"])[0]["embedding"]
    expect(press(page, "Send rows")).to_contain_text(PROVED)


def test_a_reranker_takes_a_query_and_a_document(page, live, tmp_path):
    folder, url, _ = live
    model = batchproof.export(folder_of(tmp_path, scoring(), RERANKER), out=folder / "reranker")
    show(page, url, "reranker")
    expect(page.locator(".note")).to_contain_text("This reranker")
    page.get_by_label("Query").fill("card")
    page.get_by_label("Document").fill("never came")
    (answer,) = batchproof.load(model).predict([["card", "never came"]])
    assert float(press(page, "Predict").locator("b").inner_text()) == answer["prediction"]
    expect(press(page, "Send rows")).to_contain_text(PROVED)


def test_an_encoders_starting_row_is_real_text_and_masks_nothing(page, live):
    folder, url, _ = live
    signature = "(float[N,3] x, float[N,3] attention_mask) => (float[N,3] y)"
    export(graph(signature, "y = Mul(x, attention_mask)"), folder / "encoder")
    show(page, url, "encoder")
    field = page.get_by_label("as JSON")
    expect(page.get_by_role("button", name="Give reasons")).to_have_count(0)
    assert json.loads(field.input_value())["attention_mask"] == [1, 1, 1]
    expect(field).to_have_css("color", page.evaluate("getComputedStyle(document.body).color"))


@pytest.mark.slow
def test_an_open_length_without_a_tokenizer_takes_json(page, live, tmp_path):
    folder, url, _ = live
    onnx.save(graph("(float[N,T] x) => (float[N,T] y)", "y = Relu(x)"), tmp_path / "in.onnx")
    export_model(tmp_path / "in.onnx", folder / "signal", max_length=32)
    show(page, url, "signal")
    for typed, shown in (("[1, 2", "This is not JSON"), ("[1, -2, 3]", "3 values")):
        page.get_by_label("as JSON").fill(typed)
        expect(press(page, "Predict")).to_contain_text(shown)
    expect(press(page, "Send rows")).to_contain_text(PROVED)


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
    expect(press(page, "Predict")).to_contain_text("Every digit")
    expect(page.get_by_role("link", name="API")).to_have_attribute(
        "href", f"{server.url}/scoring/docs"
    )


DROP = """(node, bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.jpg", { type: "image/jpeg" }));
  node.dispatchEvent(new DragEvent("drop", { dataTransfer, cancelable: true }));
}"""


def test_a_dropped_image_is_shown_beside_its_best_labels(page, live):
    folder, url, _ = live
    file = images.saved(images.picture())
    (expected,) = batchproof.load(images.exported(folder / "photos")).predict([file])
    show(page, url, "photos")
    expect(press(page, "Predict")).to_contain_text("Drop or choose an image file first.")
    page.locator(".drop").evaluate(DROP, list(file))
    expect(page.locator(".pictured .headline")).to_have_text(
        f"prediction: {expected['prediction']}"
    )
    expect(page.locator(".pictured img")).to_have_js_property("naturalWidth", 53)
    expect(press(page, "Send rows")).to_contain_text(PROVED)
    cut = {"name": "cut.jpg", "mimeType": "image/jpeg", "buffer": file[:-40]}
    page.locator(".drop input").set_input_files(cut)
    expect(page.locator(".answer")).to_contain_text("damaged or cut short")
