"""Start-up, memory, overload, the cost of drift, and a soak. Linux only: it reads /proc."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
from batchproof.serving import Server, launch
from batchproof.tensors import take
from batchproof_service.models.drift.monitor import Monitor
from benchmarks.formats import BINARY_TENSOR, NAMED
from benchmarks.load import drive
from benchmarks.networks import LARGE, READY, SMALL, Network, build
from benchmarks.tables import print_table

Lines = Iterator[tuple[str, str]]
_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"


def megabytes(status: str, field: str) -> int:
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 // 10**6


def resident(server: Server) -> int:
    return megabytes(Path(f"/proc/{server.process.pid}/status").read_text(), "VmRSS")


def command(*arguments: object) -> tuple[float, int]:
    """The seconds and peak megabytes of one batchproof command."""
    script = f"{_PEAK}; from batchproof.cli import main; raise SystemExit(main())"
    began = time.monotonic()
    status = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)])
    return time.monotonic() - began, megabytes(status.decode(), "VmHWM")


def starting(models: Path) -> Lines:
    yield (
        "`batchproof --help`",
        f"{statistics.median(command('--help')[0] for _ in range(5)):.2f} s",
    )
    seconds = []
    for _ in range(5):
        began = time.monotonic()
        with launch(models) as server:
            seconds.append(time.monotonic() - began)
            size = resident(server)
    yield "One worker, from start to ready", f"{statistics.median(seconds):.2f} s, {size} MB"


def drift(network: Network) -> Lines:
    """The monitor takes on a fixed amount each second, however heavy the traffic."""
    bundle, rows = open_bundle(READY), take({"features": network.rows}, slice(25))
    monitor, outputs = Monitor(bundle), Engine(bundle, device="cpu", threads=1).run(rows)
    began = time.process_time()
    for _ in range(20):
        for _ in range(1000):
            monitor.observe(rows, outputs)
        monitor.digest()
    yield "Drift at 25,000 rows a second", f"{(time.process_time() - began) / 20:.1%} of a core"


def soak(network: Network, models: Path, seconds: int) -> Lines:
    with launch(models) as server:
        sizes, failed, sent = [], 0, 0.0
        for _ in range(10):
            result = drive(
                server.url, network, NAMED, rows=1, connections=64, seconds=seconds // 10
            )
            sizes.append(resident(server))
            failed, sent = failed + result.failed, sent + result.rate * (seconds // 10)
    figures = f"{min(sizes)} to {max(sizes)} MB; {failed} of {sent:,.0f} requests failed"
    yield f"A soak of {seconds} s at 64 connections", figures


def overload(network: Network) -> Lines:
    """Ten times as many rows in flight as the queue holds."""
    models = network.export("exact").path.parents[1]
    with launch(models, "--max-queue-rows=4096") as server, ThreadPoolExecutor() as pool:
        case = {"rows": 64, "connections": 640, "seconds": 20}
        load, sizes = pool.submit(drive, server.url, network, BINARY_TENSOR, **case), []
        while not load.done():
            sizes.append(resident(server))
            time.sleep(1)
    result, steady = load.result(), sizes[5:-1]
    refused = result.failed / (result.rate * case["seconds"])
    figures = f"{min(steady)} to {max(steady)} MB; the slowest answer {result.slowest / 1000:.1f} s"
    yield f"{LARGE} at ten times its queue", f"{figures}; {refused:.0%} refused"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--soak-seconds", type=int, default=600)
    parser.add_argument("--resnet", type=Path, help="the folder that resnet50.py wrote")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small = build(SMALL, folder)
        models = small.export("exact").path.parents[1]
        lines = [
            *starting(models),
            *drift(small),
            *overload(build(LARGE, folder)),
        ]
        if args.resnet:
            seconds, peak = command("export", args.resnet / "resnet50.onnx", "--out", folder / "r")
            lines.append(("`export` of ResNet-50", f"{seconds:.0f} s, {peak} MB at its peak"))
        print_table(["Measure", "Result"], lines)
        print_table(["Measure", "Result"], soak(small, models, args.soak_seconds))
