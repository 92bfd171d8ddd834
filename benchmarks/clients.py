"""Rows a second, through a server or through a library's own loop."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection


def ask_each(url: str, request: Callable[..., dict], clients: int, rows: list) -> None:
    """One row a request. `request` makes the body for a row."""
    host, _, path = url.removeprefix("http://").partition("/")

    def client(share: list) -> None:
        connection = HTTPConnection(host)
        for row in share:
            connection.request("POST", f"/{path}", json.dumps(request(row)))
            assert b"predictions" in connection.getresponse().read()
        connection.close()

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, (rows[n::clients] for n in range(clients))))


def rate(work: Callable[[list], object], rows: list) -> float:
    began = time.perf_counter()
    work(rows)
    return len(rows) / (time.perf_counter() - began)
