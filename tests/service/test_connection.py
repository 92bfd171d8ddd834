"""However a request is framed, it gets the same answer, and no client holds the server."""

import asyncio
import gzip
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from pathlib import Path

import pytest
import uvloop
from fastapi.testclient import TestClient

from batchproof_service import create_app
from batchproof_service.http import connection as quick_front
from batchproof_service.http import gateway
from tests.wire import connect, instances, predict, raw, read_answer, serving

PATH = "/v1/models/sums:predict"
BODY = instances([[1, 2, 3]])
WHOLE = raw(PATH, BODY)
OFFERS_HTTP2 = raw(PATH, BODY, "connection: Upgrade, HTTP2-Settings", "upgrade: h2c")
CHUNKED = f"POST {PATH} HTTP/1.1\r\nhost: test\r\ntransfer-encoding: chunked\r\n\r\n".encode()
CHUNKED += b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])


@pytest.fixture
def talk(server):
    with connect(server.url) as connection, connection.makefile("rb") as file:

        def talk(*pieces, answers=1):
            for piece in pieces:
                connection.sendall(piece)
                time.sleep(0.002)
            return [read_answer(file) for _ in range(answers)]

        talk.file = file
        yield talk


def test_a_request_may_be_cut_anywhere(talk):
    (expected,) = talk(WHOLE)
    assert expected[0] == 200
    for request in (WHOLE, CHUNKED, OFFERS_HTTP2):
        for cut in range(0, len(request), 3):
            assert talk(request[:cut], request[cut:]) == [expected]


def test_pipelined_requests_are_answered_in_order(talk):
    health = b"GET /v2/health/live HTTP/1.1\r\nhost: test\r\n\r\n"
    requests = [WHOLE, raw(PATH, b"{"), health, raw(PATH, instances([[0, 0, 1]])), CHUNKED]
    requests += [OFFERS_HTTP2, WHOLE]
    singly = [talk(request)[0] for request in requests]
    assert talk(b"".join(requests)[:-4], WHOLE[-4:], answers=7) == singly
    assert talk(WHOLE) == singly[:1]


def test_a_head_that_was_seen_before_is_not_trusted_for_its_body(talk):
    other = raw(PATH, instances([[3, 2, 1]]))
    first, again, different = (talk(request)[0] for request in (WHOLE, WHOLE, other))
    assert first == again != different
    assert talk(WHOLE[:-2], WHOLE[-2:] + other, answers=2) == [first, different]
    assert talk(raw(PATH, WHOLE)[: -len(WHOLE)], WHOLE)[0][0] == 400  # It is a body there.


def test_a_client_may_wait_for_leave_to_send(talk):
    assert talk(raw(PATH, BODY, "expect: 100-continue")[: -len(BODY)]) == [(100, b"")]
    assert talk(BODY) == talk(WHOLE)


def test_http_1_0_is_not_told_to_continue(talk):
    request = raw(PATH, BODY, "expect: 100-continue").replace(b"HTTP/1.1", b"HTTP/1.0")
    assert talk(request[: -len(BODY)], BODY)[0][0] == 200


@pytest.mark.parametrize(
    "request_",
    [WHOLE, raw(PATH, gzip.compress(BODY), "content-encoding: gzip")],
    ids=["on the loop", "awaited"],
)
def test_a_client_that_stops_sending_gets_every_answer(server, talk, request_):
    with connect(server.url) as connection, connection.makefile("rb") as file:
        connection.sendall(request_ * 30 + request_[:-1])
        connection.shutdown(socket.SHUT_WR)
        assert [read_answer(file) for _ in range(30)] == talk(WHOLE) * 30
        assert file.read() == b""


@pytest.mark.parametrize("header", ["content-encoding: identity ", "content-encoding:\tGZip \t"])
def test_spaces_around_a_headers_value_mean_nothing(doors, header):
    with connect(doors[0].url) as connection, connection.makefile("rb") as file:
        connection.sendall(raw(PATH, gzip.compress(BODY) if "Z" in header else BODY, header))
        assert read_answer(file)[0] == 200


