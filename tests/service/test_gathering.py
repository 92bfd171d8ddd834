"""Requests that arrive in one turn of the event loop get what each would have got alone."""

import asyncio
import json
import math
import random
import re
import shutil

import numpy as np
import pytest

from batchproof.serving import Settings
from batchproof_service import create_app
from batchproof_service.http import batch
from batchproof_service.http.connection import Front
from batchproof_service.models.decision_log import decision_log
from tests.decisions import lines
from tests.loans import loans
from tests.wire import instances, raw

KEY = "authorization: Bearer secret"
SUMS = "/v1/models/sums:predict"
_COUNTED = re.compile(
    r"batchproof_(requests|errors|unseen_categories|out_of_range_values)_total|.*batch_rows_sum"
)


class Client:
    """The transport of one connection."""

    def __init__(self, front):
        self.answer, self.connection = asyncio.Future(), front()
        self.connection.connection_made(self)

    def is_closing(self):
        return False

    def write(self, answer):
        self.answer.set_result(re.sub(rb"date: .*\r\n", b"", answer))


class Server:
    def __init__(self, models, log, **options):
        self.log = log
        self.app = create_app(
            models, device="cpu", api_key="secret", decision_log=str(log), **options
        )
        self.front = Front(self.app.service)

    def ask(self, turns):
        """The answers to lists of requests, each list sent in one turn."""

        async def send():
            answers = []
            for requests in turns:
                clients = [Client(self.front) for _ in requests]
                for client, request in zip(clients, requests, strict=True):
                    client.connection.data_received(request)
                answers += await asyncio.gather(*(client.answer for client in clients))
            return answers

        answers = asyncio.run(asyncio.wait_for(send(), 60))
        return [re.sub(rb"x-request-id: \w{8}-\d+", b"made up", answer) for answer in answers]

    def samples(self):
        return [s for metric in self.app.state.metrics.collect() for s in metric.samples]

    def counts(self):
        counted = (sample for sample in self.samples() if _COUNTED.fullmatch(sample.name))
        return sorted((s.name, sorted(s.labels.items()), s.value) for s in counted)

    def runs(self):
        return sum(s.value for s in self.samples() if s.name == "batchproof_batch_rows_count")

    def records(self):
        decision_log(Settings(decision_log=str(self.log))).writer.close()
        varying = rb',"(time|salt|chain|previous)":"[^"]*"|"request_id":"\w{8}-\d+"'
        return sorted(re.sub(varying, b"", line) for line in lines(self.log))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("gathering")
    for name in ("sums", "loss", "lookup"):
        shutil.copytree(models / name, folder / name)
    return folder


def sums_row(rng):
    bad = [[3e38] * 3, [1, "a", 0], [1, 2], [1, None, 2], [1e39, 0, 0], [1, True, 2], [[1], 2, 3]]
    return rng.choice(bad) if rng.random() < 0.06 else [rng.uniform(-9, 9), rng.randrange(9), 0.5]


def loss_row(rng, table):
    row = {name: cells[rng.randrange(50)] for name, cells in table.items()}
    if rng.random() < 0.3:  # out of range, unseen, missing, or refused
        row[rng.choice([*row][:5])] = rng.choice([1e12, 1e12, "elsewhere", None, []])
    return row


def lookup_row(rng):
    return {"item": rng.randrange(11), "context": [rng.random()] * 4}  # There is no item 10.


def predict_request(rng, table):
    name = rng.choice(["sums", "sums", "loss", "loss", "lookup"])
    make = {"sums": sums_row, "loss": lambda rng: loss_row(rng, table), "lookup": lookup_row}[name]
    request = {"instances": [make(rng) for _ in range(rng.choice([1, 1, 1, 2, 5]))]}
    if rng.random() < 0.3:
        count = len(request["instances"]) + (rng.random() < 0.1)
        request["row_ids"] = [rng.choice([7, "a", "b"]) for _ in range(count)]
    if rng.random() < 0.03:
        request["rowids"] = []
    version = rng.choice(["", "", "", "", "/versions/1", "/versions/9"])
    return f"/v1/models/{name}{version}:predict", json.dumps(request, default=str).encode(), []


