"""No body takes much more memory than its text, and none keeps a smaller one waiting."""

import asyncio
import gzip
import json
import re
import shutil
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchproof_service.http.body import Lanes, as_length
from batchproof_service.http.protocol.structure import LongList
from tests.graphs import export, simple
from tests.loans import loans
from tests.wire import connect, eventually, growth, instances, predict, raw, read_answer, serving

LIMIT = 8 * 2**20
SUMS, INFER, LOANS = "/v1/models/sums:predict", "/v2/models/sums/infer", "/v1/models/loss:predict"
GZIP, RAW = {"content-encoding": "gzip"}, {"inference-header-content-length": "0"}
TENSOR = b'{"name":"x","datatype":"FP32","shape":[1,3],"data":[1,2,3]}'
# Past a megabyte a body is decoded in parts.
PADDING = b" " * 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("bodies")
    for name in ("sums", "loss", "lookup", "breast-cancer"):
        shutil.copytree(models / name, folder / name)
    export(simple("3,16,16", "y = ReduceMax(x, axes)", axes=[2, 3]), folder / "images")
    return folder


@pytest.fixture(scope="module")
def service(folder):
    with serving(folder, f"--max-body-bytes={LIMIT}", "--max-rows=64") as pair:
        yield pair


@pytest.fixture
def client(service):
    return service[1]


def filled(template, unit, size=LIMIT):
    return template.replace(b"@", unit * ((size - len(template)) // len(unit)))


HEAVY = {
    "escapes": (
        SUMS,
        b'{"instances":[{"x":[1,2,3],"a":"@[[","b":[' + b"[]," * 40 + b"0]}]}",
        b"\\n",
        413,
    ),
    "short strings": (SUMS, b'{"instances":[@0]}', b'"ab",', 413),
    "zeros in one row": (SUMS, b'{"instances":[[@0]]}', b"0,", 413),
    "empty lists in one row": (SUMS, b'{"instances":[[@0]]}', b"[],", 413),
    "an unknown field": (SUMS, b'{"instances":[[1,2,3]],"a":[@0]}', b"[],", 400),
    "a wide string": (SUMS, '{"instances":[["\N{ROCKET}@",2,3]]}'.encode(), b"a", 413),
    "too much data": (INFER, b'{"inputs":[%b]}' % TENSOR.replace(b"[1,2", b"[@2"), b"0,", 400),
    "a long shape": (INFER, b'{"inputs":[%b]}' % TENSOR.replace(b"[1,3", b"[@3"), b"1,", 413),
    "many inputs": (INFER, b'{"inputs":[@%b]}' % TENSOR, b"{},", 400),
    "many outputs": (INFER, b'{"inputs":[%b],"outputs":[@0]}' % TENSOR, b'{"name":"y"},', 413),
}


@pytest.mark.parametrize(("path", "template", "unit", "status"), HEAVY.values(), ids=HEAVY)
def test_memory_stays_within_a_small_multiple_of_the_body(service, path, template, unit, status):
    server, client = service
    body = gzip.compress(filled(template, unit), 1)
    response, grown = growth(server, lambda: client.post(path, content=body, headers=GZIP))
    assert response.status_code == status, response.text
    assert grown < 4 * LIMIT


@given(
    st.lists(
        st.recursive(
            st.integers() | st.text('\\",[]{}a'),
            lambda inner: st.lists(inner) | st.dictionaries(st.text('\\",]'), inner),
            max_leaves=5,
        ),
        min_size=1,
    ),
    st.integers(1, 20),
)
def test_a_list_is_cut_between_its_items_wherever_a_block_ends(items, before_the_end):
    text = b"[" + b" " * (2**17 - before_the_end) + json.dumps(items).encode()[1:]
    listed, found = LongList(memoryview(text)), []
    for part, first in listed.parts:
        assert first == len(found)
        found += json.loads(b"[%b]" % part)
    assert (found, len(listed)) == (items, len(items))


def test_images_within_every_limit_are_served_alike_in_every_form(client):
    images = np.random.default_rng(0).normal(size=(64, 3, 16, 16)).astype("f4")
    wanted = images.max(axis=(2, 3)).ravel().tolist()
    for rows in (40, 64):
        for indent in (None, 1):
            body = json.dumps({"instances": images[:rows].tolist()}, indent=indent)
            answers = client.post("/v1/models/images:predict", content=body).json()["predictions"]
            assert np.ravel([answer["y"] for answer in answers]).tolist() == wanted[: 3 * rows]
    for data in (images, images.ravel()):
        tensor = {"name": "x", "datatype": "FP32", "shape": images.shape, "data": data.tolist()}
        body = json.dumps({"inputs": [tensor], "id": "a"}, indent=1)
        answer = client.post("/v2/models/images/infer", content=body).json()
        assert (answer["outputs"][0]["data"], answer["id"]) == (wanted, "a")


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2.5, -0.0], [2**53 + 1, 1e-46, 2**70]],
        [[1, 2, 3], [1, 2, 1e39]],
        [[1, 2, 3], [1, 2, 3], [1, True, 3]],
        [[1, 2, 3], [1, 2]],
        [],
    ],
)
def test_rows_encoded_with_a_run_at_once_and_in_parts_agree(client, rows):
    flat = [value for row in rows for value in row]
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(rows), 3], "data": flat}
    for path, request in ((SUMS, {"instances": rows}), (INFER, {"inputs": [tensor]})):
        body = json.dumps(request).encode()
        bodies = (body, body.ljust(5000), body + PADDING)
        assert len({client.post(path, content=body).text for body in bodies}) == 1


