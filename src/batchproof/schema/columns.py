"""A table's columns in a model's input tensors: where each lies, and which values are doubtful."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from batchproof.bundle.manifest import Column, Table, TensorSpec
from batchproof.bundle.stats import ColumnStats
from batchproof.errors import InputError
from batchproof.schema.categories import UNSEEN
from batchproof.schema.cells import NO_VALUE, unknown_category
from batchproof.schema.values import Markers
from batchproof.tensors import Array, Tensors


class Columns:
    def __init__(
        self, inputs: Sequence[TensorSpec], table: Table, stats: Sequence[ColumnStats] = ()
    ) -> None:
        self.inputs, self._columns = inputs, table.columns
        self.names = [column.name for column in table.columns]
        # For each column, its input and its position in that input's flattened row.
        self.positions = [(spec, position) for spec in inputs for position in range(spec.size)]
        starts = accumulate((spec.size for spec in inputs), initial=0)
        self._starts = dict(zip((spec.name for spec in inputs), starts, strict=False))

        columns = list(enumerate(table.columns))
        self._categorical = [i for i, column in columns if column.categorical]
        self._limited = [i for i, c in columns if c.index_into or (c.closed and c.kind != "text")]
        self._codes = {i: _codes(c, self.positions[i][0]) for i, c in columns if c.kind == "code"}
        self._whole = [i for i, column in columns if _holds_codes(column, self.positions[i][0])]
        self._bounds = [
            (spec, spec.size, *_usual_bounds(self.of(spec), stats, spec.dtype))
            for spec in (inputs if stats else ())
            if spec.size
        ]
        self._markers = Markers.of(table.missing)
        self._numbers = np.array([column.kind in ("number", "code") for column in table.columns])

    def span(self, spec: TensorSpec) -> slice:
        """Which columns an input holds."""
        return slice(self._starts[spec.name], self._starts[spec.name] + spec.size)

    def of(self, spec: TensorSpec) -> Sequence[Column]:
        return self._columns[self.span(spec)]

    def values(self, inputs: Tensors, index: int) -> Array:
        """One column's values."""
        spec, position = self.positions[index]
        return inputs[spec.name].reshape(-1, spec.size)[:, position]

    def check(self, inputs: Tensors) -> Tensors:
        """Refuse values that the graph has no meaning for. NaN is a missing value."""
        inputs = self._without_markers(inputs)
        for spec in self.inputs:
            finite = np.isfinite(inputs[spec.name])
            if np.count_nonzero(finite) < finite.size:
                self._check_missing(inputs[spec.name].reshape(-1, spec.size), spec)
        if self._whole:
            self._check_codes(inputs)
        for index in self._limited:
            column, values = self._columns[index], self.values(inputs, index)
            size = column.index_into
            if size and (bad := (values < -size) | (values >= size)).any():
                problem = (
                    f"An index is out of range: {values[bad][0]}, where the model has "
                    f"{size} entries."
                )
                raise InputError(problem, int(bad.argmax()), column.name)
            places = self._feature(inputs, index) if index in self._codes else values
            if column.closed and (bad := places == UNSEEN).any():
                problem = unknown_category(values[bad][0].item(), column)
                raise InputError(problem, int(bad.argmax()), column.name)
        return inputs

    def _without_markers(self, inputs: Tensors) -> Tensors:
        """NaN for each number that the model was told means "missing", such as -999."""
        if not self._markers.numbers:
            return inputs
        marked = dict(inputs)
        for spec in self.inputs:
            if np.dtype(spec.dtype).kind == "f":
                rows = inputs[spec.name]
                numbers = self._numbers[self.span(spec)].reshape(spec.shape)
                marked[spec.name] = np.where(self._markers.among(rows) & numbers, np.nan, rows)
        return marked

    def unseen(self, inputs: Tensors) -> list[tuple[int, str]]:
        """The row and column of every category that the model does not know."""
        if not self._categorical:
            return []
        rows, places = (self.features(inputs)[:, self._categorical] == UNSEEN).nonzero()
        names = (self._columns[self._categorical[place]].name for place in places)
        return list(zip(rows.tolist(), names, strict=True))

    def out_of_range(self, inputs: Tensors) -> list[tuple[int, str]]:
        """The row and column of every number that is far from all that training saw."""
        found: list[tuple[int, str]] = []
        for spec, size, low, high in self._bounds:
            values = inputs[spec.name].reshape(-1, size)
            outside = (values < low) | (values > high)
            if np.count_nonzero(outside):
                columns = self.of(spec)
                found += [(row, columns[at].name) for row, at in np.argwhere(outside).tolist()]
        return found

    def features(self, inputs: Tensors) -> Array:
        """The table as one matrix: numbers as they are, and every kind of category as its index."""
        features = self._matrix(inputs).astype(np.float64) if self._codes else self._matrix(inputs)
        for index in self._codes:
            features[:, index] = self._feature(inputs, index)
        return features

    def _feature(self, inputs: Tensors, index: int) -> Array:
        (codes, order), values = self._codes[index], self.values(inputs, index)
        with np.errstate(over="ignore"):
            values = values.astype(codes.dtype)
        place = np.searchsorted(codes, values).clip(max=len(codes) - 1)
        found = np.where(codes[place] == values, order[place], UNSEEN)
        return np.where(np.isnan(values), np.nan, found)

    def _check_codes(self, inputs: Tensors) -> None:
        codes = self._matrix(inputs)[:, self._whole]
        if (fractions := np.floor(codes) < codes).any():
            row, at = np.argwhere(fractions)[0].tolist()
            problem = f"{codes[row, at]:g} is not a whole number, and so not a category's code."
            raise InputError(problem, row, self.names[self._whole[at]])

    def _matrix(self, inputs: Tensors) -> Array:
        parts = [inputs[spec.name].reshape(-1, spec.size) for spec in self.inputs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1, dtype=np.float64)

    def _check_missing(self, rows: Array, spec: TensorSpec) -> None:
        takes_missing = np.array([column.missing for column in self.of(spec)])
        if (bad := np.isinf(rows) | (np.isnan(rows) & ~takes_missing)).any():
            row, position = divmod(int(bad.argmax()), spec.size)
            value = rows[row, position]
            problem = NO_VALUE if np.isnan(value) else f"{value} is not a finite number."
            raise InputError(problem, row, self.of(spec)[position].name)