@pytest.mark.parametrize("given", ["ab/c+d==", "Root=1-67891233-abcdef;Sampled=1", 'a "b" ü'])
def test_a_request_id_comes_back_as_it_was_sent(doors, given):
    answer = doors[1].post(PATH, content=BODY, headers={"x-request-id": given.encode()})
    assert (answer.status_code, answer.headers["x-request-id"]) == (200, given)


def test_no_request_gets_the_id_of_another_with_the_same_head(server):
    ids = ["one", "two", "", "two", "a b", "one", ""]
    with connect(server.url) as connection:
        answers = []
        for given in ids:
            connection.sendall(raw(PATH, BODY, f"X-Request-Id: {given}", "accept: */*"))
            (answer := HTTPResponse(connection)).begin()
            answer.read()
            answers.append(answer.headers["x-request-id"])
    assert [answer if answer in ids else "" for answer in answers] == ids
    assert answers[2] != answers[6]


def test_a_long_request_id_is_kept_or_else_refused_for_the_logs_sake(doors, models, tmp_path):
    headers = {"x-request-id": "a\t" * 256 + "b"}
    answer = doors[1].post(PATH, content=BODY, headers=headers)
    assert (answer.status_code, answer.headers["x-request-id"]) == (200, headers["x-request-id"])
    with TestClient(
        create_app(models / "sums", device="cpu", decision_log=str(tmp_path))
    ) as client:
        answer = client.post(PATH, content=BODY, headers=headers)
    assert (answer.status_code, "X-Request-Id" in answer.text) == (400, True)


def test_a_client_may_ask_to_close(talk):
    assert talk(raw(PATH, BODY, "connection: close"))[0][0] == 200
    assert talk.file.read() == b""


@pytest.mark.parametrize("after", [WHOLE, b"\r\n", b"\0" * 2**18], ids=["more", "blank", "junk"])
@pytest.mark.parametrize(
    "last",
    [
        raw(PATH, BODY, "connection: close"),
        raw(PATH, BODY, "connection: keep-alive").replace(b"HTTP/1.1", b"HTTP/1.0"),
    ],
    ids=["close", "1.0"],
)
def test_what_follows_a_connections_last_request_is_dropped(talk, last, after):
    expected = talk(WHOLE)
    assert talk(last + after, after) == expected
    assert talk.file.read() == b""


def test_requests_before_one_that_is_not_http_get_their_answers(talk):
    expected = talk(WHOLE)
    *answers, (status, _) = talk(WHOLE + CHUNKED + b"\0\r\n\r\n", answers=3)
    assert (answers, status, talk.file.read()) == (expected * 2, 400, b"")


def test_a_request_for_a_tunnel_is_refused(talk):
    assert talk(b"CONNECT test:80 HTTP/1.1\r\nhost: test\r\n\r\n")[0][0] == 400


@pytest.mark.parametrize("pieces", [[], [BODY[:5]]], ids=["at its start", "part way"])
def test_a_body_that_stalls_is_refused(models, monkeypatch, pieces):
    monkeypatch.setattr(gateway, "SILENCE_SECONDS", 0.01)
    incoming, sent = asyncio.Queue(), asyncio.Queue()
    for piece in pieces:
        incoming.put_nowait({"type": "http.request", "body": piece, "more_body": True})
    scope = {"type": "http", "method": "POST", "path": PATH, "headers": []}
    app = create_app(models / "sums", device="cpu")
    asyncio.run(asyncio.wait_for(app(scope, incoming.get, sent.put), 60))
    assert sent.get_nowait()["status"] == 408


def memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def pour(connection, piece, count):
    """Send until the server stops reading, or hangs up. Returns how many pieces it took."""
    connection.settimeout(1)
    for sent in range(count):
        try:
            connection.sendall(piece)
        except OSError:
            return sent
    return count


def test_a_client_that_never_reads_takes_little_memory_and_does_not_hold_the_stop(models):
    with serving(models / "sums") as (server, client), connect(server.url) as connection:
        before = memory(server)
        assert pour(connection, WHOLE * 1000, 400) < 400
        assert client.get("/v2/health/live").is_success
        assert memory(server) - before < 30 * 2**20
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(40) == 0


