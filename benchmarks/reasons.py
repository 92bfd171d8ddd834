"""Reasons against SHAP's, and what they cost."""

import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import shap
from lightgbm import LGBMClassifier
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

import batchproof
from batchproof.explain import estimate
from batchproof.runtime.session import open_session
from batchproof.tensors import Array
from batchproof_training import train
from benchmarks.tables import print_table

ROWS = 20
MODELS = {
    "LightGBM, 300 trees": LGBMClassifier(n_estimators=300, verbose=-1, n_jobs=1),
    "XGBoost, 300 trees": XGBClassifier(n_estimators=300, n_jobs=1),
    "Random forest, 100 unpruned trees": RandomForestClassifier(random_state=0),
    "Logistic regression": LogisticRegression(),
}
# Pairs of random orders, in the estimate that stands for a network's true values.
JUDGE_PAIRS = 15_000


def explained(
    source: Any,
    rows: pd.DataFrame,
    reference: pd.DataFrame,
    folder: Path,
    explain_class: int | None,
) -> tuple[list[dict[str, Any]], float]:
    """The answers, and the CPU's milliseconds for each."""
    model = batchproof.load(batchproof.export(source, out=folder, reference=reference), threads=1)
    start = time.process_time()
    answers = model.explain(rows, explain_class=explain_class)
    return answers, (time.process_time() - start) * 1e3 / len(rows)


def by_column(answers: list[dict[str, Any]], key: str, columns: Any) -> Array:
    return pd.DataFrame({r["column"]: r[key] for r in a["reasons"]} for a in answers)[
        columns
    ].values


def exact(name: str, folder: Path) -> list[object]:
    x, y = make_classification(5000, 30, n_informative=20, random_state=0)
    frame = pd.DataFrame(x.astype(np.float32)).add_prefix("c")
    fitted, rows = MODELS[name].fit(frame[ROWS:], y[ROWS:]), frame[:ROWS]
    _, one = explained(fitted, rows, frame[-1:], folder, 1)
    answers, hundred = explained(fitted, rows, frame[-100:], folder, 1)
    judge = shap.Explainer(fitted, frame[-100:])
    start = time.process_time()
    truth = judge.shap_values(rows).reshape(*rows.shape, -1)[..., -1]
    theirs = (time.process_time() - start) * 1e3 / ROWS
    gap = np.abs(by_column(answers, "contribution", frame.columns) - truth).max()
    return [name, f"{gap / np.abs(truth).max():.0e}", *(f"{t:.3g}" for t in (one, hundred, theirs))]


def long_estimate(source: Path, row: Array, reference: Array) -> Array:
    """From the network before export, in plain onnxruntime."""
    session, width = open_session(source.read_bytes(), optimise=True), len(row)
    places = np.random.default_rng(0).random((JUDGE_PAIRS, width)).argsort(axis=1)
    places, total = np.concatenate([places, width - 1 - places]), np.zeros(width)
    for part in np.split(places, len(places) // 100):
        kept = part[:, None] < np.arange(width + 1)[:, None]
        mixed = np.where(kept, row, reference[:, None]).reshape(-1, width).astype(np.float32)
        scores = session.run(None, {"features": mixed})[0][:, 1].reshape(len(part), -1)
        total += np.take_along_axis(np.diff(scores), part, axis=1).sum(axis=0)
    return total / len(places)


def estimated(count: int, source: Path, frame: pd.DataFrame, folder: Path) -> list[object]:
    rows, reference = frame[:ROWS], frame[-count:]
    answers, cost = explained(source, rows, reference, folder, None)
    truth = np.array([long_estimate(source, row, reference.values) for row in rows.values])
    truth *= [[1 if answer["prediction"] else -1] for answer in answers]
    with patch.object(estimate, "MOST_ROWS", 0):
        first = by_column(batchproof.load(folder).explain(rows), "contribution", frame.columns)
    ours, errors = (by_column(answers, key, frame.columns) for key in ("contribution", "error"))
    wrong = np.argsort(-ours) != np.argsort(-truth)
    about = pd.DataFrame(answer["explained"] for answer in answers)
    claimed = np.arange(frame.shape[1]) < about.settled.values[:, None]
    return [
        count,
        f"{(about.settled >= 1).sum()}, {(about.settled >= 4).sum()}",
        f"{(wrong & claimed).sum()} of {claimed.sum()}",
        f"{wrong[:, 0].sum()} ({(first.argmax(axis=1) != truth.argmax(axis=1)).sum()})",
        f"{(np.abs(ours - truth) <= 2 * errors).mean():.0%}",
        f"{about.orders.median():.0f}",
        f"{cost:.0f}",
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print_table(
            ["Model", "Largest difference", "1 row, ms", "100 rows, ms", "SHAP, 100 rows, ms"],
            [exact(name, folder / "exact") for name in MODELS],
        )
        data = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
        train(data[ROWS:], target="target", out=folder / "network")
        source, frame = folder / "network/1/source.onnx", data.drop(columns="target")
        print_table(
            [
                "Reference rows",
                "Rows with 1, 4 settled",
                "Settled and misplaced",
                "Top reason wrong (after one round)",
                "Within 2 errors",
                "Median orders",
                "ms",
            ],
            [estimated(count, source, frame, folder / "estimated") for count in (1, 100)],
        )
