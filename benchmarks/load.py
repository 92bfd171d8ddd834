"""Driving one server with wrk on loopback, and checking every answer."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

from benchmarks.formats import Format
from benchmarks.networks import Network


@dataclass(frozen=True)
class Result:
    rate: float  # requests a second
    median: float  # milliseconds
    p99: float
    slowest: float
    failed: int


def drive(
    url: str,
    network: Network,
    form: Format,
    *,
    rows: int,
    connections: int,
    seconds: int,
    tolerance: float = 1e-5,
) -> Result:
    """Each request is first sent alone and checked. Under load, answers must repeat those bytes."""
    count, expected = (64 if rows == 1 else 2), network.answers()
    with tempfile.TemporaryDirectory() as folder, httpx.Client(trust_env=False) as client:
        client.headers["accept-encoding"] = "identity"
        for index in range(count):
            chosen = slice(index * rows, (index + 1) * rows)
            body, headers = form.write(network.rows[chosen])
            answer = client.post(url + form.path, content=body, headers=headers, timeout=120)
            got = form.read(answer.raise_for_status().content, answer.headers)
            np.testing.assert_allclose(np.ravel(got), expected[chosen].ravel(), atol=tolerance)
            headers = {"host": "localhost", "content-length": len(body), **headers}
            lines = [f"POST {form.path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
            head = "\r\n".join([*lines, "", ""]).encode()
            Path(folder, f"request{index + 1}").write_bytes(head + body)
            Path(folder, f"answer{index + 1}").write_bytes(answer.content)
        script = Path(__file__).with_suffix(".lua")
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=120s", f"-s{script}"]
        output = subprocess.check_output(["wrk", *options, url, "--", folder, str(count)])
    return Result(**json.loads(output.splitlines()[-1]))