@pytest.mark.parametrize(
    "start",
    [b"GET /", b"GET / HTTP/1.1\r\nx: ", CHUNKED.removesuffix(b"\r\n") + b"x: "],
    ids=["URL", "header", "trailer"],
)
def test_a_head_without_end_is_cut_off(server, start):
    with connect(server.url) as connection:
        connection.sendall(start)
        assert pour(connection, b"a" * 2**16, 2000) < 2000


def test_headers_have_a_limit(talk):
    assert talk(raw(PATH, BODY, "x: " + "a" * 60_000))[0][0] == 200
    assert talk(raw(PATH, BODY, "x: " + "a" * 70_000))[0][0] == 431


def test_a_client_that_stops_reading_or_sending_is_closed(models):
    async def ages():
        front = quick_front.Front(create_app(models / "sums", device="cpu").service)
        pairs = [socket.socketpair() for _ in range(3)]
        loop = asyncio.get_running_loop()
        ends = [await loop.connect_accepted_socket(front, ours) for ours, _ in pairs]
        ends[0][0].write(b" " * 2**22)
        ends[1][1].data_received(WHOLE[:-1])
        closed = []
        for age in (0, quick_front.SILENCE_SECONDS + 1, quick_front.IDLE_SECONDS + 1):
            for connection in [*front.connections]:
                connection.check_timeouts(time.monotonic() + age, stopping=False)
            await asyncio.sleep(0)
            closed.append([transport.is_closing() for transport, _ in ends])
        assert pairs[1][1].recv(12) == b"HTTP/1.1 408"
        for _, theirs in pairs:
            theirs.close()
        return closed

    assert asyncio.run(ages()) == [[False] * 3, [True, True, False], [True] * 3]


@pytest.fixture
def on_the_front(models):
    """Runs `scenario(connection, client's socket)` on serve's event loop, over loopback."""

    async def connected(scenario):
        front = quick_front.Front(create_app(models / "sums", device="cpu").service)
        with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
            client.settimeout(60)
            client.connect(listener.getsockname())
            loop = asyncio.get_running_loop()
            _, connection = await loop.connect_accepted_socket(front, listener.accept()[0])
            try:
                return await scenario(connection, client)
            finally:
                front.abort()
                await asyncio.sleep(0)

    return lambda scenario: uvloop.run(connected(scenario))


@pytest.mark.parametrize("cut", [10, len(WHOLE) - len(BODY)], ids=["in its head", "after it"])
def test_a_request_on_a_long_idle_connection_has_its_own_time(on_the_front, cut):
    async def scenario(connection, client):
        start, idle = time.monotonic(), quick_front.IDLE_SECONDS - 1
        connection.check_timeouts(start, stopping=False)
        connection.data_received(WHOLE[:cut])
        for age in (idle, idle + quick_front.SILENCE_SECONDS - 1):
            connection.check_timeouts(start + age, stopping=False)
        connection.data_received(WHOLE[cut:])
        return await asyncio.to_thread(client.recv, 12)

    assert on_the_front(scenario) == b"HTTP/1.1 200"


@pytest.mark.parametrize(("rate", "cut_off"), [(20_000, False), (0, True)])
def test_a_client_that_reads_slowly_is_not_taken_for_one_that_stopped(on_the_front, rate, cut_off):
    async def scenario(connection, client):
        connection.transport.write(bytes(2**24))
        start = time.monotonic()
        for age in range(0, 3 * quick_front.SILENCE_SECONDS, 5):
            wanted = 5 * rate
            while wanted and not connection.transport.is_closing():
                wanted -= len(await asyncio.to_thread(client.recv, wanted))
            connection.check_timeouts(start + age, stopping=False)
        return connection.transport.is_closing()

    assert on_the_front(scenario) == cut_off


def test_many_event_loops_may_share_an_app(models):
    client = TestClient(create_app(models / "sums", device="cpu"))
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda n: predict(client, "sums", [[n, 0, 0]]).json(), range(200))
        assert [a["predictions"][0]["y"] for a in answers] == [[4 * n, n] for n in range(200)]
