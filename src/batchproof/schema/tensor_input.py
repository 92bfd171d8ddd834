"""Models that take whole tensors: of one shape, as images are, or of any length, as signals are."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Column, Length, Table, TensorSpec, open_axes
from batchproof.errors import InputError
from batchproof.schema.base import Schema, check_column_lengths, check_row_counts
from batchproof.schema.names import position_names
from batchproof.schema.nested import is_nested, to_tensor, value_error
from batchproof.schema.samples import ragged_rows, tensor_rows
from batchproof.schema.table_input import ImportedTableInput
from batchproof.schema.values import PLAIN, Cells, Notation
from batchproof.tensors import Array, Tensors

_TOKEN_IDS = re.compile(r"input_ids|token|word_ids", re.IGNORECASE)
_NOT_FINITE = "The value is missing or not a finite number, and the model has no rule for that."


class TensorInput(Schema):
    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        super().__init__(inputs)
        whole = (spec for spec in inputs if np.dtype(spec.dtype).kind == "i")
        self.token_inputs = {spec.name for spec in whole if _TOKEN_IDS.search(spec.name)}

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        return {
            spec.name: to_tensor([self._part(row, spec, i) for i, row in enumerate(rows)], spec)
            for spec in self.inputs
        }

    def encode_columns(
        self, columns: Mapping[Any, Cells], notation: Notation = PLAIN, *, trimmed: bool = False
    ) -> Tensors:
        if self._are_whole(columns):
            check_column_lengths(list(columns.values()))
            return {spec.name: to_tensor(columns[spec.name], spec) for spec in self.inputs}
        return self.as_table.encode_columns(columns, notation, trimmed=trimmed)

    def encode_array(self, rows: Array) -> Tensors:
        if len(self.inputs) > 1:
            return self.as_table.encode_array(rows)
        return {self.inputs[0].name: to_tensor(rows, self.inputs[0])}

    def reads_by_position(self, columns: Mapping[Any, Cells]) -> bool:
        return not self._are_whole(columns) and self.as_table.reads_by_position(columns)

    def check(self, inputs: Tensors) -> Tensors:
        check_row_counts(inputs)
        for spec in self.inputs:
            _check_finite(inputs[spec.name], spec)
        for name in self.token_inputs:
            for index, row in enumerate(inputs[name]):
                if (row < 0).any():  # ONNX would count it from the end of the vocabulary.
                    raise InputError(f"{row.min()} is not a token id.", index, name)
        return inputs

    def generate(self, count: int, seed: int = 0) -> Tensors:
        return tensor_rows(self.inputs, count, seed)

    @cached_property
    def as_table(self) -> ImportedTableInput:
        """The same inputs with a column for each value, which is how a flat file holds them."""
        columns = tuple(Column(n, "number", missing=False) for n in position_names(self.inputs))
        return ImportedTableInput(self.inputs, Table(columns, "", (), (), True, named=False))

    def _are_whole(self, columns: Mapping[Any, Cells]) -> bool:
        return all(spec.name in columns and is_nested(columns[spec.name]) for spec in self.inputs)


class SequenceInput(TensorInput):
    """Tensors with an open length. A row cannot be spread over columns, so one cell holds it."""

    def __init__(self, inputs: Sequence[TensorSpec], length: Length) -> None:
        super().__init__(inputs)
        self.length = length

    def encode_columns(
        self, columns: Mapping[Any, Cells], notation: Notation = PLAIN, *, trimmed: bool = False
    ) -> Tensors:
        check_column_lengths(list(columns.values()))
        if self.has_every_input(columns):
            return {spec.name: to_tensor(columns[spec.name], spec) for spec in self.inputs}
        if len(self.inputs) == len(columns) == 1:
            return self.encode_rows(list(*columns.values()))
        names = ", ".join(repr(spec.name) for spec in self.inputs)
        raise InputError(f"Expected a column for each input, with a list in each cell: {names}.")

    def encode_array(self, rows: Array) -> Tensors:
        return self.encode_rows(list(rows))

    def reads_by_position(self, columns: Mapping[Any, Cells]) -> bool:
        return False

    def check(self, inputs: Tensors) -> Tensors:
        check_row_counts(inputs)
        self._check_lengths(inputs)
        # A row that is masked whole attends to everything alike, and so to its padding.
        for name in self.length.masks:
            for index, row in enumerate(inputs[name]):
                if not np.count_nonzero(row if row.dtype.kind == "f" else row > 0):
                    wanted = "other than" if row.dtype.kind == "f" else "above"
                    problem = f"The row is all padding. It needs a value {wanted} zero here."
                    raise InputError(problem, index, name)
        return super().check(inputs)

    def generate(self, count: int, seed: int = 0) -> Tensors:
        return ragged_rows(self.inputs, self.length, count, seed)

    def _check_lengths(self, inputs: Tensors) -> None:
        axes, shortest, longest = open_axes(self.inputs), self.length.shortest, self.length.longest
        each = ([row.shape[axis] for row in inputs[name]] for name, (axis, *_) in axes.items())
        for index, sizes in enumerate(zip(*each, strict=True)):
            if not shortest <= max(sizes) <= longest:
                takes = f"the model takes {shortest} to {longest}"
                raise InputError(f"The row has a length of {max(sizes)}, and {takes}.", index)
            if min(sizes) != max(sizes):
                found = ", ".join(f"{name!r} has {n}" for name, n in zip(axes, sizes, strict=True))
                raise InputError(f"A row's inputs must have one length: {found}.", index)


def as_numpy(rows: Any) -> Any:
    """Rows with each `torch.Tensor` as an array: the whole, an input by name, or a row."""
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch is None:
        return rows
    if isinstance(rows, torch.Tensor):
        return (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy(force=True)
    if isinstance(rows, Mapping):
        return {name: as_numpy(cells) for name, cells in rows.items()}
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], torch.Tensor | Mapping):
        return [as_numpy(row) for row in rows]
    return rows


def _check_finite(rows: Array, spec: TensorSpec) -> None:
    if np.dtype(spec.dtype).kind != "f":
        return
    if spec.is_open:
        for index, row in enumerate(rows):
            if not np.isfinite(row).all():
                raise InputError(_NOT_FINITE, index, spec.name)
    elif np.count_nonzero(finite := np.isfinite(rows)) < finite.size:
        value = rows.flat[index := int(finite.argmin())]
        problem = _NOT_FINITE if np.isnan(value) else f"{value} is not a finite number."
        raise value_error(problem, index, spec)
