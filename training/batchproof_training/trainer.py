"""A table in, a bundle out."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import onnx

from batchproof.bundle import folder
from batchproof.bundle.manifest import Arithmetic, Table
from batchproof.bundle.stats import Input, Score, Stats
from batchproof.columns.codec import FEATURES
from batchproof.columns.statistics import column_stats
from batchproof.errors import BatchproofError
from batchproof.tables.chunk import Chunk
from batchproof.tensors import Array
from batchproof_training.data.dataset import Dataset, encode, hold_out, read_columns
from batchproof_training.data.sources import as_chunk, content_hash
from batchproof_training.data.target import Task
from batchproof_training.export.conversion import convert
from batchproof_training.export.draft import Draft
from batchproof_training.export.prepare.origin import file_input, record_origin
from batchproof_training.export.publish import publish
from batchproof_training.fit.features import learn_features
from batchproof_training.fit.loop import Epoch, Examples, Fitted, Freeze, fit
from batchproof_training.fit.losses import cross_entropy, squared_error
from batchproof_training.fit.network import Norm
from batchproof_training.fit.source import describe, source_model
from batchproof_training.graph.evaluate import run_graph
from batchproof_training.graph.portable import average, deviation
from batchproof_training.progress import Progress
from batchproof_training.report.page import render_report
from batchproof_training.scores import score

HIDDEN = (256, 256)
_MOST_WEIGHTS = 100_000_000


@dataclass(frozen=True)
class Trained:
    """Where the new version is, and how it scored: on the held-out rows, and on `test` if given."""

    path: Path
    validation: Score
    test: Score | None


def train(
    data: Any,
    *,
    target: str | int = -1,
    out: str | os.PathLike[str],
    task: Task | None = None,
    norm: Norm = "batch",
    hidden: Sequence[int] = HIDDEN,
    ignore: Sequence[str | int] = (),
    seed: int = 0,
    arithmetic: Arithmetic = "exact",
    freeze: Freeze = "running",
    epochs: int | None = None,
    test: Any = None,
    verbose: bool = False,
) -> Trained:
    """Train on a table, and write the model as the next version under `out`.

    `data` and `test` are each a path, a DataFrame, or a pair of arrays `(x, y)`. `target` is a
    column's name or position. The other options are those of `batchproof train`.
    """
    _check_options(task, norm, arithmetic, freeze, hidden, seed, epochs)
    folder.check_destination(Path(out))
    progress = Progress(verbose)
    chunk = as_chunk(data, [str(target)])
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    table, readings = read_columns(chunk, target, task, ignore)
    dataset, tested, inputs = encode(chunk, table), None, [_input("data", data, chunk)]
    if test is not None:
        chunk = as_chunk(test, table.layout)
        tested = encode(chunk, table)
        inputs.append(_input("test", test, chunk))
    del chunk
    options = {
        "target": target,
        "task": task,
        "norm": norm,
        "hidden": hidden,
        "ignore": ignore,
        "seed": seed,
        "arithmetic": arithmetic,
        "freeze": freeze,
        "epochs": epochs,
    }
    origin = record_origin("train", inputs, options)
    notices = [*dataset.notices, *(tested.notices if tested else ())]
    progress.show_table(table, readings, len(dataset.target), notices, guessed=task is None)

    rng = np.random.default_rng(seed)
    training, validation = hold_out(dataset, table, rng)
    with progress.epochs() as on_epoch:
        model, fitted = _fit(
            table, training, validation, hidden, norm, freeze, epochs, rng, on_epoch
        )
    stats = Stats(len(training.target), column_stats(table, training.features), origin=origin)
    describe(model, table, stats)
    draft = convert(model, arithmetic=arithmetic, rows={FEATURES: validation.features})

    parts = {"validation": validation, **({"test": tested} if tested else {})}
    predicted = {name: _predict(draft, part.features) for name, part in parts.items()}
    scores = tuple(
        score(name, predicted[name], part.target, training.target, classify=bool(table.classes))
        for name, part in parts.items()
    )
    draft.stats = msgspec.structs.replace(draft.stats, scores=scores)
    report = render_report(
        draft, fitted, readings, notices, predicted["validation"], validation.target
    )
    files = {folder.SOURCE: model.SerializeToString(), folder.REPORT: report.encode()}
    written = publish(draft, Path(out), files)
    return Trained(written.path, scores[0], scores[1] if tested else None)


def _input(role: str, given: Any, chunk: Chunk) -> Input:
    if isinstance(given, str | os.PathLike) and Path(given).is_file():
        return file_input(role, Path(given), len(chunk))
    return Input(role, None, content_hash(chunk), len(chunk))


def _fit(
    table: Table,
    training: Dataset,
    validation: Dataset,
    hidden: Sequence[int],
    norm: Norm,
    freeze: Freeze,
    epochs: int | None,
    rng: np.random.Generator,
    on_epoch: Callable[[Epoch], object],
) -> tuple[onnx.ModelProto, Fitted]:
    features = learn_features(table, training.features)
    mean, spread = float(average(training.target)), deviation(training.target) or 1.0

    def examples(part: Dataset) -> Examples:
        y = (
            part.target.astype(int)
            if table.classes
            else ((part.target - mean) / spread).astype(np.float32)
        )
        return Examples(features.apply(part.features), y)

    seen = examples(training)
    widths = [seen.x.shape[1], *hidden, len(table.classes) or 1]
    if sum(a * b for a, b in pairwise(widths)) > _MOST_WEIGHTS:
        raise BatchproofError(f"Layers of {widths} have over {_MOST_WEIGHTS:,} weights, the limit.")
    loss = cross_entropy if table.classes else squared_error
    fitted = fit(
        seen,
        examples(validation),
        widths,
        loss,
        norm=norm,
        freeze=freeze,
        epochs=epochs,
        rng=rng,
        on_epoch=on_epoch,
    )
    return source_model(fitted, features, table, (mean, spread)), fitted


def _predict(draft: Draft, features: Array) -> Array:
    """Class indices or values, from the graph that will be served."""
    (output,) = run_graph(draft.served, {FEATURES: features}, run_rows=1024).values()
    return output.argmax(axis=1) if output.shape[1] > 1 else output[:, 0].astype(np.float64)


def _check_options(
    task: Task | None,
    norm: Norm,
    arithmetic: Arithmetic,
    freeze: Freeze,
    hidden: Sequence[int],
    seed: int,
    epochs: int | None,
) -> None:
    for name, value, choices in [
        ("task", task or "regression", Task),
        ("norm", norm, Norm),
        ("arithmetic", arithmetic, Arithmetic),
        ("freeze", freeze, Freeze),
    ]:
        if value not in get_args(choices):
            raise BatchproofError(f"The {name} is {' or '.join(get_args(choices))}, not {value!r}.")
    if not hidden or min(hidden) < 1:
        raise BatchproofError("There is at least one hidden layer, of at least one unit.")
    if seed < 0 or (epochs is not None and epochs < 1):
        raise BatchproofError("The seed is at least 0, and the number of epochs at least 1.")
