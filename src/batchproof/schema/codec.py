"""Rows, in every form that users send, to a model's input tensors.

A table's columns fill the inputs in order. An imported model also takes each input whole, under
its own name, and one that has no table takes its rows in no other way. A model with an open
length has no table, and with a tokenizer it also takes texts.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Column, Length, Table, TensorSpec, text_inputs
from batchproof.errors import InputError, brief
from batchproof.schema.cells import Reader, read_column, reader
from batchproof.schema.names import match_names, place_names
from batchproof.schema.nested import flatten, from_flat, to_tensor
from batchproof.schema.texts import Tokenizer
from batchproof.schema.values import PLAIN, Cells, ColumnarCells, Notation
from batchproof.tensors import Array, Tensors

# A trained model's only input.
FEATURES = "features"

_NUMBERS = {int, float}
_LISTS = (list, tuple, np.ndarray)


class Codec:
    def __init__(
        self,
        inputs: Sequence[TensorSpec],
        table: Table | None,
        length: Length | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.inputs, self.table, self.length, self.tokenizer = inputs, table, length, tokenizer
        self.imported = table is None or table.imported
        self.named = table is not None and table.named
        self.starts = dict(
            zip(
                (s.name for s in inputs),
                accumulate((s.size for s in inputs), initial=0),
                strict=False,
            )
        )
        self.width = sum(spec.size for spec in inputs)
        self.text_inputs = text_inputs(inputs, table)

    @classmethod
    def trained(cls, table: Table) -> "Codec":
        return cls([TensorSpec(FEATURES, "float32", (len(table.columns),))], table)

    @cached_property
    def columns(self) -> Sequence[Column]:
        if self.table:
            return self.table.columns
        return [Column(name, "number", missing=False) for name in place_names(self.inputs)]

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def places(self) -> list[tuple[TensorSpec, int]]:
        """For each column, its input and its place in that input's flattened row."""
        return [(spec, place) for spec in self.inputs for place in range(spec.size)]

    def columns_of(self, spec: TensorSpec) -> Sequence[Column]:
        return self.columns[self.starts[spec.name] : self.starts[spec.name] + spec.size]

    def values(self, inputs: Tensors, index: int) -> Array:
        """One column's values."""
        spec, place = self.places[index]
        return inputs[spec.name].reshape(-1, spec.size)[:, place]

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        """Encode rows that are mappings by name, or sequences in the model's order."""
        if self.tokenizer and not (rows and isinstance(rows[0], Mapping) and self._has(rows[0])):
            return self.tokenizer.encode_rows(rows)
        if self.table is None:
            return {
                spec.name: to_tensor([self._part(row, spec, i) for i, row in enumerate(rows)], spec)
                for spec in self.inputs
            }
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
        """Encode whole columns. Each holds one value of every row, or all of one input's."""
        if len({len(cells) for cells in columns.values()}) > 1 and not self.named:
            raise InputError("The columns have different lengths.")
        if self.length:
            return self._encode_open(columns)
        if keys := self._input_keys(columns):
            return {
                spec.name: self.encode_tensor(columns[key], spec)
                if _is_nested(columns[key])
                else self._gather(spec, {key: columns[key]}, notation, trimmed)
                for spec, key in zip(self.inputs, keys, strict=True)
            }
        if not self.reads_by_position(columns):
            keys = match_names(self.names, columns)
        elif len(keys := list(columns)) != self.width:
            raise InputError(
                f"The model takes {self.width} values a row, and there are {len(keys)} columns."
            )
        if len({len(columns[key]) for key in keys}) > 1:
            raise InputError("The columns have different lengths.")
        return {
            spec.name: self._gather(
                spec,
                {key: columns[key] for key in keys[self.starts[spec.name] :][: spec.size]},
                notation,
                trimmed,
            )
            for spec in self.inputs
        }

    def reads_by_position(self, columns: Mapping[Any, Cells]) -> bool:
        if not self.imported or self.length or self._input_keys(columns):
            return False
        if self.named:  # pandas numbers the columns of a frame that has no names.
            return list(columns) == list(range(self.width))
        return len(columns) < self.width or not all(name in columns for name in self.names)

    def encode_tensor(self, rows: Any, spec: TensorSpec) -> Array:
        """One whole input, from an array or a list of rows."""
        if spec.name not in self.text_inputs:
            return to_tensor(rows, spec)
        if not isinstance(rows, _LISTS) or (isinstance(rows, np.ndarray) and not rows.ndim):
            raise InputError(f"{spec.name!r} takes rows of text, not {brief(rows)}.")
        return self.encode_flat(flatten(rows, spec), spec)

    def encode_flat(self, values: list[Any], spec: TensorSpec) -> Array:
        """One whole input, from all its rows' values in one list."""
        if spec.name not in self.text_inputs:
            return from_flat(values, spec)
        columns = {c.name: values[i :: spec.size] for i, c in enumerate(self.columns_of(spec))}
        return self._gather(spec, columns, PLAIN, trimmed=False)

    def with_text(self, inputs: Tensors) -> Tensors:
        """The inputs as the source model takes them. An unseen text comes back as another."""
        texts = {}
        for spec in (spec for spec in self.inputs if spec.name in self.text_inputs):
            indices, parts = inputs[spec.name].reshape(-1, spec.size).T, []
            for column, values in zip(self.columns_of(spec), indices, strict=True):
                unseen = max(column.categories, key=len, default="") + " (unseen)"
                parts.append(np.array([*column.categories, unseen], object)[values])
            texts[spec.name] = np.stack(parts, axis=1).reshape(-1, *spec.shape)
        return inputs | texts

    def _has(self, given: Mapping[Any, Any]) -> bool:
        """Whether something is given under the name of every input."""
        return all(spec.name in given for spec in self.inputs)

    def _encode_open(self, columns: Mapping[Any, Cells]) -> Tensors:
        """Rows of an open length cannot be spread over columns, so each cell holds a whole one."""
        if self._has(columns):
            return {spec.name: to_tensor(columns[spec.name], spec) for spec in self.inputs}
        if self.tokenizer:
            return self.tokenizer.encode_columns(columns)
        if len(self.inputs) == len(columns) == 1:
            return self.encode_rows(list(*columns.values()))
        names = ", ".join(repr(spec.name) for spec in self.inputs)
        raise InputError(f"Expected a column for each input, with a list in each cell: {names}.")

    def _input_keys(self, columns: Mapping[Any, Cells]) -> list[Any]:
        """The key of each input, if the columns are whole inputs."""
        if not self.imported:
            return []
        if len(self.inputs) == len(columns) == 1 and _is_nested(*columns.values()):
            return list(columns)
        if not self._has(columns):
            return []
        nested = any(_is_nested(columns[spec.name]) for spec in self.inputs)
        by_name = self.named and all(name in columns for name in self.names)
        whole = nested or (self.width == len(self.inputs) and not by_name)
        return [spec.name for spec in self.inputs] if whole else []

    def _gather(
        self, spec: TensorSpec, columns: Mapping[Any, Cells], notation: Notation, trimmed: bool
    ) -> Array:
        """One input, from a column for each of its values."""
        if len(columns) != spec.size:
            raise InputError(f"Each row of {spec.name!r} has the shape {list(spec.shape)}.")
        tensor = np.empty((len(next(iter(columns.values()))), spec.size), spec.dtype)
        for place, (key, cells) in enumerate(columns.items()):
            index = self.starts[spec.name] + place
            column, read = self.columns[index], self._readers[index]
            if trimmed and column.kind == "text":
                read = reader(column, spec.dtype, imported=True, trimmed=True)
            try:
                tensor[:, place] = self._convert(cells, column, spec.dtype, read, notation)
            except InputError as error:
                name = column.name if self.named else str(key)
                raise InputError(error.problem, error.row, name) from None
        return tensor.reshape(-1, *spec.shape)

    def _convert(
        self, cells: Cells, column: Column, dtype: str, read: Reader, notation: Notation
    ) -> Array:
        convert = partial(read_column, column=column, dtype=dtype, read=read, notation=notation)
        if not isinstance(cells, ColumnarCells):
            return convert(cells)
        if column.kind in ("number", "code") and np.dtype(dtype).kind == "f":
            return cells.numbers(convert, notation, dtype)
        return cells.each_distinct(convert)

    def _cells(self, row: Any) -> Sequence[Any] | Array:
        """A row's values in the columns' order."""
        if type(row) is dict or isinstance(row, Mapping):
            try:
                cells = self._pick(row)
                return cells if self.width > 1 else [cells]
            except KeyError:
                if self.named and not (self.imported and all(name in row for name in self.starts)):
                    return [row[key] for key in match_names(self.names, row)]
        elif isinstance(row, _LISTS) and not (self.imported and _is_nested(row)):
            if len(row) != self.width:
                raise InputError(f"Expected {self.width} values, got {len(row)}.")
            return row
        elif not self.imported:
            raise InputError(f"Expected an object with a value for each column, got {brief(row)}.")
        parts = [(self._part(row, spec), spec) for spec in self.inputs]
        return [c for part, s in parts for c in ([part] if s.size == 1 else flatten([part], s))]

    def _part(self, row: Any, spec: TensorSpec, index: int | None = None) -> Any:
        """One input's share of a row. A model with a single input takes it bare."""
        if isinstance(row, Mapping) and spec.name in row:
            return row[spec.name]
        if isinstance(row, Mapping) or len(self.inputs) > 1:
            names = ", ".join(repr(spec.name) for spec in self.inputs)
            unnamed = "" if self.named else " The model has no column names."
            raise InputError(f"Expected a value for each input: {names}.{unnamed}", index)
        return row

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
            for read, cell, (spec, _) in zip(self._readers, cells, self.places, strict=True):
                if self.imported and spec.size == 1 and isinstance(cell, _LISTS):
                    (cell,) = flatten([cell], spec)  # The input whole, as in {"radius": [13.0]}.
                numbers.append(read(cell))
        except InputError as error:
            raise InputError(error.problem, None, self.names[len(numbers)]) from None
        return self._struct.pack(*numbers)

    @cached_property
    def _readers(self) -> list[Reader]:
        return [
            reader(column, spec.dtype, imported=self.imported)
            for column, (spec, _) in zip(self.columns, self.places, strict=True)
        ]

    @cached_property
    def _only_numbers(self) -> bool:
        kinds = {column.kind for column in self.columns}
        return kinds <= {"number", "code"} and all(spec.dtype != "bool" for spec in self.inputs)

    @cached_property
    def _pick(self) -> "itemgetter[Any]":
        return itemgetter(*self.names)

    @cached_property
    def _record(self) -> np.dtype[Any]:
        return np.dtype([(spec.name, spec.dtype, spec.shape) for spec in self.inputs])

    @cached_property
    def _struct(self) -> struct.Struct:
        wide = {"int64": "q", "uint64": "Q"}  # numpy's letter for these means 32 bits to `struct`.
        codes = (f"{s.size}{wide.get(s.dtype, np.dtype(s.dtype).char)}" for s in self.inputs)
        return struct.Struct(f"<{''.join(codes)}")


def _is_nested(cells: Cells) -> bool:
    if isinstance(cells, np.ndarray) and cells.ndim != 1:
        return True
    return len(cells) > 0 and isinstance(cells[0], _LISTS)
