"""The promise over real HTTP, against a real server process."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

from batchproof import load
from batchproof_training.demo import in_training_mode
from tests.batches import batchings
from tests.graphs import plain
from tests.loans import loans, records
from tests.wire import flood, instances, metric, predict, serving

ROWS = records(loans(60, seed=4))
ROWS += [ROWS[0] | {"income": huge, "rate": -huge} for huge in (3e38, -1e30, 1e-44, 0)]


@pytest.fixture(scope="module")
def served(models, device):
    with serving(models, f"--device={device}") as pair:
        yield pair


def as_text(answers):
    """Floats are written with every digit, so equal text means equal bits."""
    return [json.dumps(answer) for answer in answers]


def changed(answer_batches, batches, alone):
    answers = answer_batches([[ROWS[n] for n in batch] for batch in batches])
    pairs = (zip(b, as_text(a), strict=True) for b, a in zip(batches, answers, strict=True))
    return sum(text != alone[n] for pair in pairs for n, text in pair)


@pytest.mark.parametrize("name", ["batch-exact", "layer-exact", "batch-float32", "loss"])
def test_merged_requests_get_the_bytes_that_each_row_gets_alone(served, models, device, name):
    server, client = served
    alone = as_text(predict(client, name, [row]).json()["predictions"][0] for row in ROWS)
    assert alone == as_text(load(models / name, device=device).predict(ROWS))

    def answer(batches):
        path = f"/v1/models/{name}:predict"
        sent = flood(server.url, [(path, instances(rows)) for rows in batches], clients=16)
        return [json.loads(body)["predictions"] for _, body in sent]

    @given(batchings(len(ROWS), largest=5))
    @settings(max_examples=15)
    def check(batches):
        assert changed(answer, batches * 8, alone) == 0

    check()
    runs = metric(client, "batchproof_batch_rows_count", model=name)
    assert runs < metric(client, "batchproof_requests_total", model=name), "no requests were merged"
    assert changed(answer, [[*range(64)] * 80, [3], [9, 1]], alone) == 0
    assert metric(client, "batchproof_batch_rows_count", model=name) >= runs + 3, (
        "no request was split"
    )


def test_control_training_mode_fails_the_same_comparison(models):
    live = plain(in_training_mode(onnx.load(models / "batch-exact/1/source.onnx")))
    encode = load(models / "batch-exact")._scorer.encode

    def answer(batches):
        return [live(encode(rows))["probabilities"].tolist() for rows in batches]

    alone = as_text(answer([[row]])[0][0] for row in ROWS)
    assert changed(answer, [range(64)], alone) == 64


def tensor(shape, data):
    inputs = [{"name": "x", "datatype": "FP32", "shape": shape, "data": data}]
    return "/v2/models/sums/infer", json.dumps({"inputs": inputs}).encode()


SUMS, LOOKUP = "/v1/models/sums:predict", "/v1/models/lookup:predict"
BAD = [
    (SUMS, b'{"instances": [[1, 2'),
    (SUMS, b"\xff\xfe"),
    *((SUMS, instances([[1, 2, value]])) for value in (np.nan, np.inf, 1e39, "3", True, None)),
    *((SUMS, instances(rows)) for rows in ([], [[]], [[1, 2]], [[1, 2, 3], [1, 2, 3, 4]], 7)),
    (SUMS, instances([[1, 2, 3], [3e38, 3e38, 3e38]])),  # overflows inside the model
    (LOOKUP, instances([{"item": 99, "context": [0, 0, 0, 0]}])),  # fails inside the model
    *(tensor(*pair) for pair in [([1, 3], [1, 2]), ([1, 3], [1] * 6), ([2, 3], [1] * 3)]),
    *(tensor(*pair) for pair in [([0, 3], []), ([-1, 3], [1] * 3), ([1, 3], [[1], [2], [3]])]),
]


def test_no_good_request_is_harmed_by_bad_neighbours(server):
    rng = np.random.default_rng(0)
    good = [(SUMS, instances([row])) for row in rng.normal(size=(40, 3)).tolist()]
    good += [tensor([1, 3], row) for row in rng.normal(size=(40, 3)).tolist()]
    good += [(LOOKUP, instances([{"item": n % 10, "context": [n, 1, 2, 3]}])) for n in range(20)]
    mixed = good * 20 + BAD * 40
    mixed = [mixed[n] for n in rng.permutation(len(mixed))]
    alone = dict(zip(good + BAD, flood(server.url, good + BAD, clients=1), strict=True))
    assert flood(server.url, mixed) == [alone[request] for request in mixed]
    assert [alone[request][0] for request in good + BAD] == [200] * 100 + [400] * len(BAD)
    assert all(json.loads(alone[request][1]).keys() == {"error"} for request in BAD)


def test_a_bad_value_is_named_by_row_and_column(doors):
    _, client = doors
    response = predict(client, "batch-exact", [ROWS[0], ROWS[1] | {"age": "old"}])
    assert response.json() == {"error": "In row 1, column 'age': 'old' is not a number."}
    late = predict(client, "sums", [[1, 2, 3]] * 3000 + [[3e38] * 3])
    assert late.json()["error"].startswith("In row 3000: The model's output overflows")
