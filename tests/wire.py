"""Talking to a real server."""

import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from batchproof.serving import launch
from batchproof_service import create_app


@contextmanager
def serving(models, *flags, **options):
    if not any(flag.startswith("--device") for flag in flags):
        flags = ("--device=cpu", *flags)
    with (
        launch(models, *flags, **options) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):
        yield server, client


@contextmanager
def hosted(app):
    """The ASGI door: an app under uvicorn's own protocol, in this process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None))
        (thread := threading.Thread(target=host.run, args=([listener],))).start()
        server = SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        try:
            with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
                yield server, client
        finally:
            host.should_exit = True
            thread.join()


DOORS = ["quick door", "ASGI door"]


def through(door, models, **options):
    if door == "ASGI door":
        return hosted(create_app(models, device="cpu", **options))
    return serving(models, *(f"--{key.replace('_', '-')}={v}" for key, v in options.items()))


def predict(client, name, rows):
    return client.post(f"/v1/models/{name}:predict", json={"instances": rows})


def instances(rows):
    return json.dumps({"instances": rows}).encode()


def metric(client, name, **labels):
    """The sum of the samples that have this name and these labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def flood(url, requests, clients=32):
    """The status and body of each (path, body), sent from many connections at once."""

    def send(share):
        connection, answers = HTTPConnection(url.removeprefix("http://"), timeout=60), []
        for path, body in share:
            connection.request("POST", path, body)
            response = connection.getresponse()
            answers.append((response.status, response.read()))
        connection.close()
        return answers

    with ThreadPoolExecutor(clients) as pool:
        shares = list(pool.map(send, (requests[n::clients] for n in range(clients))))
    return [shares[n % clients][n // clients] for n in range(len(requests))]


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60)


def raw(path, body, *headers):
    lines = [f"POST {path} HTTP/1.1", "host: test", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


def read_answer(file):
    """The status and body of the next answer in a socket's file."""
    status, length = int(file.readline().split()[1]), 0
    while (line := file.readline().lower()) != b"\r\n":
        length = int(line[15:]) if line.startswith(b"content-length:") else length
    return status, file.read(length)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def memory(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def growth(server, action):
    """The action's result, and how far the server's peak memory rose above where it began."""
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    before = memory(server, "VmRSS")
    return action(), memory(server, "VmHWM") - before
