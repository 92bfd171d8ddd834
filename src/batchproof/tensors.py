"""Named arrays whose first axis counts rows.

Rows with an open length are ragged: a one-dimensional array of objects, each a row's own array.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
# For each tensor with an open length, the axes of one row that have it.
OpenAxes = Mapping[str, tuple[int, ...]]


def ragged(rows: Iterable[Array]) -> Array:
    return np.fromiter(rows, object)


def is_ragged(array: Array) -> bool:
    return array.dtype.kind == "O" and all(isinstance(row, np.ndarray) for row in array[:1])


def row_lengths(tensors: Tensors, axes: OpenAxes) -> Array:
    name, (axis, *_) = next(iter(axes.items()))
    return np.array([row.shape[axis] for row in tensors[name]], np.int64)


def pad(tensors: Tensors, axes: OpenAxes, width: int) -> Tensors:
    """Ragged rows as plain arrays, with zeros after each row up to `width`."""
    padded = dict(tensors)
    for name, open_axes in axes.items():
        rows = tensors[name]
        shape = [width if axis in open_axes else size for axis, size in enumerate(rows[0].shape)]
        padded[name] = np.zeros((len(rows), *shape), rows[0].dtype)
        for target, row in zip(padded[name], rows, strict=True):
            target[tuple(map(slice, row.shape))] = row
    return padded


def cut(tensors: Tensors, axes: OpenAxes, lengths: Array | None = None) -> Tensors:
    """Plain arrays as ragged rows, each cut to its length if those are given."""

    def rows(array: Array, open_axes: tuple[int, ...]) -> Iterator[Array]:
        for index, row in enumerate(array):
            end = None if lengths is None else lengths[index]
            yield row[tuple(slice(end if a in open_axes else None) for a in range(row.ndim))].copy()

    return tensors | {name: ragged(rows(tensors[name], axes[name])) for name in axes}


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


def by_row(tensors: Tensors) -> list[dict[str, Any]]:
    """Each row's values as Python's, by tensor."""
    columns = [[r.tolist() for r in x] if is_ragged(x) else x.tolist() for x in tensors.values()]
    rows: list[dict[str, Any]] = [{} for _ in range(count_rows(tensors))]
    for name, column in zip(tensors, columns, strict=True):
        for row, values in zip(rows, column, strict=True):
            row[name] = values
    return rows


def changed_rows(ours: Tensors, theirs: Tensors) -> Array:
    """For each row, whether any byte differs. Unlike `!=`, this tells -0 from 0."""
    changed = np.zeros(count_rows(ours), bool)
    for name, array in ours.items():
        if is_ragged(array) or is_ragged(theirs[name]):
            pairs = zip(array, theirs[name], strict=True)
            changed |= [a.shape != b.shape or a.tobytes() != b.tobytes() for a, b in pairs]
        else:
            changed |= (_bytes(array) != _bytes(theirs[name])).any(axis=1)
    return changed


def first_non_finite_row(tensors: Tensors) -> int | None:
    for array in tensors.values():
        if array.dtype.kind == "f":
            finite = np.isfinite(array)
            if np.count_nonzero(finite) < finite.size:  # For a few values, `all` is slower.
                return int(np.argwhere(~finite)[0, 0])
        elif is_ragged(array):
            for index, row in enumerate(array):
                if not np.isfinite(row).all():
                    return index
    return None


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
