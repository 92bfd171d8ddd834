"""On a GPU: whether exact bits equal the CPU's, what plain onnxruntime does, and the times."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime as ort

from batchproof import BatchproofError
from batchproof.bundle.folder import MODEL, Bundle
from batchproof.runtime.devices import choose_card
from batchproof.runtime.engine import Engine
from batchproof.runtime.rounding import OPERATIONS, misrounded
from batchproof.runtime.session import run_session
from batchproof.tensors import Tensors, changed_rows, join, split
from benchmarks.engine import median_seconds
from benchmarks.float64 import widened
from benchmarks.networks import LARGE, SMALL, build
from benchmarks.tables import print_table


def check(device: str, folder: Path, budget: float) -> bool:
    card, _ = choose_card(device)
    wrong = misrounded(card)
    print(f"Of {len(OPERATIONS)} hard operations, {len(wrong)} round otherwise on {device}.")
    if wrong:
        print(*wrong, sep="\n")
        return False
    provider = (
        "CPUExecutionProvider" if card is None else ("CUDAExecutionProvider", {"device_id": card})
    )
    bits, times, kept = [], [], True
    for network in (build(name, folder) for name in (SMALL, LARGE)):
        bundles = {name: network.export(name) for name in ("float32", "exact")}
        rows = {"features": network.rows[[n % len(network.rows) for n in range(1024)]]}
        plain = bundles["float32"].read(MODEL)
        sessions = [
            ort.InferenceSession(plain, providers=[p]) for p in (provider, "CPUExecutionProvider")
        ]
        runs = {"plain onnxruntime": [partial(run_session, session) for session in sessions]}
        for name, bundle in bundles.items():
            engines = [Engine(bundle, device=where) for where in (device, "cpu")]
            runs[name] = [engine.run for engine in engines]
            sys.stdout.writelines(f"{network.name}, {name}: {note}\n" for note in engines[0].notes)

        for name, (here, on_cpu) in runs.items():
            others = join([here(row) for row in split(rows, 1)]), on_cpu(rows)
            by_batch, by_machine = (int(changed_rows(here(rows), x).sum()) for x in others)
            bits.append([network.name, name, by_batch, by_machine])
            kept &= not (name in bundles and by_batch) and not (name == "exact" and by_machine)
        inside = float64_changes(bundles["exact"], rows, device)
        bits.append([network.name, "exact, every float64 value", *inside])
        kept &= not any(inside)
        for size in (1, 64, 1024):
            batch = next(split(rows, size))
            seconds = median_seconds([partial(here, batch) for here, _ in runs.values()], budget)
            ratio = f"{seconds[-1] / seconds[0]:.2f}"
            times.append([network.name, size, *(f"{1e3 * s:.3g}" for s in seconds), ratio])

    print(f"onnxruntime {ort.__version__} on {device}. Of 1,024 rows, those whose bits differ:\n")
    print_table(["Network", "Run by", "Alone against batched", "From the CPU"], bits)
    print_table(
        ["Network", "Rows", "plain, ms", "float32, ms", "exact, ms", "exact / plain"], times
    )
    return kept


def float64_changes(bundle: Bundle, rows: Tensors, device: str) -> tuple[int, int]:
    """How many rows get another float64 value anywhere in the graph: alone, and on the CPU."""
    wide = widened(bundle)
    here, on_cpu = (Engine(wide, device=where).run for where in (device, "cpu"))
    by_batch = by_machine = 0
    for part in split(rows, wide.manifest.run_rows):
        together = here(part)
        by_batch += int(changed_rows(together, join([here(row) for row in split(part, 1)])).sum())
        by_machine += int(changed_rows(together, on_cpu(part)).sum())
    return by_batch, by_machine


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timing")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            sys.exit(None if check(args.device, Path(folder), args.seconds) else "A promise broke.")
        except BatchproofError as error:
            sys.exit(f"error: {error}")
