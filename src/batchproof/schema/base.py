"""What every kind of model does with its rows."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import InputError
from batchproof.schema.answers import Answer
from batchproof.schema.names import BY_POSITION
from batchproof.schema.nested import LISTS, from_flat, to_tensor
from batchproof.schema.values import PLAIN, Cells, Notation
from batchproof.tensors import Array, Tensors, by_row


class Schema(ABC):
    """The `encode_…` methods only convert. Their results must pass `check` before they are run."""

    forms = "a DataFrame, dicts or an array"  # for a message

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self.inputs = inputs
        self.width = sum(spec.size for spec in inputs)
        self.text_inputs: set[str] = set()  # those that users fill with text
        self.names: list[str] = []  # of the columns, where users know them by name

    def encode(self, rows: Any) -> Tensors:
        """Checked tensors from a DataFrame, a dict of columns, an array, a row, or rows."""
        if hasattr(rows, "columns"):
            rows = {name: np.asarray(rows[name]) for name in rows.columns}
        if isinstance(rows, Mapping) and all(isinstance(cells, LISTS) for cells in rows.values()):
            inputs = self.check(self.encode_columns(rows))
            if self.reads_by_position(rows) and any(isinstance(name, str) for name in rows):
                warnings.warn(BY_POSITION, stacklevel=3)
            return inputs
        if isinstance(rows, str | bytes | os.PathLike) or not hasattr(rows, "__iter__"):
            raise InputError(f"Expected {self.forms}, not {type(rows).__name__}.")
        if not isinstance(rows, np.ndarray):
            return self.check(self.encode_rows([rows] if isinstance(rows, Mapping) else list(rows)))
        if not rows.ndim:
            raise InputError("Expected an array with rows on its first axis.")
        return self.check(self.encode_array(rows))

    def prompted(self, name: str | None) -> "Schema":
        """The schema that puts the prompt of this name before each text."""
        if name is not None:
            raise InputError("A prompt goes before a text, and this model does not take texts.")
        return self

    @abstractmethod
    def encode_rows(self, rows: Sequence[Any]) -> Tensors: ...

    @abstractmethod
    def encode_columns(
        self, columns: Mapping[Any, Cells], notation: Notation = PLAIN, *, trimmed: bool = False
    ) -> Tensors:
        """`trimmed` is for cells that have lost their leading spaces, as a CSV file's have."""

    def encode_array(self, rows: Array) -> Tensors:
        return self.encode_rows(list(rows))

    def encode_tensor(self, rows: Any, spec: TensorSpec) -> Array:
        """One whole input, from an array or a list of rows."""
        return to_tensor(rows, spec)

    def encode_flat(self, values: list[Any], spec: TensorSpec) -> Array:
        """One whole input, from all its rows' values in one list."""
        return from_flat(values, spec)

    def reads_by_position(self, columns: Mapping[Any, Cells]) -> bool:
        return False

    @abstractmethod
    def check(self, inputs: Tensors) -> Tensors:
        """Refuse values that the graph has no meaning for, and return what it is to be given."""

    def doubts(self, inputs: Tensors) -> dict[int, Answer]:
        """For each doubtful row, by its index, the keys that its answer gains."""
        return {}

    def decode(self, inputs: Tensors) -> list[dict[str, Any]]:
        """Each row as people know it. Encoding that gives the same tensors."""
        return by_row(inputs)

    def with_text(self, inputs: Tensors) -> Tensors:
        """The inputs as the source model takes them, where that has text and the graph indices."""
        return inputs

    @abstractmethod
    def generate(self, count: int, seed: int = 0) -> Tensors:
        """Made-up rows, for checks that have no real ones and probes that must not hold any."""

    def has_every_input(self, given: Mapping[Any, Any]) -> bool:
        return all(spec.name in given for spec in self.inputs)

    def _part(self, row: Any, spec: TensorSpec, index: int | None = None) -> Any:
        """One input's share of a row. A model with a single input takes it bare."""
        if isinstance(row, Mapping) and spec.name in row:
            return row[spec.name]
        if isinstance(row, Mapping) or len(self.inputs) > 1:
            names = ", ".join(repr(spec.name) for spec in self.inputs)
            unnamed = "" if self.names else " The model has no column names."
            raise InputError(f"Expected a value for each input: {names}.{unnamed}", index)
        return row


def check_row_counts(inputs: Mapping[Any, Any]) -> None:
    if len(inputs) > 1 and len({len(array) for array in inputs.values()}) > 1:
        raise InputError("The inputs have different numbers of rows.")


def check_column_lengths(columns: Sequence[Cells]) -> None:
    if len(set(map(len, columns))) > 1:
        raise InputError("The columns have different lengths.")
