import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest

from tests.graphs import convolution, simple
from tests.loans import loans


@pytest.fixture
def verify(cli, tmp_path):
    def verify(subject, *flags):
        if isinstance(subject, onnx.ModelProto):
            onnx.save(subject, subject := tmp_path / "model.onnx")
        result = cli("verify", subject, "--json", *flags)
        report = json.loads(result.out)
        assert result.status == (0 if report["same"] else 1)
        return report

    return verify


@pytest.mark.parametrize("name", ["batch-exact", "layer-float32", "lookup"])
def test_a_bundle_passes_here_and_when_served(verify, models, server, name):
    for subject, last in (
        (models / name, {"threads"}),
        (f"{server.url}/v2/models/{name}", {"concurrency"}),
    ):
        report = verify(subject, "--device=cpu")
        assert report["same"]
        varied = {trial["varied"] for trial in report["trials"]}
        assert varied == {"nothing", "neighbours", "position", "size", *last}


def test_a_float32_bundle_is_reported_with_what_its_threads_do(cli, root):
    exact, float32 = (
        cli("verify", root / "tests/stored/format-1" / name, "--device=cpu").out
        for name in ("categories", "float32")
    )
    assert "4 threads" in exact
    assert "4 threads" in float32
    assert "side by side" in float32
    assert "side by side" not in exact


def test_a_pass_on_given_rows_claims_no_more(cli, models, tmp_path):
    loans(20).to_csv(tmp_path / "rows.csv")
    out = cli("verify", models / "batch-exact", "--data", tmp_path / "rows.csv").out
    assert "0 of 20" in out
    assert out.endswith("Other rows and machines were not tried.\n")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("Elu(n)", "rounding"),
        ("Softmax<axis=0>(n)", "row mixing"),
        ("Dropout(n, half, yes)", "randomness"),
    ],
)
def test_a_file_is_told_its_cause_and_first_node(verify, step, cause):
    report = verify(simple(13, f"n = Neg(x); [here] s = {step}; y = Neg(s)", half=0.5, yes=True))
    assert (report["cause"], report["first_node"]) == (
        cause,
        f"{step.split('(')[0].split('<')[0]} node 'here'",
    )
    largest = max(trial["largest_change"] for trial in report["trials"])
    assert 0 < largest < 1e-6 if cause == "rounding" else largest > 0.01


def test_threads_are_found_to_change_a_convolution(verify):
    report = verify(convolution())
    assert (report["cause"], "Conv node" in report["first_node"]) == ("rounding", True)


@contextmanager
def foreign_server(model):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]})

        def do_POST(self):
            (x,) = json.loads(self.rfile.read(int(self.headers["content-length"])))["inputs"]
            self.answer({"outputs": [x | {"data": model(np.reshape(x["data"], (-1, 3))).tolist()}]})

        def answer(self, value):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(value).encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v2/models/m"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (np.abs, None),
        (lambda x: x - x.mean(axis=0), "row mixing"),
        (lambda x: x * (1 + 1e-6 * (len(x) == 1)), "rounding"),
    ],
)
def test_another_server_is_judged_from_outside(verify, model, cause):
    with foreign_server(model) as url:
        assert verify(url)["cause"] == cause


def test_a_subject_that_is_not_there_is_bad_input(cli, server, tmp_path):
    for subject in (tmp_path / "absent.onnx", tmp_path, f"{server.url}/v2/models/absent"):
        result = cli("verify", subject)
        assert (result.status, result.err.count("\n")) == (2, 1)
