"""Texts over HTTP."""

import json

import numpy as np
import openai
import pytest

from batchproof import load
from tests.bert import WIDTH, WORDS
from tests.wire import flood, instances, metric, predict, serving


@pytest.fixture(scope="module")
def served(text_models):
    with serving(text_models) as served:
        yield served


@pytest.fixture(scope="module")
def model(text_models):
    return load(text_models / "bert", device="cpu")


@pytest.fixture(scope="module")
def embed(served):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{served[0].url}/v1", api_key="-", http_client=direct) as client:
        yield client.embeddings.create


def test_texts_of_mixed_lengths_get_the_bits_that_they_get_alone(served, model):
    # Each of the 32 clients keeps to its own length, so a run that is shared mixes lengths.
    (server, client), rng = served, np.random.default_rng(0)
    rows = [" ".join(rng.choice(WORDS, 1 + n % 32)) for n in range(320)]
    runs = metric(client, "batchproof_batch_rows_count")
    answers = flood(server.url, [("/v1/models/bert:predict", instances([row])) for row in rows])
    assert [json.loads(body)["predictions"] for _, body in answers] == [
        model.predict([row]) for row in rows
    ]
    assert metric(client, "batchproof_batch_rows_count") - runs < len(rows)


def test_a_large_request_of_pairs_and_cut_texts_agrees_with_python(served, model):
    rows = [["the loan", "was late"], "card " * 5000, ""]
    answers = predict(served[1], "bert", rows).json()["predictions"]
    assert answers == model.predict(rows)
    assert answers[1]["truncated"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [("a" * 200_000, "over the limit"), ("a\ud800", "surrogate"), ("\udc00 b", "surrogate")],
    ids=["huge", "high surrogate", "low surrogate"],
)
def test_a_text_that_cannot_be_read_is_refused(served, text, problem):
    response = served[1].post("/v1/models/bert:predict", content=instances([text]))
    assert response.status_code == 400
    assert problem in response.json()["error"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": WIDTH}])
def test_openais_client_gets_the_same_bits(embed, model, options):
    rows = ["the loan", "late " * 100]
    response = embed(model="bert", input=rows, **options)
    assert [item.embedding for item in response.data] == [
        answer["embedding"] for answer in model.predict(rows)
    ]
    assert response.usage.prompt_tokens == response.usage.total_tokens == 4 + 64
    assert response.data[1].truncated
    assert response.model_hash == model.model_hash


@pytest.mark.parametrize("given", ["the loan", [2, 4, 5, 3], [[2, 4, 5, 3]]])
def test_a_lone_text_and_its_token_ids_are_one_row(embed, model, given):
    (item,) = embed(model="bert/versions/1", input=given).data
    assert item.embedding == model.predict(["the loan"])[0]["embedding"]


@pytest.mark.parametrize(
    ("options", "status", "problem"),
    [
        ({"dimensions": 4}, 400, "Leave `dimensions` out"),
        ({"input": []}, 400, "no rows"),
        ({"input": [[2] * 64 + [3]]}, 400, "takes 1 to 64"),
        ({"input": [2, "a", 3]}, 400, "Expected a text"),
        ({"model": "breast-cancer"}, 400, "--tokenizer"),
        ({"model": "absent"}, 404, "no model named"),
    ],
)
def test_errors_have_openais_shape(embed, options, status, problem):
    with pytest.raises(openai.APIStatusError) as caught:
        embed(**{"model": "bert", "input": "the"} | options)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert problem in caught.value.body["message"]
