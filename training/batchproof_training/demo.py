"""`batchproof demo`: the whole path on real data, beside the network that breaks the promise."""

import csv
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import onnx

from batchproof.audit.record import KEY_VARIABLE
from batchproof.audit.replay import replay
from batchproof.audit.report import replay_lines
from batchproof.bundle.folder import SOURCE, open_bundle
from batchproof.bundle.summary import export_lines, score_lines
from batchproof.runtime.session import open_session
from batchproof.schema.table_input import FEATURES
from batchproof.serving import launch
from batchproof.tensors import Array, changed_rows
from batchproof.terminal import aligned, say
from batchproof_training.trainer import Trained, train

NAME = "breast-cancer"
_SHOWN_ROW = 13

_NEXT = """
With a table of your own:
  batchproof train your.csv --target COLUMN --out models/yours
  batchproof serve models
and open http://127.0.0.1:8000. Or bring a model: batchproof export your.onnx --out models/yours"""


def breast_cancer() -> dict[str, Array]:
    """The Wisconsin diagnostic table (Wolberg, Mangasarian, Street and Street; CC BY 4.0)."""
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    names = [name.replace(" ", "_") for name in data.feature_names]
    columns = dict(zip(names, data.data.T, strict=True))
    return columns | {"diagnosis": data.target_names[data.target]}


def write_iris(path: str) -> None:
    """Fisher's irises, as the file that the README trains on."""
    from sklearn.datasets import load_iris

    data = load_iris()
    names = [name.removesuffix(" (cm)").replace(" ", "_") for name in data.feature_names]
    rows = zip(*data.data.T.tolist(), data.target_names[data.target], strict=True)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([[*names, "species"], *rows])


def train_example(models: Path) -> Trained:
    data, out = breast_cancer(), models / NAME
    return train(data, target="diagnosis", positive="malignant", out=out, hidden=(64, 64))


def in_training_mode(source: onnx.ModelProto) -> onnx.ModelProto:
    """The same network with its batch norms left to use each batch's own statistics."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    for node in model.graph.node:
        if node.op_type == "BatchNormalization":
            node.attribute.append(onnx.helper.make_attribute("training_mode", 1))
            node.output.extend([f"{node.name}_mean", f"{node.name}_variance"])
    return model


def run_demo() -> bool:
    """Whether the served answers kept their bits."""
    columns = [cells for name, cells in breast_cancer().items() if name != "diagnosis"]
    rows = np.column_stack(columns)
    rng = np.random.default_rng(0)
    cuts = np.sort(rng.choice(np.arange(2, len(rows) - 1, 2), 40, replace=False))
    groups = np.split(rng.permutation(len(rows)), cuts)
    singles = np.split(np.arange(len(rows)), len(rows))

    with tempfile.TemporaryDirectory() as folder:
        models, log = Path(folder, "models"), Path(folder, "decisions")
        say(f"Training with batch norm on the {len(rows)} tumours of the Wisconsin data.")
        bundle = open_bundle(train_example(models).path)
        say(*score_lines(bundle.stats()), *export_lines(bundle.manifest, bundle.stats()), "")
        served = _served_answers(models, log, rows, singles, groups)
        replayed = replay(log, models, device="cpu")
        unfrozen = _training_mode_answers(bundle.path / SOURCE, rows, singles, groups)

    table = [
        ("", "Rows that changed", "One row's risk alone", "and in a group"),
        _table_row("batchproof", *served),
        _table_row("training-mode batch norm", *unfrozen),
    ]
    say("", *aligned(table))
    say("", "The server kept a decision log. With the server gone, `batchproof replay` says:")
    say(*(f"  {line}" for line in replay_lines(replayed)), *_NEXT.split("\n"))
    return _changed(*served) == 0 and replayed.different == 0 and replayed.same == 2 * len(rows)


def _served_answers(
    models: Path, log: Path, rows: Array, singles: list[Array], groups: list[Array]
) -> tuple[Array, Array]:
    """Each row's probabilities when it is sent alone, and when it is sent in a group."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name == KEY_VARIABLE or not name.startswith("BATCHPROOF_")
    }
    with (
        launch(models, f"--decision-log={log}", env=env) as server,
        httpx.Client(trust_env=False) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        say(f"Serving at {server.url} on {server.events('model loaded')[0]['device']}.")
        say(f"Sending each row alone, then all of them in {len(groups)} random groups.")
        url = f"{server.url}/v1/models/{NAME}:predict"

        def send(batch: Array) -> list[list[float]]:
            response = client.post(url, json={"instances": rows[batch].tolist()})
            answers = response.raise_for_status().json()["predictions"]
            return [list(answer["probabilities"].values()) for answer in answers]

        alone, grouped = list(map(send, singles)), list(pool.map(send, groups))
    return _in_order(singles, alone), _in_order(groups, grouped)


def _training_mode_answers(
    source: Path, rows: Array, singles: list[Array], groups: list[Array]
) -> tuple[Array, Array]:
    """The same, from the network whose batch norms were not frozen."""
    session = open_session(in_training_mode(onnx.load(source)).SerializeToString())

    def run(batch: Array) -> Any:
        return session.run(None, {FEATURES: rows[batch].astype(np.float32)})[0]

    return _in_order(singles, list(map(run, singles))), _in_order(groups, list(map(run, groups)))


def _changed(alone: Array, grouped: Array) -> int:
    return int(changed_rows({"p": alone}, {"p": grouped}).sum())


def _table_row(name: str, alone: Array, grouped: Array) -> tuple[str, str, str, str]:
    changed = f"{_changed(alone, grouped)} of {len(alone)}"
    return name, changed, f"{alone[_SHOWN_ROW, 1]:.9g}", f"{grouped[_SHOWN_ROW, 1]:.9g}"


def _in_order(batches: list[Array], answers: list[Any]) -> Array:
    return np.concatenate(answers).astype(np.float32)[np.argsort(np.concatenate(batches))]
