"""Rows that are unlike the calibration rows, to compare a bundle with its original on.

They are made from the user's rows, from what `inspect` shows of the columns, and from the
original's own answers. What the importer knows of the thresholds only adds rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Column
from batchproof.compiler.frontend.imported import RawColumns
from batchproof.compiler.frontend.original import is_blank
from batchproof.errors import brief
from batchproof.schema.values import is_number
from batchproof.tensors import Array, count_rows

Rows = dict[str, Array]

_TEXTS = ("category", "text")
_MIXED_ROWS = 200
# Each change of one value is made to this many rows, or to fewer if there are very many changes.
_ROWS_A_CHANGE, _CHANGED_ROWS = 8, 2000
# How many times the width of a column's range a far value lies outside it, and in how many columns.
_FAR, _FAR_COLUMNS = (1, 30), 100
_SEARCHES, _PARTS, _ROUNDS = 96, 16, 15


@dataclass(frozen=True)
class Jumps:
    """Pairs of rows, [low, high], whose answers differ with the last bits of one value."""

    rows: Rows
    columns: list[str]  # for each row, the one in which it differs from its partner


def as_arrays(rows: RawColumns, columns: Sequence[Column]) -> Rows:
    """Numbers as floats, and categories as objects, so that any cell can be replaced."""
    arrays = {}
    for column, cells in zip(columns, map(np.asarray, rows.values()), strict=True):
        if column.kind in _TEXTS:
            arrays[column.name] = np.array([np.nan if is_blank(x) else x for x in cells], object)
        elif cells.dtype.kind == "f":
            arrays[column.name] = cells
        else:
            floats = [
                float(x) if is_number(x) or isinstance(x, bool) else np.nan for x in cells.tolist()
            ]
            arrays[column.name] = np.array(floats)
    return arrays


def mixed_rows(real: Rows | None, columns: Sequence[Column], landmarks: Sequence[Any]) -> Rows:
    """Each cell is drawn by itself: from the real rows, on or beside a threshold, or missing."""
    rng, rows = np.random.default_rng(0), {}
    for index, column in enumerate(columns):
        own = real[column.name] if real else None
        if column.categories:
            cells = rng.choice(_categories(column), _MIXED_ROWS)
        elif column.whole:
            cells = rng.integers(0, 16, _MIXED_ROWS).astype(float)
        else:
            dtype = np.float64 if own is None else own.dtype
            cells = _near(landmarks[index] if landmarks else (), rng).astype(dtype)
        if own is not None:
            informed = column.categories or (landmarks and len(landmarks[index]))
            from_real = rng.random(_MIXED_ROWS) < (0.5 if informed else 1)
            cells = np.where(from_real, rng.choice(own, _MIXED_ROWS), cells)
        if column.missing:
            cells[rng.random(_MIXED_ROWS) < 0.05] = np.nan
        rows[column.name] = cells
    return rows


def _near(landmarks: Sequence[float], rng: np.random.Generator) -> Array:
    values = np.array([x for x in landmarks if abs(x) < 1e30])
    if not len(values):
        return rng.normal(size=_MIXED_ROWS)
    values = rng.choice(values, _MIXED_ROWS)
    return np.asarray(np.nextafter(values, values + rng.choice([-1e30, 0, 1e30], _MIXED_ROWS)))


def with_one_change(base: Rows, columns: Sequence[Column]) -> tuple[Rows, list[str]]:
    """Rows of `base` with one value changed, and for each what was changed."""
    changes = list(_changes(base, columns))
    each = max(1, min(_ROWS_A_CHANGE, _CHANGED_ROWS // max(1, len(changes))))
    chosen = np.random.default_rng(0).integers(0, count_rows(base), len(changes) * each)
    rows, about = {name: cells[chosen] for name, cells in base.items()}, []
    for index, (name, cell, what) in enumerate(changes):
        rows[name][index * each : (index + 1) * each] = cell
        about += [f"{name!r} {what}"] * each
    return rows, about


def _changes(base: Rows, columns: Sequence[Column]) -> Iterator[tuple[str, Any, str]]:
    """What the model says it refuses is left out."""
    far_step = 1 + len(columns) // _FAR_COLUMNS
    for index, column in enumerate(columns):
        name, cells = column.name, base[column.name]
        if column.missing:
            yield name, np.nan, "missing"
        if column.categories:
            for category in _categories(column):
                yield name, category, f"is {brief(category)}"
            if not column.closed:
                yield name, _unseen(column), "unseen"
        elif column.kind == "number" and index % far_step == 0 and not np.isnan(cells).all():
            low, high = float(np.nanmin(cells)), float(np.nanmax(cells))
            width = high - low or abs(high) or 1.0
            for value in (0, *(low - n * width for n in _FAR), *(high + n * width for n in _FAR)):
                yield name, value, f"is {value:g}"


def _categories(column: Column) -> Array:
    if column.kind == "text":  # Its empty category is how it holds a missing value.
        return np.array([text for text in column.categories if text], object)
    return np.array(column.categories, object if column.kind == "category" else float)


def _unseen(column: Column) -> Any:
    try:
        number = int(max(map(float, _categories(column)))) + 4096
    except (ValueError, OverflowError):
        # It sorts last. XGBoost 3.2 takes any other unseen name for the next one that it knows.
        return "~unseen"
    return str(number) if column.kind in _TEXTS else number


def distinct_values(rows: Rows, columns: Sequence[Column]) -> Rows:
    """The distinct values, in order, of each column of quantities that has several."""
    quantities = (c.name for c in columns if c.kind == "number" and not c.whole)
    distinct = {name: np.unique(rows[name][~np.isnan(rows[name])]) for name in quantities}
    return {name: values for name, values in distinct.items() if len(values) > 1}


def find_jumps(base: Rows, columns: Sequence[Column], scores: Callable[[Rows], Array]) -> Jumps:
    """Find the original's thresholds and bin edges, wherever its steps have moved them to.

    One value of a row is moved between two that its column holds. That interval is cut in parts,
    and the part across which the answer changes most is cut again, until its ends are neighbouring
    floats. A smooth change fades on the way, and a jump does not.
    """
    rng = np.random.default_rng(0)
    values = distinct_values(base, columns)
    names = list(values)
    if not names:
        return Jumps({name: cells[:0] for name, cells in base.items()}, [])
    moved = np.resize(rng.permutation(names), _SEARCHES)
    chosen = rng.integers(0, count_rows(base), _SEARCHES)
    ends = np.sort([rng.choice(values[name], 2, replace=False) for name in moved]).astype(float)

    def with_values(points: Array) -> Rows:
        rows = {name: cells[chosen].repeat(points.shape[1]) for name, cells in base.items()}
        owners = moved.repeat(points.shape[1])
        for name in set(moved):
            rows[name][owners == name] = points.ravel()[owners == name]
        return rows

    for _ in range(_ROUNDS):
        points = np.linspace(ends[:, 0], ends[:, 1], _PARTS + 1, axis=1)
        answers = scores(with_values(points)).reshape(*points.shape, -1).astype(np.float64)
        steps = np.nan_to_num(np.abs(np.diff(answers, axis=1)).max(axis=2))
        each, part = np.arange(len(points)), steps.argmax(axis=1)
        ends = np.stack([points[each, part], points[each, part + 1]], axis=1)
        jumps = steps[each, part] > 1e-6 * np.abs(answers).max(axis=(1, 2))
        moved, chosen, ends = moved[jumps], chosen[jumps], ends[jumps]
        if not jumps.any():
            break
    return Jumps(with_values(ends), moved.repeat(2).tolist())
