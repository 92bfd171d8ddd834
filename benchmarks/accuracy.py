"""The trainer's scores on public data, over several seeds and both ways of freezing."""

import argparse
import gzip
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from batchproof.tensors import Array
from batchproof_training import train
from benchmarks.tables import print_table

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def read_idx(folder: Path, part: str) -> tuple[Array, Array]:
    """The images, a row each, and labels of MNIST's `train` or `t10k` part."""
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(len(labels), -1), labels


def split(frame: pd.DataFrame, held: Array, target: str) -> dict[str, Any]:
    """Options for `train`. A held row with the inputs of a training row is not tested."""
    inputs = pd.util.hash_pandas_object(frame.drop(columns=target), index=False)
    unseen = held & ~inputs.isin(inputs[~held])
    return {"data": frame[~held], "test": frame[unseen], "target": target}


def every_fifth(path: Path, target: str, separator: str = ",") -> dict[str, Any]:
    frame = pd.read_csv(path, sep=separator, na_values=" ")
    frame = frame.drop(columns="customerID", errors="ignore")
    return split(frame, np.arange(len(frame)) % 5 == 4, target)


def as_published(*paths: Path) -> dict[str, Any]:
    """A training file and a test file of UCI's. Adult's test labels end in a full stop."""
    data, test = (pd.read_csv(path, header=None, comment="|").add_prefix("x") for path in paths)
    frame = pd.concat([data, test], ignore_index=True)
    frame["y"] = frame.pop(frame.columns[-1]).astype(str).str.strip(" .")
    return split(frame, frame.index >= len(data), "y")


def with_categories(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype({name: "category" for name in frame if frame[name].dtype.kind not in "fiu"})


def lightgbm_score(data: pd.DataFrame, test: pd.DataFrame, target: str) -> float:
    from lightgbm import LGBMClassifier, LGBMRegressor

    x, true = with_categories(pd.concat([data, test]).drop(columns=target)), test[target]
    regression = true.dtype.kind in "fi"
    model = (LGBMRegressor if regression else LGBMClassifier)(verbose=-1, n_jobs=1)
    answers = model.fit(x[: len(data)], data[target]).predict(x[len(data) :])
    return float(
        np.sqrt(np.mean((answers - true) ** 2)) if regression else np.mean(answers == true)
    )


def timed(**options: Any) -> tuple[float, float]:
    """The test score, and the processor's seconds from the table to the written bundle."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        trained = train(out=Path(folder, "model"), **options)
        return (trained.test or trained.validation).value, time.process_time() - began


def tables(data: Path, seeds: int, freezes: tuple[str, ...]) -> None:
    tasks = {
        "Adult": as_published(data / "adult.data", data / "adult.test"),
        "Telco": every_fifth(data / "Telco-Customer-Churn.csv", "Churn"),
        "optdigits": as_published(data / "optdigits.tra", data / "optdigits.tes"),
        "white wine": every_fifth(data / "winequality-white.csv", "quality", ";"),
    }
    lines = []
    for (name, task), freeze in itertools.product(tasks.items(), freezes):
        runs = (timed(**task, seed=seed, freeze=freeze) for seed in range(seeds))
        scores, seconds = zip(*runs, strict=True)
        found = statistics.mean(scores), min(scores), max(scores), lightgbm_score(**task)
        figures = [*(f"{x:.4f}" for x in found), f"{statistics.median(seconds):.0f}"]
        lines.append([name, freeze, f"{len(task['test']):,}", *figures])
    print_table(
        ["Data", "Freeze", "Test rows", "Mean", "Least", "Most", "LightGBM", "Seconds"], lines
    )


def growth(data: Path) -> None:
    adult = pd.read_csv(data / "adult.data", header=None)
    once, tenfold = (timed(data=pd.concat([adult] * times))[1] for times in (1, 10))
    print(f"Adult ten times over takes {tenfold:.0f} s, {tenfold / once:.1f} times as long.\n")


def images(data: Path) -> None:
    lines = []
    for name, folder in (("MNIST", data / "mnist"), ("Fashion-MNIST", FASHION)):
        parts = {"data": read_idx(folder, "train"), "test": read_idx(folder, "t10k")}
        score, seconds = timed(**parts, hidden=(512, 512), epochs=30)
        lines.append([name, f"{score:.4f}", f"{seconds:.0f}"])
    print_table(["Data, with --hidden 512,512 --epochs 30", "Accuracy", "Seconds"], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--all", action="store_true", help="also the other freeze, size and images")
    args = parser.parse_args()
    tables(args.data, args.seeds, ("running", "population") if args.all else ("running",))
    if args.all:
        growth(args.data)
        images(args.data)
