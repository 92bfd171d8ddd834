"""Nested lists and arrays as one input's tensor, with its type and shape checked."""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import InputError, brief
from batchproof.schema.values import FLOAT32_LIMIT
from batchproof.tensors import Array, ragged

LISTS = (list, tuple, np.ndarray)

_Floats = list[float]
_TYPES: dict[str, set[type]] = {"f": {int, float}, "i": {int}, "u": {int}, "b": {bool}}
_WANTED = {"f": "a number", "i": "a whole number", "u": "a whole number", "b": "true or false"}


def to_tensor(rows: Any, spec: TensorSpec) -> Array:
    """An array, or a list of rows, as a tensor of the spec's type and shape."""
    if spec.is_open:
        return _to_ragged(rows, spec)
    if not isinstance(rows, np.ndarray) or rows.dtype.kind == "O":
        return from_flat(flatten(rows, spec), spec)
    if rows.ndim == 0 or rows.shape[1:] != spec.shape:
        raise InputError(
            f"{spec.name!r} takes the shape {['rows', *spec.shape]}, not {list(rows.shape)}."
        )
    if rows.dtype == spec.dtype:
        return rows
    return from_flat(rows.ravel().tolist(), spec)


def flatten(rows: Sequence[Any] | Array, spec: TensorSpec) -> list[Any]:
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


def is_nested(cells: Sequence[Any] | Array) -> bool:
    if isinstance(cells, np.ndarray) and cells.ndim != 1:
        return True
    return len(cells) > 0 and isinstance(cells[0], LISTS)


def value_error(problem: str, index: int, spec: TensorSpec) -> InputError:
    """The error for the value at a flat index of a tensor."""
    row, place = divmod(index, spec.size)
    return InputError(problem, row, f"{spec.name}[{place}]" if spec.size > 1 else spec.name)


def _to_ragged(rows: Any, spec: TensorSpec) -> Array:
    """Each row as an array of its own length."""
    wanted = [size if size >= 0 else "length" for size in spec.shape]
    if not _is_list(rows):
        raise InputError(f"{spec.name!r} takes the shape {['rows', *wanted]}, not {brief(rows)}.")
    arrays = []
    for index, row in enumerate(rows):
        inner = row
        for _ in range(spec.shape.index(-1)):
            inner = inner[0] if _is_list(inner) and len(inner) else None
        if not _is_list(inner):
            raise InputError(f"Each row of {spec.name!r} has the shape {wanted}.", index)
        if not len(inner):
            raise InputError("The row is empty.", index, spec.name)
        whole = row[None] if isinstance(row, np.ndarray) else [row]
        try:
            arrays.append(to_tensor(whole, spec.at(len(inner)))[0])
        except InputError as error:
            raise InputError(error.problem, index, error.column) from None
    return ragged(arrays)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _scalar(value: Any, index: int, spec: TensorSpec) -> Any:
    kind = np.dtype(spec.dtype).kind
    if value is None and kind == "f":  # JSON has no NaN, so a missing value is null.
        return math.nan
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
