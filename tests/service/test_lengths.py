"""An open length over the Open Inference Protocol, and in the batcher."""

import json

import numpy as np
import pytest

from batchproof.bundle.folder import open_bundle
from batchproof.bundle.manifest import Length
from batchproof.runtime.engine import Engine
from batchproof.scorer import Scorer
from batchproof.serving import Settings
from batchproof.tensors import split
from batchproof_service.errors import QueueFullError
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Job, Queue, next_run
from tests.graphs import export, graph
from tests.lengths import LONGEST, masked_mean, rows_of
from tests.wire import flood, serving

INFER = "/v2/models/mean/infer"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lengths")
    export(masked_mean(), folder / "mean", max_length=LONGEST)
    body = "n = BatchNormalization(x, g, b, m, v); y = Relu(n)"
    norm = graph("(float[N,2,L] x) => (float[N,2,L] y)", body, norm=2)
    export(norm, folder / "norm", max_length=LONGEST)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder) as pair:
        yield pair


@pytest.fixture(scope="module")
def scorer(folder):
    return Scorer(Engine(open_bundle(folder / "mean"), device="cpu"))


def request(rows):
    arrays = {name: np.stack(list(array)) for name, array in rows.items()}
    return {
        "inputs": [
            {"name": name, "datatype": "FP32", "shape": a.shape, "data": a.ravel().tolist()}
            for name, a in arrays.items()
        ]
    }


def test_requests_of_mixed_lengths_get_the_bits_that_they_get_alone(served, scorer):
    rows = list(split(rows_of(scorer.manifest.inputs, [1 + 7 * n % LONGEST for n in range(96)]), 1))
    answers = flood(served[0].url, [(INFER, json.dumps(request(row))) for row in rows], 16)
    for row, (status, body) in zip(rows, answers, strict=True):
        assert status == 200, body
        alone = scorer.run(row)
        for output in json.loads(body)["outputs"]:
            expected = alone[output["name"]][0]
            assert output["shape"] == [1, *expected.shape]
            assert np.float32(output["data"]).tobytes() == expected.tobytes()


def test_binary_tensors_take_and_give_an_open_length(served, scorer):
    rows = rows_of(scorer.manifest.inputs, [5, 5])
    body = request(rows) | {"outputs": [{"name": "tokens", "parameters": {"binary_data": True}}]}
    blobs = [np.float32(tensor.pop("data")).tobytes() for tensor in body["inputs"]]
    for tensor, blob in zip(body["inputs"], blobs, strict=True):
        tensor["parameters"] = {"binary_data_size": len(blob)}
    header = json.dumps(body).encode()
    headers = {"inference-header-content-length": str(len(header))}
    answer = served[1].post(INFER, content=b"".join([header, *blobs]), headers=headers)
    assert answer.content.endswith(b"".join(row.tobytes() for row in scorer.run(rows)["tokens"]))


@pytest.mark.parametrize("shape", [[1, 0, 6], [1, 41, 6], [1, -1, 6], [1, 3], [1, 6, 3], []])
def test_a_wrong_shape_is_refused_with_the_lengths_allowed(served, scorer, shape):
    body = request(rows_of(scorer.manifest.inputs, [3]))
    body["inputs"][0]["shape"] = shape
    answer = served[1].post(INFER, json=body)
    assert answer.status_code == 400
    assert "a length from 1 to 40" in answer.text


def test_inputs_of_two_lengths_are_refused(served, scorer):
    short, long = (rows_of(scorer.manifest.inputs, [size]) for size in (3, 4))
    assert served[1].post(INFER, json=request(long | {"mask": short["mask"]})).status_code == 400


def test_metadata_shows_the_open_axis_and_verify_pads_it(served, cli):
    server, client = served
    assert client.get("/v2/models/mean").json()["inputs"][0]["shape"] == [-1, -1, 6]
    assert client.get("/v2/models/mean/config").json()["length"]["longest"] == LONGEST
    result = cli("verify", f"{server.url}/v2/models/mean")
    assert result.status == 0, result
    assert "padded to 40" in result.out


def test_drift_is_measured_on_rows_of_any_length(served):
    client = served[1]
    for size in (3, 9):
        rows = {"x": np.ones((150, 2, size), np.float32)}
        assert client.post("/v2/models/norm/infer", json=request(rows)).status_code == 200
    drift = client.get("/v1/models/norm/stats").json()["drift"]
    assert drift["rows"] > 150
    assert drift["norms"]


def test_widths_take_turns_so_long_rows_hold_a_short_one_up_once():
    length = Length(1, 512, True, (), 256)
    waiting = [np.array(sizes) for sizes in ([500], [400], [5], [300], [7, 6], [100])]
    order, rows = next_run(waiting, length, 64)
    assert (order, rows) == ([0, 2, 4, 5, 1, 3], 1)
    assert next_run([waiting[index] for index in order[1:]], length, 64) == ([0, 1, 2, 3, 4], 3)
    assert next_run([np.full(100, 10), np.array([9])], length, 64) == ([0, 1], 25)
    assert next_run([], length, 64) == ([], 0)


def test_the_queue_is_bounded_in_values_and_frees_them(scorer):
    def put(lengths):
        inputs = rows_of(scorer.manifest.inputs, lengths)
        queue.put(Job([RequestInfo("id", len(lengths))], inputs, len(lengths)), 0)

    # 28 bytes a place, so there is room for 100 places.
    queue = Queue(scorer.manifest, Settings(max_body_bytes=700))
    for _ in range(2):
        put([40, 40])
        with pytest.raises(QueueFullError):
            put([40])
        put([4] * 5)
        while queue.rows:
            queue.take(64, 0)
