"""Running a model over a labelled file, by the path that `predict` takes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.errors import BatchproofError, InputError
from batchproof.schema import TableInput
from batchproof.schema.categories import category_name, spelling_matters
from batchproof.schema.values import convert_each
from batchproof.scorer import Scorer
from batchproof.tables.chunk import Chunk
from batchproof.tables.inputs import read_inputs
from batchproof.tensors import Array, Tensors, join, take
from batchproof_training.data.raw_column import RawColumn
from batchproof_training.data.target import find_column


@dataclass(frozen=True, kw_only=True)
class Labelled:
    """A file, and where its truth is."""

    path: Path
    target: str
    weight: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Scored:
    """The rows of a file that have a target."""

    outputs: Tensors
    targets: Array  # labels as text, or numbers
    weights: Array
    notices: list[str]


def run_over(
    scorer: Scorer, data: Labelled, progress: Callable[[int], object], *, classify: bool
) -> Scored:
    outputs, targets, weights, rows = [], [], [], 0
    unseen: Counter[str] = Counter()
    for chunk, inputs in read_inputs(data.path, scorer.schema, encoding=data.encoding):
        target, weight, known = read_truth(chunk, data, scorer, classify=classify)
        with chunk.locating_errors():
            answered = scorer.run(scorer.schema.check(inputs))
        outputs.append(take(answered, known))
        targets.append(target[known])
        weights.append(weight[known])
        unseen.update(column for row, column in unseen_cells(scorer, inputs) if known[row])
        rows += len(chunk)
        notices = list(chunk.notices)  # The last chunk has them all.
        progress(len(chunk))

    scored = Scored(join(outputs), np.concatenate(targets), np.concatenate(weights), notices)
    if not len(scored.targets):
        raise BatchproofError(f"No row of {data.path.name} has a value for {data.target!r}.")
    if not scored.weights.any():
        raise BatchproofError(f"Every weight in {data.weight!r} is 0, so no row counts.")
    if absent := rows - len(scored.targets):
        notices.append(f"Left out {absent:,} of the rows, with no value for {data.target!r}.")
    notices += unseen_notices(scorer, unseen)
    return scored


def read_truth(
    chunk: Chunk, data: Labelled, scorer: Scorer, *, classify: bool
) -> tuple[Array, Array, Array]:
    """Each row's target and weight, and whether it has a target."""
    table = scorer.manifest.table or Table((), "", (), ())
    target, known = _target(chunk, find_column(chunk, data.target), table, classify)
    if data.weight is None:
        return target, np.ones(len(chunk)), known
    return target, _weights(chunk, find_column(chunk, data.weight), known), known


def unseen_cells(scorer: Scorer, inputs: Tensors) -> list[tuple[int, str]]:
    return scorer.schema.columns.unseen(inputs) if isinstance(scorer.schema, TableInput) else []


def unseen_notices(scorer: Scorer, counts: Counter[str]) -> list[str]:
    model = f"{scorer.bundle.name} version {scorer.bundle.version}"
    return [
        f"Column {column!r}: {count:,} of the rows had a category that {model} has not seen."
        for column, count in counts.most_common()
    ]


def _target(chunk: Chunk, name: str, table: Table, classify: bool) -> tuple[Array, Array]:
    """The column, and which of its rows have a value."""
    given = RawColumn(name, chunk.columns[name], chunk.notation([name]), table.missing)
    with chunk.locating_errors(name):
        if not classify:
            values = given.numbers().astype(np.float64)
            return values, ~np.isnan(values)
        verbatim = spelling_matters(map(str, table.classes))
        read = partial(
            category_name, notation=given.notation, markers=given.markers, verbatim=verbatim
        )
        texts = convert_each(given.cells, read)
    return np.array(texts, object), np.array([text is not None for text in texts], bool)


def _weights(chunk: Chunk, name: str, known: Array) -> Array:
    with chunk.locating_errors(name):
        weights = RawColumn(name, chunk.columns[name], chunk.notation([name])).numbers()
        if (wrong := np.flatnonzero(known & ~(weights >= 0))).size:
            raise InputError("A weight is a number, 0 or more.", int(wrong[0]))
    return weights.astype(np.float64)
