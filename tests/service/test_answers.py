"""An answer's size is known before its run. It has a limit, and is counted until it is read."""

import json
import re
import resource
import shutil

import pytest

from batchproof.compiler.export import export_model
from tests.bert import POSITIONS, write_bert
from tests.graphs import export, simple
from tests.wire import (
    connect,
    eventually,
    growth,
    memory,
    metric,
    raw,
    serving,
    through,
)

LIMIT = 2**20
WIDE = 2**16


@pytest.fixture(scope="module")
def folder(tmp_path_factory, models, text_models):
    """`wide` makes many numbers of one, and `tokens` gives a vector for every token."""
    folder = tmp_path_factory.mktemp("answers") / "models"
    shutil.copytree(text_models, folder)
    shutil.copytree(models / "sums", folder / "sums")
    export(simple(1, "y = Expand(x, size)", size=[1, WIDE]), folder / "wide")
    source, tokenizer = write_bert(folder.parent)
    options = {"tokenizer": tokenizer, "max_length": POSITIONS, "arithmetic": "float32"}
    export_model(source, folder / "tokens", **options)
    return folder


@pytest.fixture(scope="module")
def capped(folder):
    """Its address space may grow by 2 GiB, most of which its threads reserve and never use."""
    with serving(folder, f"--max-answer-bytes={LIMIT}") as (server, client):
        cap = memory(server, "VmSize") + 2**31
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (cap, cap))
        yield server, client


def tensor(rows, **more):
    x = {"name": "x", "datatype": "FP32", "shape": [rows, 1], "data": [-1e-30] * rows}
    return {"inputs": [x], **more}


REQUESTS = {
    "unpooled texts": ("/v1/models/tokens:predict", 300, lambda n: {"instances": ["a " * 99] * n}),
    "embeddings": ("/v1/embeddings", 8192, lambda n: {"model": "bert", "input": ["a"] * n}),
    "base64": (
        "/v1/embeddings",
        8192,
        lambda n: {"model": "bert", "input": ["a"] * n, "encoding_format": "base64"},
    ),
    "rows": ("/v1/models/sums:predict", 2**16, lambda n: {"instances": [[0.1, 0.2, 0.3]] * n}),
    "bytes": (
        "/v2/models/wide/infer",
        2**16,
        lambda n: tensor(n, parameters={"binary_data_output": True}),
    ),
}


@pytest.mark.parametrize(("path", "rows", "request_of"), REQUESTS.values(), ids=REQUESTS)
def test_too_large_an_answer_is_refused_unrun_with_the_rows_that_fit(
    capped, path, rows, request_of
):
    server, client = capped
    runs = metric(client, "batchproof_batch_rows_count")
    refused, grown = growth(server, lambda: client.post(path, json=request_of(rows)))
    assert (refused.status_code, grown < 64 * LIMIT) == (413, True)
    assert metric(client, "batchproof_batch_rows_count") == runs

    fit = int(re.search(r"at most ([\d,]+) of them", refused.text)[1].replace(",", ""))
    assert client.post(path, json=request_of(fit + 1)).status_code == 413
    answer = client.post(path, json=request_of(fit)).raise_for_status()
    assert LIMIT / 4 < len(answer.content) < LIMIT + 1000
    eventually(lambda: metric(client, "batchproof_queue_rows") == 0)


def test_a_row_that_never_fits_names_the_remedy(capped):
    refused = capped[1].post("/v2/models/wide/infer", json=tensor(1))
    assert (refused.status_code, "--max-answer-bytes" in refused.text) == (413, True)


@pytest.mark.parametrize("door", ["quick door", "ASGI door"])
def test_answers_that_are_not_read_hold_back_only_other_large_ones(folder, door):
    path, binary = "/v2/models/wide/infer", tensor(96, parameters={"binary_data_output": True})
    with through(door, folder / "wide", max_answer_bytes=32 * LIMIT) as (server, client):
        with connect(server.url) as deaf:
            deaf.sendall(raw(path, json.dumps(binary).encode()))
            assert deaf.recv(12) == b"HTTP/1.1 200"
            refused = client.post(path, json=binary)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert client.post(path, json=binary | tensor(1)).is_success
        eventually(lambda: client.post(path, json=binary).is_success)
