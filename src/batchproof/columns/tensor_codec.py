"""Lists and arrays to checked tensors, and an imported model's outputs to answers."""

import struct
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.columns.values import FLOAT32_LIMIT, PLAIN, Cells, Notation, to_integers, to_numbers
from batchproof.errors import InputError, brief
from batchproof.tensors import Array, Tensors

_Floats = list[float]
_TYPES: dict[str, set[type]] = {"f": {int, float}, "i": {int}, "u": {int}, "b": {bool}}
_WANTED = {"f": "a number", "i": "a whole number", "u": "a whole number", "b": "true or false"}


class TensorCodec:
    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec] = ()) -> None:
        self.inputs = inputs
        self.outputs = outputs

    def encode_rows(self, rows: Sequence[Any]) -> Tensors:
        """Encode rows that are mappings by input name or, for a single input, bare values."""
        return {
            spec.name: to_tensor([self._part(row, spec, i) for i, row in enumerate(rows)], spec)
            for spec in self.inputs
        }

    def encode_columns(self, columns: Mapping[Any, Cells], notation: Notation = PLAIN) -> Tensors:
        """Encode a column named for each input or, for a single input, a column for each value."""
        if all(spec.name in columns for spec in self.inputs):
            return {
                s.name: _from_cells({s.name: columns[s.name]}, s, notation) for s in self.inputs
            }
        spec = self.inputs[0]
        if len(self.inputs) > 1:
            raise InputError(f"Expected a column for each input: {self._names()}.")
        if len(columns) != spec.size:
            raise InputError(
                f"The model takes {spec.size} values a row, and there are {len(columns)} columns."
            )
        return {spec.name: _from_cells(columns, spec, notation)}

    def unseen(self, inputs: Tensors) -> list[tuple[int, str]]:
        return []

    def answers(self, inputs: Tensors, outputs: Tensors) -> list[dict[str, Any]]:
        """Every output under its own name, and the first one as `prediction` too."""
        columns = {
            spec.name: (np.array(spec.labels)[array] if spec.labels else array).tolist()
            for spec in self.outputs
            for array in [outputs[spec.name]]
        }
        columns = {"prediction": columns[self.outputs[0].name], **columns}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _part(self, row: Any, spec: TensorSpec, index: int) -> Any:
        if isinstance(row, dict) and spec.name in row:
            return row[spec.name]
        if isinstance(row, dict) or len(self.inputs) > 1:
            raise InputError(f"Expected a value for each input: {self._names()}.", index)
        return row

    def _names(self) -> str:
        return ", ".join(repr(spec.name) for spec in self.inputs)


def to_tensor(rows: Any, spec: TensorSpec) -> Array:
    """An array, or a list of rows, as a tensor of the spec's type and shape."""
    if not isinstance(rows, np.ndarray) or rows.dtype.kind == "O":
        return from_flat(flatten(rows, spec), spec)
    if rows.ndim == 0 or rows.shape[1:] != spec.shape:
        raise InputError(
            f"{spec.name!r} takes the shape {['rows', *spec.shape]}, not {list(rows.shape)}."
        )
    if rows.dtype == spec.dtype:
        return rows
    return from_flat(rows.ravel().tolist(), spec)


def flatten(rows: Sequence[Any], spec: TensorSpec) -> list[Any]:
    """The values of nested rows in order, after checking that each row has the spec's shape."""
    level, per_row = list(rows), 1
    for width in spec.shape:
        for index, item in enumerate(level):
            if not isinstance(item, list | tuple | np.ndarray) or len(item) != width:
                raise InputError(
                    f"Each row of {spec.name!r} has the shape {list(spec.shape)}.", index // per_row
                )
        level, per_row = list(chain.from_iterable(level)), per_row * width
    return level


def from_flat(values: list[Any], spec: TensorSpec) -> Array:
    """Whole rows of values in one list, as a tensor. A value of another type is refused."""
    if spec.dtype == "float32":
        try:  # Twice as quick as numpy. What it refuses gets its reason below.
            packed = struct.pack(f"<{len(values)}f", *msgspec.convert(values, _Floats))
            return np.ndarray((len(values) // spec.size, *spec.shape), "<f4", packed)
        except (msgspec.ValidationError, OverflowError):
            pass
    dtype = np.dtype(spec.dtype)
    if not _TYPES[dtype.kind].issuperset(map(type, values)):
        values = [_scalar(value, index, spec) for index, value in enumerate(values)]
    try:
        with np.errstate(over="raise"):
            return np.fromiter(values, dtype, len(values)).reshape(-1, *spec.shape)
    except (OverflowError, FloatingPointError):
        index = next(i for i, value in enumerate(values) if not _fits(value, dtype))
        problem = f"{brief(values[index])} is outside the range of {spec.dtype}."
        raise value_error(problem, index, spec) from None


def value_error(problem: str, index: int, spec: TensorSpec) -> InputError:
    """The error for the value at a flat index of a tensor."""
    row, place = divmod(index, spec.size)
    return InputError(problem, row, f"{spec.name}[{place}]")


def _scalar(value: Any, index: int, spec: TensorSpec) -> Any:
    kind = np.dtype(spec.dtype).kind
    if isinstance(value, np.generic):
        value = value.item()
    if kind in "iu" and isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in _TYPES[kind]:
        raise value_error(f"{brief(value)} is not {_WANTED[kind]}.", index, spec)
    return value


def _fits(value: Any, dtype: np.dtype[Any]) -> bool:
    if dtype.kind != "f":
        return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)
    return not abs(value) >= (FLOAT32_LIMIT if dtype == np.float32 else float(np.finfo(dtype).max))


def _from_cells(columns: Mapping[Any, Cells], spec: TensorSpec, notation: Notation) -> Array:
    """A tensor from a table's columns: one column of whole rows, or one column a value."""
    parts = []
    read = to_integers if np.dtype(spec.dtype).kind in "iu" else to_numbers
    for name, cells in columns.items():
        if len(columns) == 1 and not (len(cells) and isinstance(cells[0], str)):
            scalars = spec.size == 1 and len(cells) and np.ndim(cells[0]) == 0
            return from_flat(list(cells), spec) if scalars else to_tensor(cells, spec)
        try:
            parts.append(read(cells, notation))
        except InputError as error:
            raise InputError(error.problem, error.row, str(name)) from None
    if len(parts) != spec.size:
        raise InputError(f"Each row of {spec.name!r} has the shape {list(spec.shape)}.")
    return from_flat(np.stack(parts, axis=1).ravel().tolist(), spec)