def _holds_codes(column: Column, spec: TensorSpec) -> bool:
    """Whether a tensor of floats holds whole numbers for it."""
    whole = column.kind == "code" and all(x.lstrip("-").isdigit() for x in column.categories)
    codes = whole or column.whole or column.index_into or column.kind == "category"
    return bool(codes) and np.dtype(spec.dtype).kind == "f"


def _codes(column: Column, spec: TensorSpec) -> tuple[Array, Array]:
    """A column's codes in ascending order, and the index of each among its categories."""
    dtype = "f4" if np.dtype(spec.dtype).kind == "f" else "i8"
    # ONNX's encoders hold fractions in float32, which cannot tell large whole numbers apart.
    if spec.dtype == "float64" and all(x.lstrip("-").isdigit() for x in column.categories):
        dtype = "f8"
    codes = np.array(column.categories).astype(dtype)
    order = np.argsort(codes)
    return codes[order], order


def _usual_bounds(
    columns: Sequence[Column], stats: Sequence[ColumnStats], dtype: str
) -> tuple[Array, Array]:
    """The least and the most that is in range for each column, each as one row."""
    by_name = {seen.name: seen for seen in stats}
    bounds = np.array([usual_range(column, by_name.get(column.name)) for column in columns])
    if dtype == "float32":  # numpy compares faster in one type.
        with np.errstate(over="ignore"):
            bounds = bounds.astype(dtype)
    return bounds[None, :, 0].copy(), bounds[None, :, 1].copy()


def usual_range(column: Column, seen: ColumnStats | None) -> tuple[float, float]:
    """Training's range, and its whole width again on either side.

    Fresh rows pass the old extremes now and then, but seldom by so much. A change of unit does.
    """
    if seen is None or seen.missing == 1 or column.kind != "number" or column.index_into:
        return -math.inf, math.inf
    width = seen.high - seen.low or max(abs(seen.high), 1.0)
    return seen.low - width, seen.high + width


def column_stats(table: Table, features: Array) -> tuple[ColumnStats, ...]:
    """What the columns held: the reference for drift, and the mould for generated rows."""
    stats = []
    for column, values in zip(table.columns, features.T, strict=True):
        present = values[~np.isnan(values)].astype(np.float64)
        missing = 1 - len(present) / len(values)
        if column.categorical:
            counts = np.bincount(
                present[present >= 0].astype(int), minlength=len(column.categories)
            )
            stats.append(
                ColumnStats(column.name, missing, shares=tuple((counts / len(values)).tolist()))
            )
        elif not len(present):
            stats.append(ColumnStats(column.name, missing))
        else:
            low, high = float(present.min()), float(present.max())
            mean, std = float(present.mean()), float(present.std()) if low < high else 0.0
            kurtosis = float(np.mean(np.square(np.square((present - mean) / std)))) if std else 0.0
            deviation = float(np.abs(present - mean).mean()) if std else 0.0
            figures = mean, std, low, high, kurtosis
            stats.append(ColumnStats(column.name, missing, *figures, mean_deviation=deviation))
    return tuple(stats)
