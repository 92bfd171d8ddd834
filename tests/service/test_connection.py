"""However a request is framed, it gets the same answer, and no client holds the server."""

import asyncio
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from batchproof_service import create_app
from batchproof_service.http import body
from batchproof_service.http import connection as quick_door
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
                time.sleep(0.01)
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


def test_a_client_may_ask_to_close(talk):
    assert talk(raw(PATH, BODY, "connection: close"))[0][0] == 200
    assert talk.file.read() == b""


def test_a_request_for_a_tunnel_is_refused(talk):
    assert talk(b"CONNECT test:80 HTTP/1.1\r\nhost: test\r\n\r\n")[0][0] == 400


@pytest.mark.parametrize("pieces", [[], [BODY[:5]]], ids=["at its start", "part way"])
def test_a_body_that_stalls_is_refused(models, monkeypatch, pieces):
    monkeypatch.setattr(body, "_SILENCE_SECONDS", 0.01)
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


def test_a_client_that_stops_reading_or_stays_silent_is_closed(models):
    async def ages():
        front = quick_door.Front(create_app(models / "sums", device="cpu"))
        pairs = [socket.socketpair() for _ in range(2)]
        loop = asyncio.get_running_loop()
        (stuck, _), (silent, _) = [await loop.connect_accepted_socket(front, a) for a, _ in pairs]
        stuck.write(b" " * 2**22)
        closed = []
        for age in (0, quick_door.STUCK_SECONDS + 1, quick_door.IDLE_SECONDS + 1):
            for connection in [*front.connections]:
                connection.inspect(time.monotonic() + age, stopping=False)
            await asyncio.sleep(0)
            closed.append((stuck.is_closing(), silent.is_closing()))
        for _, theirs in pairs:
            theirs.close()
        return closed

    assert asyncio.run(ages()) == [(False, False), (True, False), (True, True)]


def test_many_event_loops_may_share_an_app(models):
    client = TestClient(create_app(models / "sums", device="cpu"))
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda n: predict(client, "sums", [[n, 0, 0]]).json(), range(200))
        assert [a["predictions"][0]["y"] for a in answers] == [[4 * n, n] for n in range(200)]
