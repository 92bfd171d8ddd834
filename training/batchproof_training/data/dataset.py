"""A table as the model's `features` and its target, with an account of how it was read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Label, Table
from batchproof.errors import BatchproofError, InputError, brief
from batchproof.options.training import Task
from batchproof.schema import TableInput
from batchproof.schema.names import match_names
from batchproof.schema.table_input import FEATURES
from batchproof.schema.values import (
    Cells,
    Notation,
    convert_each,
    name_key,
    to_category,
    to_numbers,
)
from batchproof.tables.chunk import Chunk
from batchproof.tables.inputs import name_by_position
from batchproof.tensors import Array
from batchproof_training.data.guesses import Kind, Reading, read_column
from batchproof_training.data.raw_column import RawColumn
from batchproof_training.data.target import (
    encode_target,
    find_classes,
    find_column,
    target_notices,
)

_KINDS: dict[str, Kind] = {"category": "category", "number": "number"}
_WHY_NOT_A_FEATURE = {
    "ignore": "ignored as asked",
    "weight": "the rows' weights",
    "group": "the rows' groups",
}


@dataclass(frozen=True)
class Dataset:
    features: Array
    target: Array
    notices: list[str]
    weights: Array
    groups: Array  # a name or None for each row

    def take(self, rows: Array) -> "Dataset":
        return Dataset(
            self.features[rows],
            self.target[rows],
            self.notices,
            self.weights[rows],
            self.groups[rows],
        )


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
    group: str | int | None = None,
) -> tuple[Table, list[Reading]]:
    """How to read each column. `category` and `number` overrule what the file or a guess says."""
    target = find_column(chunk, target)
    markers = None if missing is None else tuple(missing)
    roles = _roles(
        chunk,
        target,
        ignore=ignore,
        category=category,
        number=number,
        weight=() if weight is None else [weight],
        group=() if group is None else [group],
    )
    left_out = {name: "the table's index" for name in chunk.index_notices(()) if name not in roles}
    for name, role in roles.items():
        if role in _WHY_NOT_A_FEATURE:
            left_out[name] = _WHY_NOT_A_FEATURE[role]
    notation = chunk.notation(name for name in chunk.columns if roles.get(name) != "ignore")

    readings = []
    classes: tuple[Label, ...] = ()
    for index, (name, cells) in enumerate(chunk.columns.items()):
        raw = RawColumn(name, cells, notation, markers)
        asked, declared = _KINDS.get(roles.get(name, "")), chunk.declared.get(name)
        with chunk.locating_errors(name):
            if name == target:
                if task is None and asked == "number":
                    task = "regression"
                classes = find_classes(raw, task, codes=(asked or declared) == "category")
            elif name in left_out:
                readings.append(Reading(name, None, left_out[name]))
            else:
                first = index == 0 and len(chunk.columns) > 2
                readings.append(read_column(raw, asked, declared, first=first))
    columns = tuple(reading.column for reading in readings if reading.column)
    if not columns:
        reasons = "".join(f" {r.name!r} is left out: {r.detail}." for r in readings[:5])
        fix = " --category or --number keeps a column." if readings else ""
        raise BatchproofError(
            f"{chunk.source} has no column to learn {target!r} from.{reasons}{fix}"
        )
    return Table(columns, target, classes, tuple(chunk.columns), missing=markers), readings


def encode(
    chunk: Chunk, table: Table, weight: str | int | None = None, group: str | int | None = None
) -> Dataset:
    """The rows that have a target. A label that is not among the classes is -1."""
    if not chunk.has_header:
        chunk = name_by_position(chunk, table)
    schema = TableInput.trained(table)
    weight_column = _extra_column(chunk, table, weight)
    group_column = _extra_column(chunk, table, group)
    notation = chunk.notation([*schema.names, table.target, weight_column or table.target])
    with chunk.locating_errors():
        features = schema.check(schema.encode_columns(chunk.columns, notation))[FEATURES]
        (name,) = match_names([table.target], chunk.columns)
    given = RawColumn(name, chunk.columns[name], notation, table.missing)
    with chunk.locating_errors(name):
        target = encode_target(given, table.classes)
    notices = [*chunk.notices, *target_notices(given, target, table.classes, chunk.source)]
    known, weights = ~np.isnan(target), np.ones(len(target))
    if weight_column is not None:
        with chunk.locating_errors(weight_column):
            weights = _read_weights(chunk.columns[weight_column], notation, known)
    elif weight is not None:
        notices.append(f"{chunk.source} has no column of weights, so its rows count equally.")
    groups = np.full(len(target), None)
    if group_column is not None:
        with chunk.locating_errors(group_column):
            groups[:] = convert_each(chunk.columns[group_column], _group_name)
    elif group is not None:
        notices.append(f"{chunk.source} has no column of groups, so it may share some unnoticed.")
    return Dataset(features, target, notices, weights, groups).take(known)


def _group_name(cell: object) -> str | None:
    name = to_category(cell)
    return name and name.casefold()


def _roles(chunk: Chunk, target: str, **options: Sequence[str | int]) -> dict[str, str]:
    """The option that names each column."""
    roles: dict[str, str] = {}
    for option, wanted in options.items():
        for column in (find_column(chunk, one) for one in wanted):
            # Weights and groups are left out anyway, so to ignore them too is no contradiction.
            other = roles.get(column, option)
            if other != option and not (other == "ignore" and option in _WHY_NOT_A_FEATURE):
                raise BatchproofError(
                    f"{column!r} is given to both --{other} and --{option}. Choose one."
                )
            roles[column] = option
    if (role := roles.get(target)) in ("weight", "group"):
        raise BatchproofError(f"{target!r} is the target, so it cannot be the {role} too.")
    return roles


def _extra_column(chunk: Chunk, table: Table, wanted: str | int | None) -> str | None:
    """A position counts in the training file, since a test file may have other columns."""
    if wanted is None:
        return None
    by_key = {name_key(name): name for name in chunk.columns}
    if name_key(wanted) not in by_key:
        with suppress(ValueError, IndexError):
            wanted = table.layout[int(wanted)]
    return str(wanted) if wanted in chunk.columns else by_key.get(name_key(wanted))


def _read_weights(cells: Cells, notation: Notation, used: Array) -> Array:
    """A weight for every row. Only those of the `used` rows need to be there."""
    weights = to_numbers(cells, notation)
    if (bad := used & ~(weights >= 0)).any():
        row = int(bad.argmax())
        given = "missing" if np.isnan(weights[row]) else brief(weights[row].item())
        raise InputError(f"The weight is {given}. A weight is a number, 0 or more.", row)
    if not weights[used].any():
        raise InputError("Every weight is 0, so no row would count.")
    return weights
