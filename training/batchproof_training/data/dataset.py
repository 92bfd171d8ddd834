"""A table as the model's `features` and its target, with an account of how it was read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.columns.codec import FEATURES, Codec
from batchproof.columns.names import match_names
from batchproof.errors import BatchproofError, InputError
from batchproof.tables.chunk import Chunk
from batchproof.tables.inputs import name_by_position
from batchproof.tensors import Array
from batchproof_training.data.columns import Reading, read_column
from batchproof_training.data.target import Task, encode_target, find_classes, find_column

FEWEST_ROWS = 5


@dataclass(frozen=True)
class Dataset:
    features: Array
    target: Array
    notices: list[str]
    weights: Array

    def take(self, rows: Array) -> "Dataset":
        return Dataset(self.features[rows], self.target[rows], self.notices, self.weights[rows])


def read_columns(
    chunk: Chunk,
    target: str | int,
    task: Task | None,
    ignore: Sequence[str | int],
    *,
    category: Sequence[str | int] = (),
    number: Sequence[str | int] = (),
    missing: Sequence[str] | None = None,
    weight: str | int | None = None,
) -> tuple[Table, list[Reading]]:
    name = find_column(chunk, target)
    ignored = {find_column(chunk, column) for column in ignore}
    notation = chunk.notation(chunk.columns.keys() - ignored)
    readings = []
    column = name
    try:
        classes = find_classes(name, chunk.columns[name], notation, task)
        for index, (column, cells) in enumerate(chunk.columns.items()):
            if column in ignored:
                readings.append(Reading(column, None, "ignored as asked"))
            elif column != name:
                first = index == 0 and len(chunk.columns) > 2
                readings.append(read_column(column, cells, notation, first=first))
    except InputError as error:
        raise chunk.locate(InputError(error.problem, error.row, column)) from None
    columns = tuple(reading.column for reading in readings if reading.column)
    if not columns:
        reasons = "".join(f" {r.name!r} is left out: {r.detail}." for r in readings[:5])
        raise BatchproofError(f"{chunk.source} has no column to learn {name!r} from.{reasons}")
    return Table(columns, name, classes, tuple(chunk.columns)), readings


def encode(chunk: Chunk, table: Table, weight: str | int | None = None) -> Dataset:
    """The rows that have a target."""
    if not chunk.has_header:
        chunk = name_by_position(chunk, table)
    codec = Codec.trained(table)
    notation = chunk.notation([*codec.names, table.target])
    try:
        features = codec.encode_columns(chunk.columns, notation)[FEATURES]
        (name,) = match_names([table.target], chunk.columns)
    except InputError as error:
        raise chunk.locate(error) from None
    try:
        target = encode_target(chunk.columns[name], table.classes, notation)
    except InputError as error:
        raise chunk.locate(InputError(error.problem, error.row, name)) from None
    known = ~np.isnan(target)
    if not known.any():
        raise BatchproofError(f"No row of {chunk.source} has a value for the target {name!r}.")
    notices = [*chunk.notices]
    if absent := int((~known).sum()):
        rows = "1 row" if absent == 1 else f"{absent:,} rows"
        notices.append(f"Left out {rows} of {chunk.source} with no value for the target {name!r}.")
    return Dataset(features, target, notices, np.ones(len(target))).take(known)


def hold_out(dataset: Dataset, table: Table, rng: np.random.Generator) -> tuple[Dataset, Dataset]:
    """Training and validation parts. Classes keep their shares, and a row each to train on."""
    rows = len(dataset.target)
    if rows < FEWEST_ROWS:
        raise BatchproofError(
            f"Training needs at least {FEWEST_ROWS} rows with a target, not {rows}."
        )
    every = 5 if rows < 2000 else 10
    order = rng.permutation(rows)
    first = np.zeros(rows, bool)
    if table.classes:
        order = order[np.argsort(dataset.target[order], kind="stable")]
        first[np.unique(dataset.target[order], return_index=True)[1]] = True
    candidates = order[~first]
    if not len(candidates):
        raise BatchproofError("Every class has a single row, so none can be held out to validate.")
    held = np.zeros(rows, bool)
    held[candidates[::every]] = True
    return dataset.take(~held), dataset.take(held)
