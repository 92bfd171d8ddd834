"""What exactness costs in the engine, against the folded float32 graph in plain onnxruntime."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from batchproof.bundle.folder import MODEL
from batchproof.compiler.export import export_model
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import open_session
from batchproof.schema.samples import tensor_rows
from benchmarks.networks import LARGE, SMALL, build
from benchmarks.tables import print_table

PRECISIONS = ["full", "int16", "int8"]


def median_seconds(
    works: Sequence[Callable[[], object]],
    budget: float = 2.0,
    clock: Callable[[], float] = time.perf_counter,
    repeats: int = 5,
) -> list[float]:
    """Each is timed in short turns, so that a noisy spell falls on all of them alike."""
    turns: list[list[float]] = [[] for _ in works]
    deadline = time.monotonic() + budget
    while time.monotonic() < deadline or len(turns[0]) < 3 * repeats + 2:
        for work, times in zip(works, turns, strict=True):
            work()
            for _ in range(repeats):
                began = clock()
                work()
                times.append(clock() - began)
    return [statistics.median(times) for times in turns]


def costs(works: Sequence[Callable[[], object]]) -> list[str]:
    """The first one's milliseconds on this thread, and the others' ratios to that."""
    plain, *others = median_seconds(works, clock=time.thread_time, repeats=2)
    return [f"{1e3 * plain:.3g}", *(f"{other / plain:.2f}" for other in others)]


def compare(name: str, source: Path, out: Path, sizes: Sequence[int]) -> list[list[str]]:
    kinds = [{"arithmetic": "float32"}, *({"precision": x} for x in PRECISIONS)]
    bundles = [export_model(source, out / name, **options)[0] for options in kinds]
    errors = (f"{b.manifest.precision} {b.manifest.error:.1e}" for b in bundles[1:])
    print(f"{name}, error against float64:", ", ".join(errors))
    plain = open_session(bundles[0].read(MODEL), optimise=True)
    engines = [Engine(bundle, device="cpu", threads=1) for bundle in bundles]
    lines = []
    for size in sizes:
        rows = tensor_rows(bundles[0].manifest.inputs, size)
        works = [partial(plain.run, None, rows), *(partial(e.run, rows) for e in engines)]
        lines.append([name, str(size), *costs(works)])
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet", type=Path, help="the folder that resnet50.py wrote")
    resnet, lines = parser.parse_args().resnet, []
    with tempfile.TemporaryDirectory() as folder:
        for name in (SMALL, LARGE):
            lines += compare(name, build(name, Path(folder)).source, Path(folder, "out"), [1, 256])
        if resnet:
            lines += compare("ResNet-50", resnet / "resnet50.onnx", Path(folder), [1])
    print_table(["Network", "Rows", "plain, ms", "float32", *PRECISIONS], lines)
