"""Models that take a table. Its columns fill the inputs in order, each input's row flattened."""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import starmap
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.manifest import Column, Table, TensorSpec, text_inputs
from batchproof.bundle.stats import ColumnStats
from batchproof.errors import InputError, brief
from batchproof.schema.answers import OUT_OF_RANGE, Answer
from batchproof.schema.base import Schema, check_column_lengths, check_row_counts
from batchproof.schema.cells import Reader, cells_of, read_column, reader
from batchproof.schema.columns import Columns
from batchproof.schema.names import match_names
from batchproof.schema.nested import LISTS, flatten, is_nested
from batchproof.schema.samples import fit_to_columns, tensor_rows
from batchproof.schema.values import PLAIN, Cells, ColumnarCells, Notation
from batchproof.tensors import Array, Tensors

# A trained model's only input.
FEATURES = "features"

_NUMBERS = {int, float}
_Rows = list[tuple[float, ...]]


class TableInput(Schema):
    """A row is a mapping by column name, or a sequence in the model's order."""

    def __init__(
        self, inputs: Sequence[TensorSpec], table: Table, stats: Sequence[ColumnStats] = ()
    ) -> None:
        super().__init__(inputs)
        self.table, self._stats = table, stats
        self.columns = Columns(inputs, table, stats)
        self.names = self.columns.names if table.named else []
        self.text_inputs = text_inputs(inputs, table)

    @staticmethod
    def trained(table: Table, stats: Sequence[ColumnStats] = ()) -> "TableInput":
        return TableInput([TensorSpec(FEATURES, "float32", (len(table.columns),))], table, stats)

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        if (numbers := self._plain_numbers(rows)) is not None:
            return {self.inputs[0].name: self.inputs[0].rows_from(numbers)}
        packed: list[bytes] = []
        try:
            for row in rows:
                packed.append(self._pack(self._cells(row)))
        except InputError as error:
            raise InputError(error.problem, len(packed), error.column) from None
        if len(self.inputs) == 1:
            return {self.inputs[0].name: self.inputs[0].rows_from(b"".join(packed))}
        records = np.frombuffer(b"".join(packed), self._record)
        return {spec.name: records[spec.name].copy() for spec in self.inputs}

    def encode_columns(
        self, columns: Mapping[Any, Cells], notation: Notation = PLAIN, *, trimmed: bool = False
    ) -> Tensors:
        if not self.reads_by_position(columns):
            keys = match_names(self.columns.names, columns)
        elif len(keys := list(columns)) != self.width:
            raise InputError(
                f"The model takes {self.width} values a row, and there are {len(keys)} columns."
            )
        check_column_lengths([columns[key] for key in keys])
        own = ({key: columns[key] for key in keys[self.columns.span(s)]} for s in self.inputs)
        return {
            spec.name: self._gather(spec, cells, notation, trimmed)
            for spec, cells in zip(self.inputs, own, strict=True)
        }

    def encode_array(self, rows: Array) -> Tensors:
        if rows.shape[1:] != (self.width,):
            return self.encode_rows(list(rows))
        return self.encode_columns(dict(zip(self.columns.names, rows.T, strict=True)))

    def check(self, inputs: Tensors) -> Tensors:
        check_row_counts(inputs)
        return self.columns.check(inputs)

    def doubts(self, inputs: Tensors) -> dict[int, Answer]:
        found: dict[int, Answer] = {}
        for row, name in self.columns.unseen(inputs):
            found.setdefault(row, {}).setdefault("unseen", []).append(name)
        for row, name in self.columns.out_of_range(inputs):
            found.setdefault(row, {}).setdefault(OUT_OF_RANGE, []).append(name)
        return found

    def decode(self, inputs: Tensors) -> list[dict[str, Any]]:
        values = (self.columns.values(inputs, index) for index in range(self.width))
        cells = map(cells_of, self.table.columns, values)
        return [dict(zip(self.columns.names, row, strict=True)) for row in zip(*cells, strict=True)]

    def generate(self, count: int, seed: int = 0) -> Tensors:
        return fit_to_columns(
            tensor_rows(self.inputs, count, seed), self.columns, self._stats, seed
        )

    def _plain_numbers(self, rows: Sequence[Any]) -> bytes | None:
        """All the rows in one step, if they are finite numbers for one float32 input."""
        usual = self._only_numbers and [spec.dtype for spec in self.inputs] == ["float32"]
        if not (usual and self.width > 1 and {dict, list}.issuperset(map(type, rows))):
            return None
        try:
            cells = [self._pick(row) if type(row) is dict else row for row in rows]
            packed = b"".join(starmap(self._struct.pack, msgspec.convert(cells, _Rows)))
        except (KeyError, msgspec.ValidationError, OverflowError, struct.error):
            return None
        return packed if np.isfinite(np.frombuffer(packed, "<f4")).all() else None

    def _cells(self, row: Any) -> Sequence[Any] | Array:
        """A row's values in the columns' order."""
        if type(row) is dict or isinstance(row, Mapping):
            try:
                cells = self._pick(row)
                return cells if self.width > 1 else [cells]
            except KeyError:
                return self._cells_by_other_names(row)
        if not isinstance(row, LISTS):
            raise InputError(f"Expected an object with a value for each column, got {brief(row)}.")
        if len(row) != self.width:
            raise InputError(f"Expected {self.width} values, got {len(row)}.")
        return row

    def _cells_by_other_names(self, row: Mapping[Any, Any]) -> list[Any]:
        return [row[key] for key in match_names(self.names, row)]

    def _pack(self, cells: Sequence[Any] | Array) -> bytes:
        if self._only_numbers and _NUMBERS.issuperset(map(type, cells)):
            try:
                # Numbers need no reading, unless one is infinite or does not fit its type.
                if math.isfinite(sum(cells)):
                    return self._struct.pack(*cells)
            except (OverflowError, struct.error):
                pass
        numbers: list[float] = []
        try:
            for index, (read, cell) in enumerate(zip(self._readers, cells, strict=True)):
                numbers.append(
                    read(self._unwrapped(cell, index) if isinstance(cell, LISTS) else cell)
                )
        except InputError as error:
            raise InputError(error.problem, None, self.columns.names[len(numbers)]) from None
        return self._struct.pack(*numbers)

    def _unwrapped(self, cell: Any, index: int) -> Any:
        return cell

    def _gather(
        self, spec: TensorSpec, columns: Mapping[Any, Cells], notation: Notation, trimmed: bool
    ) -> Array:
        """One input, from a column for each of its values."""
        if len(columns) != spec.size:
            raise InputError(f"Each row of {spec.name!r} has the shape {list(spec.shape)}.")
        tensor = np.empty((len(next(iter(columns.values()))), spec.size), spec.dtype)
        for position, (key, cells) in enumerate(columns.items()):
            index = self.columns.span(spec).start + position
            column, read = self.table.columns[index], self._readers[index]
            if trimmed and column.categories and self.table.imported:
                read = reader(column, spec.dtype, imported=True, trimmed=True)
            try:
                tensor[:, position] = _convert(cells, column, spec.dtype, read, notation)
            except InputError as error:
                name = column.name if self.names else str(key)
                raise InputError(error.problem, error.row, name) from None
        return tensor.reshape(-1, *spec.shape)

    @cached_property
    def _readers(self) -> list[Reader]:
        return [
            reader(column, spec.dtype, imported=self.table.imported)
            for column, (spec, _) in zip(self.table.columns, self.columns.positions, strict=True)
        ]

    @cached_property
    def _only_numbers(self) -> bool:
        kinds = {column.kind for column in self.table.columns}
        return kinds <= {"number", "code"} and all(spec.dtype != "bool" for spec in self.inputs)

    @cached_property
    def _pick(self) -> "itemgetter[Any]":
        return itemgetter(*self.columns.names)

    @cached_property
    def _record(self) -> np.dtype[Any]:
        return np.dtype([(spec.name, spec.dtype, spec.shape) for spec in self.inputs])

    @cached_property
    def _struct(self) -> struct.Struct:
        wide = {"int64": "q", "uint64": "Q"}  # numpy's letter for these means 32 bits to `struct`.
        codes = (f"{s.size}{wide.get(s.dtype, np.dtype(s.dtype).char)}" for s in self.inputs)
        return struct.Struct(f"<{''.join(codes)}")


