"""Rows of named columns to a trained model's `features`, and its output to answers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from operator import itemgetter
from struct import Struct
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Column, Table
from batchproof.columns.values import (
    PLAIN,
    Cells,
    Notation,
    convert_each,
    name_key,
    to_category,
    to_number,
    to_numbers,
)
from batchproof.errors import InputError, brief
from batchproof.tensors import Array, Tensors

FEATURES = "features"
PROBABILITIES = "probabilities"
VALUE = "value"

# The index of a category that training never saw. It matches no one-hot column.
UNSEEN = -1.0

_NUMBERS = {int, float}


class TableCodec:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.names = [column.name for column in table.columns]
        self.category_positions = [i for i, c in enumerate(table.columns) if c.kind == "category"]
        self._readers = [_reader(column) for column in table.columns]
        self._pick = itemgetter(*self.names)
        self._pack = Struct(f"<{len(self.names)}f").pack
        self._class_names = [str(label) for label in table.classes]

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        """Encode rows that are mappings by column name, or sequences in the model's order."""
        packed: list[bytes] = []
        try:
            for row in rows:
                packed.append(self._encode_row(row))
        except InputError as error:
            raise InputError(error.problem, len(packed), error.column) from None
        return {FEATURES: np.frombuffer(b"".join(packed), "<f4").reshape(-1, len(self.names))}

    def encode_columns(self, columns: Mapping[Any, Cells], notation: Notation = PLAIN) -> Tensors:
        """Encode whole columns, found by name."""
        picked = [columns[key] for key in match_names(self.names, columns)]
        if len({len(cells) for cells in picked}) > 1:
            raise InputError("The columns have different lengths.")
        features = np.empty((len(picked[0]), len(picked)), np.float32)
        for index, (column, cells) in enumerate(zip(self.table.columns, picked, strict=True)):
            try:
                if column.kind == "number":
                    features[:, index] = to_numbers(cells, notation)
                else:
                    read = partial(self._readers[index], notation=notation)
                    features[:, index] = convert_each(cells, read)
            except InputError as error:
                raise InputError(error.problem, error.row, column.name) from None
        return {FEATURES: features}

    def unseen(self, inputs: Tensors) -> list[tuple[int, str]]:
        """The row and column of every category that training never saw."""
        if not self.category_positions:
            return []
        rows, places = (inputs[FEATURES][:, self.category_positions] == UNSEEN).nonzero()
        names = (self.names[self.category_positions[place]] for place in places)
        return list(zip(rows.tolist(), names, strict=True))

    def answers(self, inputs: Tensors, outputs: Tensors) -> list[dict[str, Any]]:
        answers: list[dict[str, Any]]
        if classes := self.table.classes:
            answers = [
                {
                    "prediction": classes[row.index(max(row))],
                    PROBABILITIES: dict(zip(self._class_names, row, strict=True)),
                }
                for row in outputs[PROBABILITIES].tolist()
            ]
        else:
            answers = [{"prediction": value} for (value,) in outputs[VALUE].tolist()]
        for row, name in self.unseen(inputs):
            answers[row].setdefault("unseen", []).append(name)
        return answers

    def _encode_row(self, row: Any) -> bytes:
        cells = self._cells(row)
        if not self.category_positions and _NUMBERS.issuperset(map(type, cells)):
            try:
                # Numbers need no reading, unless one is infinite or too large for `pack`.
                if math.isfinite(sum(cells)):
                    return self._pack(*cells)
            except OverflowError:
                pass
        numbers: list[float] = []
        try:
            for read, cell in zip(self._readers, cells, strict=True):
                numbers.append(read(cell))
        except InputError as error:
            raise InputError(error.problem, None, self.names[len(numbers)]) from None
        return self._pack(*numbers)

    def _cells(self, row: Any) -> Sequence[Any] | Array:
        if type(row) is dict or isinstance(row, Mapping):
            try:
                cells = self._pick(row)
            except KeyError:
                return [row[key] for key in match_names(self.names, row)]
            return cells if len(self.names) > 1 else [cells]
        if not isinstance(row, list | tuple | np.ndarray):
            raise InputError(f"Expected an object with a value for each column, got {brief(row)}.")
        if len(row) != len(self.names):
            raise InputError(f"Expected {len(self.names)} values, got {len(row)}.")
        return row


def match_names(wanted: Sequence[str], given: Iterable[Any]) -> list[Any]:
    """For each wanted column, the given name that means it."""
    exact = set(given)
    taken = exact.intersection(wanted)  # If the model has both `x` and `X`, one is not the other.
    by_key = {name_key(name): name for name in given if name not in taken}
    found = [name if name in exact else by_key.get(name_key(name)) for name in wanted]
    absent = [name for name, match in zip(wanted, found, strict=True) if match is None]
    if absent:
        spare = [str(name)[:100] for name in exact - set(found)][:200]
        close = get_close_matches(absent[0], spare, n=1)
        hint = f" Is it {brief(close[0])}?" if close else ""
        others = (
            f", and {len(absent) - 1} more of the model's columns are too" if absent[1:] else ""
        )
        raise InputError(f"This column is absent{others}.{hint}", None, absent[0])
    return found


def _reader(column: Column) -> Callable[..., float]:
    if column.kind == "number":
        return to_number
    indices = {name.casefold(): float(index) for index, name in enumerate(column.categories)}
    as_spelled = {name: indices[name.casefold()] for name in column.categories}

    def read(value: object, notation: Notation = PLAIN) -> float:
        if type(value) is str and notation == PLAIN and value in as_spelled:
            return as_spelled[value]
        category = to_category(value, notation)
        return math.nan if category is None else indices.get(category.casefold(), UNSEEN)

    return read
