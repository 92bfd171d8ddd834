"""MiniLM: the cost of an exact run, and texts a second against sentence-transformers.

    python -m benchmarks.text HUB_FOLDER --peer PYTHON

The folder is the one that tests/hub/fetch.py writes, and PYTHON has sentence-transformers.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

import batchproof
from batchproof.runtime.session import open_session, usable_cores
from batchproof.serving import launch
from benchmarks.tables import print_table

SENTENCE = "the loan was repaid early but a new card never came and nobody answered my call"
PEER = """
import json, sys, time
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
texts = json.load(sys.stdin)
model.encode(texts[:64])
began = time.perf_counter()
model.encode(texts)
print(len(texts) / (time.perf_counter() - began))
"""


def run_times(source: Path, bundle: Path, threads: int) -> list[list[str]]:
    plain = open_session(source.read_bytes(), threads=threads, optimise=True)
    exact, rows = batchproof.load(bundle, device="cpu", threads=threads), []
    for tokens in (16, 128):
        ids = np.random.default_rng(0).integers(1000, 9000, (1, tokens))
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        turns = [[_time(plain.run, None, inputs), _time(exact.run, inputs)] for _ in range(21)]
        theirs, ours = np.median(turns, axis=0) * 1000
        rows.append(
            [str(threads), str(tokens), f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.1f}"]
        )
    return rows


def served_rate(bundle: Path, texts: list[str]) -> float:
    flags = "--device=cpu", f"--threads={usable_cores()}"
    with launch(bundle, *flags) as server, ThreadPoolExecutor(64) as pool:

        def client(share: list[str]) -> None:
            connection = HTTPConnection(server.url.removeprefix("http://"))
            for text in share:
                connection.request(
                    "POST", "/v1/models/m:predict", json.dumps({"instances": [text]})
                )
                assert b"predictions" in connection.getresponse().read()
            connection.close()

        return len(texts) / _time(list, pool.map(client, (texts[n::64] for n in range(64))))


def _time(function, *arguments) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hub", type=Path)
    parser.add_argument("--peer", required=True, metavar="PYTHON")
    args = parser.parse_args()
    source, rng = args.hub / "minilm/model/model.onnx", np.random.default_rng(0)
    texts = [
        " ".join(rng.choice(SENTENCE.split(), int(4 * 32 ** rng.random()))) for _ in range(384)
    ]
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "m")
        export = [sys.executable, "-m", "batchproof", "export", source, "--out", bundle]
        export += [
            "--tokenizer",
            source.with_name("tokenizer.json"),
            "--pooling=mean",
            "--normalize",
        ]
        seconds = _time(subprocess.check_call, export)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        size = sum(file.stat().st_size for file in bundle.glob("1/*")) / source.stat().st_size
        print(f"Export: {seconds:.0f} s, {peak:.0f} MB, {size:.2f} times the source's size")
        times = [row for n in {1, usable_cores()} for row in run_times(source, bundle, n)]
        print_table(["Threads", "Tokens", "plain, ms", "exact, ms", "Ratio"], times)
        theirs = float(
            subprocess.check_output([args.peer, "-c", PEER], input=json.dumps(texts).encode())
        )
        ours = served_rate(bundle, texts)
        print(f"Texts a second: {ours:.0f} served, {theirs:.0f} by encode, {ours / theirs:.2f}")