def infer_request(rng):
    rows = [sums_row(rng) for _ in range(rng.choice([1, 1, 3]))]
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(rows), 3]}
    request = {"inputs": [tensor], "id": rng.choice([None, "p", "q"])}
    request["parameters"] = {"binary_data_output": rng.random() < 0.5}
    if rng.random() < 0.5:
        tensor["data"] = rng.choice([rows, [value for row in rows for value in row]])
        return "/v2/models/sums/infer", json.dumps(request).encode(), []
    values = [rng.choice([rng.random()] * 40 + [math.inf, 3e38]) for _ in range(3 * len(rows))]
    tensor["parameters"] = {"binary_data_size": 12 * len(rows)}
    header = json.dumps(request).encode()
    length = f"inference-header-content-length: {len(header)}"
    return "/v2/models/sums/infer", header + np.float32(values).tobytes(), [length]


def mixed_turns(seed):
    rng, table = random.Random(seed), loans()
    table = {name: np.asarray(cells).tolist() for name, cells in table.items()}

    def request(number):
        path, body, headers = infer_request(rng) if number % 3 == 0 else predict_request(rng, table)
        if rng.random() < 0.02:
            body = body[:-1]
        if not headers and rng.random() < 0.1:  # Such a body is read straight into an array.
            body = body.ljust(rng.choice([2000, 5000]))
        for header, chance in (
            (KEY, 0.98),
            (f"x-request-id: mine{number}", 0.6),
            ("x-batchproof-check: 1", 0.1),
        ):
            if rng.random() < chance:
                headers.append(header)
        return raw(path, body, *headers)

    return [[request(n) for n in range(size)] for size in (2, 90, 7, 120, 30)]


def gathered_and_alone(folder, tmp_path, turns):
    servers = Server(folder, tmp_path / "gathered"), Server(folder, tmp_path / "alone")
    singly = [[request] for turn in turns for request in turn]
    return [
        {"answers": s.ask(sent), "counts": s.counts(), "records": s.records(), "runs": s.runs()}
        for s, sent in zip(servers, (turns, singly), strict=True)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_gathered_requests_have_the_bytes_counts_and_records_of_lone_ones(folder, tmp_path, seed):
    gathered, alone = gathered_and_alone(folder, tmp_path, mixed_turns(seed))
    assert gathered.pop("runs") < alone.pop("runs") / 2
    assert gathered == alone
    assert {answer[9:12] for answer in alone["answers"]} == {b"200", b"400", b"401", b"404"}
    assert len({name for name, _, _ in alone["counts"]}) == 5
    assert len(alone["records"]) > 200


def test_control_rows_handed_to_a_neighbour_are_found(folder, tmp_path, monkeypatch):
    submit = batch.Batch.submit

    def submit_and_reverse(self):
        submit(self)
        self._members = self._members[::-1]

    monkeypatch.setattr(batch.Batch, "submit", submit_and_reverse)
    gathered, alone = gathered_and_alone(folder, tmp_path, mixed_turns(0))
    assert gathered["answers"] != alone["answers"]


def test_control_a_batch_that_is_refused_whole_is_found(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "UnavailableError", Exception)
    gathered, alone = gathered_and_alone(folder, tmp_path, mixed_turns(0))
    assert all(gathered[part] != alone[part] for part in ("answers", "counts", "records"))


@pytest.mark.parametrize("bad", [[1, "a", 0], [3e38] * 3], ids=["unreadable", "overflowing"])
def test_a_bad_neighbour_costs_the_others_no_run_of_their_own(folder, tmp_path, bad):
    server = Server(folder / "sums", tmp_path)
    good = [raw(SUMS, instances([[n, 0, 0]]), KEY) for n in range(31)]
    answers = server.ask([[*good[:20], raw(SUMS, instances([bad]), KEY), *good[20:]]])
    assert [n for n, answer in enumerate(answers) if answer[9:12] != b"200"] == [20]
    assert server.runs() <= 2


def test_a_full_queue_refuses_only_the_requests_that_do_not_fit(folder, tmp_path):
    server = Server(folder / "sums", tmp_path, max_queue_rows=5)
    answers = server.ask([[raw(SUMS, instances([[1, 2, 3]]), KEY)] * 8])
    assert [answer[9:12] for answer in answers] == [b"200"] * 5 + [b"429"] * 3
