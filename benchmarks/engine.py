"""What exactness costs in the engine, against the folded float32 graph in plain onnxruntime."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from batchproof.bundle.folder import MODEL
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import open_session
from batchproof.schema.samples import tensor_rows
from benchmarks.networks import LARGE, SMALL, Network, build
from benchmarks.tables import print_table


def median_seconds(works: Sequence[Callable[[], object]], budget: float = 2.0) -> list[float]:
    """Each is timed in short turns, so that a noisy spell falls on all of them alike."""
    turns: list[list[float]] = [[] for _ in works]
    deadline = time.monotonic() + budget
    while time.monotonic() < deadline or len(turns[0]) < 15:
        for work, times in zip(works, turns, strict=True):
            work()
            for _ in range(5):
                began = time.perf_counter()
                work()
                times.append(time.perf_counter() - began)
    return [statistics.median(times) for times in turns]


def compare(network: Network, sizes: Sequence[int]) -> list[list[str]]:
    bundles = [network.export("float32"), network.export("exact")]
    plain = open_session(bundles[0].read(MODEL), optimise=True)
    engines = [Engine(bundle, device="cpu", threads=1) for bundle in bundles]
    lines = []
    for size in sizes:
        rows = tensor_rows(bundles[0].manifest.inputs, size)
        works = [partial(plain.run, None, rows), *(partial(e.run, rows) for e in engines)]
        times = median_seconds(works)
        ratios = [f"{times[2] / other:.1f}" for other in times[:2]]
        lines.append([network.name, str(size), *(f"{1e3 * t:.3g}" for t in times), *ratios])
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet", type=Path, help="the folder that resnet50.py wrote")
    resnet = parser.parse_args().resnet
    with tempfile.TemporaryDirectory() as folder:
        lines = [x for name in (SMALL, LARGE) for x in compare(build(name, Path(folder)), [1, 64])]
        if resnet:
            link = Path(folder, "resnet50.onnx")
            link.write_bytes((resnet / link.name).read_bytes())
            lines += compare(Network("ResNet-50", link, np.empty(0)), [1])
    times = ["plain, ms", "float32, ms", "exact, ms"]
    print_table(["Network", "Rows", *times, "exact / plain", "exact / float32"], lines)