class ImportedTableInput(TableInput):
    """It also takes each input whole under its own name, as its source does, and may lack names."""

    def encode_columns(
        self, columns: Mapping[Any, Cells], notation: Notation = PLAIN, *, trimmed: bool = False
    ) -> Tensors:
        if not self.names:
            check_column_lengths(list(columns.values()))
        if not (keys := self._input_keys(columns)):
            return super().encode_columns(columns, notation, trimmed=trimmed)
        return {
            spec.name: self.encode_tensor(columns[key], spec)
            if is_nested(columns[key])
            else self._gather(spec, {key: columns[key]}, notation, trimmed)
            for spec, key in zip(self.inputs, keys, strict=True)
        }

    def encode_array(self, rows: Array) -> Tensors:
        if len(self.inputs) > 1 or rows.dtype.kind == "O":
            return super().encode_array(rows)
        return {self.inputs[0].name: self.encode_tensor(rows, self.inputs[0])}

    def encode_tensor(self, rows: Any, spec: TensorSpec) -> Array:
        if spec.name not in self.text_inputs:
            return super().encode_tensor(rows, spec)
        if not isinstance(rows, LISTS) or (isinstance(rows, np.ndarray) and not rows.ndim):
            raise InputError(f"{spec.name!r} takes rows of text, not {brief(rows)}.")
        return self.encode_flat(flatten(rows, spec), spec)

    def encode_flat(self, values: list[Any], spec: TensorSpec) -> Array:
        if spec.name not in self.text_inputs:
            return super().encode_flat(values, spec)
        columns = {c.name: values[i :: spec.size] for i, c in enumerate(self.columns.of(spec))}
        return self._gather(spec, columns, PLAIN, trimmed=False)

    def reads_by_position(self, columns: Mapping[Any, Cells]) -> bool:
        if self._input_keys(columns):
            return False
        if self.names:  # pandas numbers the columns of a frame that has no names.
            return list(columns) == list(range(self.width))
        return len(columns) < self.width or not all(name in columns for name in self.columns.names)

    def with_text(self, inputs: Tensors) -> Tensors:
        """An unseen text comes back as another."""
        texts = {}
        for spec in (spec for spec in self.inputs if spec.name in self.text_inputs):
            indices, parts = inputs[spec.name].reshape(-1, spec.size).T, []
            for column, values in zip(self.columns.of(spec), indices, strict=True):
                unseen = max(column.categories, key=len, default="") + " (unseen)"
                parts.append(np.array([*column.categories, unseen], object)[values])
            texts[spec.name] = np.stack(parts, axis=1).reshape(-1, *spec.shape)
        return inputs | texts

    def _input_keys(self, columns: Mapping[Any, Cells]) -> list[Any]:
        """The key of each input, if the columns are whole inputs."""
        if len(self.inputs) == len(columns) == 1 and is_nested(*columns.values()):
            return list(columns)
        if not self.has_every_input(columns):
            return []
        nested = any(is_nested(columns[spec.name]) for spec in self.inputs)
        by_name = self.names and all(name in columns for name in self.names)
        whole = nested or (self.width == len(self.inputs) and not by_name)
        return [spec.name for spec in self.inputs] if whole else []

    def _cells(self, row: Any) -> Sequence[Any] | Array:
        flat = isinstance(row, LISTS) and not is_nested(row)
        return super()._cells(row) if flat or isinstance(row, Mapping) else self._by_input(row)

    def _cells_by_other_names(self, row: Mapping[Any, Any]) -> list[Any]:
        if self.names and not self.has_every_input(row):
            return super()._cells_by_other_names(row)
        return self._by_input(row)

    def _by_input(self, row: Any) -> list[Any]:
        parts = [(self._part(row, spec), spec) for spec in self.inputs]
        return [c for part, s in parts for c in ([part] if s.size == 1 else flatten([part], s))]

    def _unwrapped(self, cell: Any, index: int) -> Any:
        """An input of one value may come whole, as in {"radius": [13.0]}."""
        spec, _ = self.columns.positions[index]
        return flatten([cell], spec)[0] if spec.size == 1 else cell


def _convert(cells: Cells, column: Column, dtype: str, read: Reader, notation: Notation) -> Array:
    convert = partial(read_column, column=column, dtype=dtype, read=read, notation=notation)
    if not isinstance(cells, ColumnarCells):
        return convert(cells)
    if column.kind in ("number", "code") and np.dtype(dtype).kind == "f":
        return cells.numbers(convert, notation, dtype)
    return cells.each_distinct(convert)
