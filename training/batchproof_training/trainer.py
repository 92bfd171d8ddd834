"""A table in, a bundle out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from batchproof.bundle import folder
from batchproof.bundle.manifest import Arithmetic, Table
from batchproof.bundle.stats import Input, Score, Stats
from batchproof.compiler.draft import Draft
from batchproof.compiler.ir.evaluate import run_graph
from batchproof.compiler.origin import file_input, record_origin
from batchproof.compiler.pipeline import convert
from batchproof.compiler.publish import pack, publish
from batchproof.errors import BatchproofError
from batchproof.schema.codec import FEATURES
from batchproof.schema.statistics import column_stats
from batchproof.tables.chunk import Chunk
from batchproof.tensors import Array
from batchproof_training.data.dataset import Dataset, encode, read_columns
from batchproof_training.data.sources import as_chunk, content_hash
from batchproof_training.data.target import Task
from batchproof_training.fit.network import Norm
from batchproof_training.fit.recipe import Freeze
from batchproof_training.fit.source import describe
from batchproof_training.learning import learn
from batchproof_training.progress import Progress
from batchproof_training.report.page import render_report
from batchproof_training.scores import score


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
    hidden: Sequence[int] | None = None,
    ignore: Sequence[str | int] = (),
    seed: int = 0,
    arithmetic: Arithmetic = "exact",
    freeze: Freeze = "running",
    epochs: int | None = None,
    test: Any = None,
    category: Sequence[str | int] = (),
    number: Sequence[str | int] = (),
    missing: Sequence[str] | None = None,
    weight: str | None = None,
    threshold: float | None = None,
    encoding: str | None = None,
    verbose: bool = False,
) -> Trained:
    """Train on a table, and write the model as the next version under `out`.

    `data` and `test` are each a path, a DataFrame, or a pair of arrays `(x, y)`. `target` is a
    column's name or position. The other options are those of `batchproof train`.
    """
    _check_options(task, norm, arithmetic, freeze, hidden, seed, epochs)
    folder.check_destination(Path(out))
    progress = Progress(verbose)
    ignore, category, number = map(_listed, (ignore, category, number))
    missing = None if missing is None else _listed(missing)
    chunk = as_chunk(data, [str(target)], encoding=encoding)
    table, readings = read_columns(
        chunk,
        target,
        task,
        ignore,
        category=category,
        number=number,
        missing=missing,
        weight=weight,
    )
    dataset, tested, inputs = encode(chunk, table, weight), None, [_input("data", data, chunk)]
    table = _with_threshold(table, dataset, threshold)
    if test is not None:
        chunk = as_chunk(test, table.layout, encoding=encoding)
        tested = encode(chunk, table, weight)
        inputs.append(_input("test", test, chunk))
    del chunk
    shape: dict[str, Any] = {"hidden": hidden, "norm": norm, "freeze": freeze, "epochs": epochs}
    reading = {"category": category, "number": number, "missing": missing, "encoding": encoding}
    asked = {"target": target, "task": task, "ignore": ignore, "weight": weight, "seed": seed}
    options = asked | reading | shape | {"threshold": threshold, "arithmetic": arithmetic}
    origin = record_origin("train", inputs, options)
    notices = [*dataset.notices, *(tested.notices if tested else ())]
    progress.show_table(table, readings, len(dataset.target), notices, guessed=task is None)

    with progress.epochs() as on_epoch:
        learned = learn(table, dataset, shape, seed, on_epoch)
    trained_on, held = dataset.take(learned.trained_rows), dataset.take(learned.held_rows)
    stats = Stats(len(trained_on.target), column_stats(table, trained_on.features), origin=origin)
    describe(learned.model, table, stats)
    draft = convert(learned.model, arithmetic=arithmetic, rows={FEATURES: held.features})

    # The served ensemble has seen every row, so its members answer for the rows held out.
    answers = learned.probabilities if learned.fitted.members > 1 else _run(draft, held)
    parts = [
        ("validation", answers, held),
        *([("test", _run(draft, tested), tested)] if tested else []),
    ]
    scores = tuple(
        score(name, outputs, part.target, part.weights, trained_on.target, table)
        for name, outputs, part in parts
    )
    draft.stats = msgspec.structs.replace(draft.stats, scores=scores)
    report = render_report(
        draft, learned.fitted, readings, notices, answers, held.target, held.weights,
        name=Path(out).absolute().name, version=folder.survey(Path(out)).last_number + 1,
    )  # fmt: skip
    files = {folder.SOURCE: learned.model.SerializeToString(), folder.REPORT: report.encode()}
    written = publish(pack(draft, files), Path(out))
    return Trained(written.path, scores[0], scores[1] if tested else None)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) else list(given)


def _with_threshold(table: Table, dataset: Dataset, threshold: float | None) -> Table:
    if threshold is None:
        return table
    if len(table.classes) != 2 or not 0 < threshold < 1:
        raise BatchproofError(
            f"A threshold is a probability between 0 and 1, for a target with two classes. This is "
            f"{threshold}, and {table.target!r} has {len(table.classes) or 'no'} classes."
        )
    rarer = int(2 * np.count_nonzero(dataset.target) <= len(dataset.target))
    return msgspec.structs.replace(table, threshold=(rarer, float(threshold)))


def _input(role: str, given: Any, chunk: Chunk) -> Input:
    if isinstance(given, str | os.PathLike) and Path(given).exists():
        return file_input(role, Path(given), len(chunk))
    return Input(role, None, content_hash(chunk), len(chunk))


def _run(draft: Draft, part: Dataset) -> Array:
    """Probabilities or values, from the graph that will be served."""
    return run_graph(draft.served, {FEATURES: part.features}, run_rows=1024)[draft.outputs[0].name]


def _check_options(
    task: Task | None,
    norm: Norm,
    arithmetic: Arithmetic,
    freeze: Freeze,
    hidden: Sequence[int] | None,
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
    if hidden is not None and min(hidden, default=0) < 1:
        raise BatchproofError("There is at least one hidden layer, of at least one unit.")
    if seed < 0 or (epochs is not None and epochs < 1):
        raise BatchproofError("The seed is at least 0, and the number of epochs at least 1.")
