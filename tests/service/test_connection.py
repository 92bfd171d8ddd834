"""However a request is framed, the short way and uvicorn's own give the same answer."""

import asyncio
import time

import pytest

from batchproof_service import create_app
from batchproof_service.http import body
from tests.wire import connect, instances, raw, read_answer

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
