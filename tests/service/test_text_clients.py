"""What OpenAI's, Cohere's and LangChain's clients send, for models read from a hub's folder."""

import numpy as np
import openai
import pytest

import batchproof
from batchproof import InputError, load
from tests.bert import bert
from tests.graphs import plain
from tests.hub.folders import EMBEDDER, RERANKER, folder_of, scoring
from tests.wire import predict, serving


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    batchproof.export(folder_of(root / "a", bert(), EMBEDDER), out=root / "models/embedder")
    batchproof.export(folder_of(root / "b", scoring(), RERANKER), out=root / "models/reranker")
    bare = {"tokenizer": root / "b/tokenizer.json", "max_length": 16}
    batchproof.export(root / "b/model.onnx", out=root / "models/bare", **bare)
    with serving(root / "models", f"--decision-log={root / 'log'}") as (server, client):
        yield root / "models", server.url, client


def embed(client, text="the card", **fields):
    response = client.post("/v1/embeddings", json={"model": "embedder", "input": text, **fields})
    return (
        response.json()["data"][0]["embedding"]
        if response.is_success
        else response.json()["error"]["message"]
    )


def test_pooling_normalising_and_the_length_come_from_the_folder(hub):
    ids = np.array([[2, 4, 6, 3]])
    rows = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    last = plain(bert())(rows)["last_hidden_state"][0, -1]
    short, long = load(hub[0] / "embedder").predict(["the card", "the " * 11])
    np.testing.assert_allclose(short["prediction"], last / np.linalg.norm(last), atol=2e-6)
    assert (short.get("truncated"), long["truncated"]) == (None, True)


def test_a_prompt_is_the_same_by_every_way_in(hub, cli, tmp_path):
    models, _, client = hub
    expected = embed(client, "late the card")
    assert expected != embed(client)
    assert (
        embed(client, prompt_name="query") == embed(client, input_type="search_query") == expected
    )
    assert embed(client, input_type="document") == embed(client, "paid the card")
    body = {"instances": ["the card"], "prompt_name": "query"}
    (answer,) = client.post("/v1/models/embedder:predict", json=body).json()["predictions"]
    assert [answer] == load(models / "embedder").predict(["the card"], prompt_name="query")
    assert answer["prediction"] == expected
    (tmp_path / "t.txt").write_text("the card")
    assert (
        repr(expected[0])
        in cli("predict", models / "embedder", tmp_path / "t.txt", "--prompt-name=query").out
    )


def test_fewer_dimensions_are_the_first_ones_at_a_length_of_1(hub):
    first = np.array(embed(hub[2])[:4])
    np.testing.assert_allclose(
        embed(hub[2], dimensions=4), first / np.linalg.norm(first), rtol=1e-6
    )
    assert embed(hub[2], normalize=True, truncate="END") == embed(hub[2])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dimensions": 5}, "also trained for 4"),
        ({"prompt_name": "title"}, "no prompt named 'title'. It has 'query', 'passage'"),
        ({"input_type": "clustering"}, "no prompt named 'clustering'"),
        ({"input_type": "query", "prompt_name": "query"}, "not both"),
        ({"normalize": False}, "cannot be false"),
        ({"truncate": "START"}, "only lose its end"),
        ({"truncate": False, "text": "the " * 11}, "over 12 tokens"),
        ({"text": [[17, 42]]}, "check_embedding_ctx_length=False"),
        ({"text": [2, 9906, 3]}, "not this model's"),
        ({"text": [2, -1, 3]}, "-1 is not a token id"),
        ({"text": [2, 4, 3], "prompt_name": "query"}, "not before ids"),
    ],
)
def test_what_cannot_be_honoured_is_refused(hub, fields, message):
    assert message in embed(hub[2], **fields)


def test_openais_client_lists_the_models(hub):
    with openai.OpenAI(base_url=f"{hub[1]}/v1", api_key="-") as client:
        assert [model.id for model in client.models.list()] == ["bare", "embedder", "reranker"]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_rerank_gives_the_scores_of_the_pairs_best_first(hub, version):
    models, _, client = hub
    documents = ["late", "the loan was paid", "never came " * 20, "late"]
    scores = [
        x["prediction"] for x in load(models / "reranker").predict([["card", x] for x in documents])
    ]
    body = {"model": "reranker", "query": "card", "documents": [{"text": "late"}, *documents[1:]]}
    results = client.post(f"/{version}/rerank", json=body).json()["results"]
    assert [(x["index"], x["relevance_score"]) for x in results] == sorted(
        enumerate(scores), key=lambda x: -x[1]
    )
    assert [x["index"] for x in results if x.get("truncated")] == [2]
    (best,) = client.post(
        f"/{version}/rerank", json=body | {"top_n": 1, "return_documents": True}
    ).json()["results"]
    assert best == results[0] | {"document": {"text": documents[best["index"]]}}
    for wrong in (
        {"max_tokens_per_doc": 5},
        {"model": "embedder"},
        {"documents": []},
        {"top_n": 0},
    ):
        assert client.post(f"/{version}/rerank", json=body | wrong).status_code == 400


def test_a_long_query_is_not_repeated_without_limit(hub):
    body = {"model": "reranker", "query": "a" * 100_000, "documents": ["a"] * 60_000}
    refused = hub[2].post("/v1/rerank", json=body)
    assert (refused.status_code, "at most 83 documents" in refused.text) == (413, True)


def test_a_reranker_does_not_take_a_pair_for_two_lone_texts(hub):
    with pytest.raises(InputError, match="each row is a pair"):
        load(hub[0] / "reranker").predict(["card", "late"])
    answers = predict(hub[2], "bare", ["card", ["card", "late"]]).json()["predictions"]
    assert [answer.get("unpaired") for answer in answers] == [True, None]


def test_prompts_token_ids_and_pairs_replay_from_the_log(hub):
    models, _, client = hub
    with_id = {"x-request-id": "logged"}
    for path, body in [
        ("embeddings", {"model": "embedder", "input": "the card", "prompt_name": "query"}),
        ("embeddings", {"model": "embedder", "input": [2, 4, 6, 3]}),
        ("rerank", {"model": "reranker", "query": "late", "documents": ["the card", "paid"]}),
    ]:
        assert client.post(f"/v1/{path}", json=body, headers=with_id).is_success
    found = batchproof.replay(models.with_name("log"), models, id="logged")
    assert (found.status, found.same) == (0, 4)
