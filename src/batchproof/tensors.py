"""Named arrays whose first axis counts rows.

Rows with an open length are ragged: a one-dimensional array of objects, each a row's own array.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]


def ragged(rows: Iterable[Array]) -> Array:
    return np.fromiter(rows, object)


def is_ragged(array: Array) -> bool:
    return array.dtype.kind == "O" and all(isinstance(row, np.ndarray) for row in array[:1])


def count_rows(tensors: Tensors) -> int:
    for array in tensors.values():
        return len(array)
    return 0


def take(tensors: Tensors, rows: slice | Array | list[int]) -> Tensors:
    return {name: array[rows] for name, array in tensors.items()}


def split(tensors: Tensors, size: int) -> Iterator[Tensors]:
    for start in range(0, count_rows(tensors), size):
        yield take(tensors, slice(start, start + size))


def join(parts: Sequence[Tensors]) -> Tensors:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def changed_rows(ours: Tensors, theirs: Tensors) -> Array:
    """For each row, whether any byte differs. Unlike `!=`, this tells -0 from 0."""
    changed = np.zeros(count_rows(ours), bool)
    for name, array in ours.items():
        changed |= (_bytes(array) != _bytes(theirs[name])).any(axis=1)
    return changed


def first_non_finite_row(tensors: Tensors) -> int | None:
    for array in tensors.values():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return int(np.argwhere(~np.isfinite(array))[0, 0])
    return None


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