def test_a_large_ignored_key_of_a_row_is_skipped(client):
    row = {name: cells[0] for name, cells in loans().items()}
    wanted = client.post(LOANS, content=json.dumps({"instances": [row]}, default=str))
    body = json.dumps({"instances": [row | {"notes": [0] * 2**20}]}, default=str)
    assert client.post(LOANS, content=body).json()["predictions"] == wanted.json()["predictions"]


def test_stalled_large_uploads_leave_room_for_small_requests(service):
    server, client = service
    row = instances([[1, 2, 3]])
    with ExitStack() as stack:

        def stall_another():
            # The request that asks may take the room of an upload that is still arriving.
            stack.enter_context(connect(server.url)).sendall(raw(SUMS, b" " * LIMIT)[:-1])
            return client.post(SUMS, content=row + PADDING).status_code == 503

        eventually(stall_another)
        assert client.post(SUMS, content=gzip.compress(row), headers=GZIP).is_success
        assert client.post(SUMS, content=iter([row[:9], row[9:], b" " * 500_000])).is_success
    eventually(lambda: client.post(SUMS, content=row + PADDING).is_success)


@pytest.mark.parametrize("large", ["body", "answer"])
def test_nothing_waits_behind_much_more_or_behind_other_work(large):
    lanes, gate = Lanes(), threading.Event()

    async def overtake():
        waiting = asyncio.ensure_future(lanes.run(large, 2**26, gate.wait, 60))
        await asyncio.sleep(0)
        for kind, size in [("body", 99), ("body", 2**21), ("answer", 2**21), ("reasons", 2**26)]:
            assert await lanes.run(kind, size, len, "ab") == 2
        gate.set()
        assert await waiting

    asyncio.run(overtake())


def test_a_content_length_of_any_spelling_is_read_or_refused(service):
    assert [as_length(text) for text in (b"0" * 5000 + b"12", b"-1")] == [12, None]
    assert as_length(b"9" * 5000) > 2**59
    request = raw(SUMS, instances([[1, 2, 3]])).replace(b"length: ", b"length: " + b"0" * 5000)
    with connect(service[0].url) as connection, connection.makefile("rb") as file:
        connection.sendall(request)
        assert read_answer(file)[0] == 200


def test_a_raw_binary_request_is_answered_in_bytes(client):
    response = client.post(INFER, content=np.float32([1, 2, 3]).tobytes(), headers=RAW)
    length = int(response.headers["inference-header-content-length"])
    assert np.frombuffer(response.content[length:], "f4").tolist() == [24, 6]
    assert "multiple of 12 bytes" in client.post(INFER, content=b"1", headers=RAW).text
    assert "JSON header" in client.post("/v2/models/lookup/infer", content=b"1", headers=RAW).text


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
def test_a_bare_nan_is_a_missing_value_and_a_quoted_one_is_left_alone(client, padding):
    def ask(path, request):
        return client.post(path, content=json.dumps(request).encode() + padding)

    rows = [[np.nan, 40, np.nan, 'a "NaN', "1"], [1, np.nan, 2, "north", np.nan]]
    nulls = [[None if cell is np.nan else cell for cell in row] for row in rows]
    assert ask(LOANS, {"instances": rows}).json() == predict(client, "loss", nulls).json()
    tensor = {"name": "features", "datatype": "FP32", "shape": [1, 5], "data": [np.nan] * 5}
    answer = ask("/v2/models/loss/infer", {"id": '\\" NaN\\', "inputs": [tensor]})
    assert answer.json()["id"] == '\\" NaN\\'
    for value, said in ((np.nan, "missing"), (np.inf, "Infinity"), (-np.inf, "Infinity")):
        refused = ask(SUMS, {"instances": [[1, value, 3]]})
        assert (refused.status_code, said in refused.text) == (400, True)


def test_a_cell_over_the_limit_is_refused_by_its_place(client):
    cell = "\N{COMBINING ACUTE ACCENT}" * 40_000 + "\N{COMBINING GRAVE ACCENT BELOW}" * 40_000
    for place in range(5):
        response = predict(client, "loss", [[None] * place + [cell] + [None] * (4 - place)])
        assert re.search("row 0, column .* 80,000 characters, over .* 10,000", response.text)
