"""`predict` on a million rows, against a pandas and onnxruntime script. Linux only."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet

from batchproof import load
from batchproof.bundle.folder import SOURCE, open_bundle
from batchproof_training.demo import breast_cancer
from benchmarks.networks import READY
from benchmarks.tables import print_table

# The peer runs the float32 source model, optimised, and checks nothing.
SCRIPT = """
import sys, onnxruntime, pandas
model, data, out, *names = sys.argv[1:]
parquet = data.endswith(".parquet")
frame = pandas.read_parquet(data) if parquet else pandas.read_csv(data)
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
(scores,) = session.run(None, {"features": frame[names].to_numpy("float32")})
answers = pandas.DataFrame(scores, columns=["a", "b"])
answers.insert(0, "prediction", answers.columns[scores.argmax(axis=1)])
answers.to_parquet(out) if parquet else answers.to_csv(out, index=False)
"""
PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
PREDICT = "from batchproof.cli import main; raise SystemExit(main())"


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure(script: str, *arguments: object) -> Cost:
    began, before = time.monotonic(), os.times()
    command = [sys.executable, "-c", PEAK + script, *map(str, arguments)]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    kilobytes = int(status.partition("VmHWM:")[2].split()[0])
    return Cost(time.monotonic() - began, cpu, kilobytes * 1024 / 1e6)


def make_rows(names: list[str], count: int) -> pd.DataFrame:
    """The demo's rows with noise, since repeated values would flatter a reader that caches."""
    rng, rows = np.random.default_rng(0), pd.DataFrame(breast_cancer())[names].to_numpy()
    noisy = rows[rng.integers(len(rows), size=count)] * rng.normal(1, 0.02, (count, len(names)))
    return pd.DataFrame(noisy.round(4), columns=names)


def compare(data: Path, names: list[str], rounds: int) -> tuple[list[Cost], list[Cost]]:
    ours, theirs = [], []
    for _ in range(rounds):
        theirs.append(measure(SCRIPT, READY / SOURCE, data, data.with_stem("theirs"), *names))
        ours.append(measure(PREDICT, "predict", READY, data, "--out", data.with_stem("ours")))
    return ours, theirs


def check_bits(rows: pd.DataFrame, out: Path) -> None:
    """Against rows given one by one, which is how the service reads them."""
    read = pyarrow.csv.read_csv if out.suffix == ".csv" else pyarrow.parquet.read_table
    scored = read(out).to_pandas()
    answers = load(READY).predict(rows[::97].to_dict("records"))
    expected = [[answer["prediction"], *answer["probabilities"].values()] for answer in answers]
    assert scored[::97].to_numpy().tolist() == expected


def summary(costs: list[Cost]) -> list[str]:
    wall, cpu, megabytes = map(statistics.median, zip(*costs, strict=True))
    return [f"{wall:.1f}", f"{cpu:.1f}", f"{megabytes:,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    names = [column.name for column in open_bundle(READY).manifest.table.columns]
    rows, lines = make_rows(names, args.rows), []
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.csv.write_csv(pyarrow.table(rows), f"{folder}/rows.csv")
        rows.to_parquet(f"{folder}/rows.parquet")
        for data in (Path(folder, "rows.csv"), Path(folder, "rows.parquet")):
            ours, theirs = compare(data, names, args.rounds)
            check_bits(rows, data.with_stem("ours"))
            ratios = [a.wall / b.wall for a, b in zip(ours, theirs, strict=True)]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            lines.append([data.suffix, "`predict`", *summary(ours), ratio])
            lines.append([data.suffix, "script", *summary(theirs), ""])
    print_table(["File", "Scored by", "Seconds", "CPU seconds", "Peak MB", "Ratio"], lines)
