"""What a model makes of the values in its input tensors: which it refuses, and which it doubts."""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import Column, TensorSpec
from batchproof.bundle.stats import ColumnStats
from batchproof.errors import InputError
from batchproof.schema.categories import UNSEEN
from batchproof.schema.cells import NO_VALUE, unknown_category
from batchproof.schema.codec import Codec
from batchproof.schema.lengths import check_lengths
from batchproof.schema.nested import value_error
from batchproof.schema.ranges import usual_bounds
from batchproof.schema.values import Markers
from batchproof.tensors import Array, Tensors

_NOT_FINITE = "The value is missing or not a finite number, and the model has no rule for that."


class Rules:
    def __init__(self, codec: Codec, stats: Sequence[ColumnStats] = ()) -> None:
        self._codec = codec
        self._columns = columns = codec.table.columns if codec.table else ()
        self._categorical = [i for i, column in enumerate(columns) if column.categories]
        self._limited = [
            i for i, c in enumerate(columns) if c.index_into or (c.closed and c.kind == "code")
        ]
        self._codes = {
            i: _codes(column, codec.places[i][0])
            for i, column in enumerate(columns)
            if column.kind == "code"
        }
        self._takes_missing = {
            spec.name: np.array([column.missing for column in codec.columns_of(spec)])
            for spec in (codec.inputs if columns else ())
        }
        self._bounds = [
            (spec, spec.size, *usual_bounds(codec.columns_of(spec), stats, spec.dtype))
            for spec in (codec.inputs if columns and stats else ())
            if spec.size
        ]
        self._markers = Markers.of(codec.table.missing if codec.table else None)
        self._quantities = np.array([column.kind == "number" for column in columns])

    @property
    def takes_any_finite(self) -> bool:
        """Whether `check` passes all inputs of the right shape and finite values, unchanged."""
        return not (self._limited or self._codec.length or self._markers.numbers)

    def check(self, inputs: Tensors) -> Tensors:
        """Refuse values that the graph has no meaning for. NaN is a missing value."""
        if len(inputs) > 1 and len({len(array) for array in inputs.values()}) > 1:
            raise InputError("The inputs have different numbers of rows.")
        if self._codec.length:
            check_lengths(inputs, self._codec.inputs, self._codec.length)
        for spec in self._codec.inputs:
            if spec.is_open:
                _check_finite(inputs[spec.name], spec)
                continue
            finite = np.isfinite(inputs[spec.name])
            if np.count_nonzero(finite) < finite.size:
                self._check_missing(inputs[spec.name].reshape(-1, spec.size), spec)
        for index in self._limited:
            column, values = self._columns[index], self._codec.values(inputs, index)
            size = column.index_into
            if size and (bad := (values < -size) | (values >= size)).any():
                problem = (
                    f"An index is out of range: {values[bad][0]}, where the model has "
                    f"{size} entries."
                )
                raise InputError(problem, int(bad.argmax()), column.name)
            if column.closed and (bad := self._feature(inputs, index) == UNSEEN).any():
                problem = unknown_category(values[bad][0].item(), column)
                raise InputError(problem, int(bad.argmax()), column.name)
        return self.without_markers(inputs)

    def without_markers(self, inputs: Tensors) -> Tensors:
        """NaN for each number that a trained model was told means "missing", such as -999."""
        if not self._markers.numbers:
            return inputs
        return {
            name: np.where(self._markers.among(rows) & self._quantities, np.nan, rows)
            for name, rows in inputs.items()
        }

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
                columns = self._codec.columns_of(spec)
                found += [(row, columns[at].name) for row, at in np.argwhere(outside).tolist()]
        return found

    def features(self, inputs: Tensors) -> Array:
        """The table as one matrix: numbers as they are, and every kind of category as its index."""
        parts = [inputs[spec.name].reshape(-1, spec.size) for spec in self._codec.inputs]
        if len(parts) == 1 and not self._codes:
            return parts[0]
        features = np.concatenate(parts, axis=1, dtype=np.float64)
        for index in self._codes:
            features[:, index] = self._feature(inputs, index)
        return features

    def _feature(self, inputs: Tensors, index: int) -> Array:
        (codes, order), values = self._codes[index], self._codec.values(inputs, index)
        with np.errstate(over="ignore"):
            values = values.astype(codes.dtype)
        place = np.searchsorted(codes, values).clip(max=len(codes) - 1)
        found = np.where(codes[place] == values, order[place], UNSEEN)
        return np.where(np.isnan(values), np.nan, found)

    def _check_missing(self, rows: Array, spec: TensorSpec) -> None:
        bad = np.isinf(rows) | (np.isnan(rows) & ~self._takes_missing.get(spec.name, np.False_))
        if bad.any():
            index = int(bad.argmax())
            value = rows.flat[index]
            problem = NO_VALUE if np.isnan(value) else f"{value} is not a finite number."
            row, place = divmod(index, spec.size)
            if not self._columns:
                raise value_error(_NOT_FINITE if np.isnan(value) else problem, index, spec)
            raise InputError(problem, row, self._codec.columns_of(spec)[place].name)


def _check_finite(rows: Array, spec: TensorSpec) -> None:
    for index, row in enumerate(rows if np.dtype(spec.dtype).kind == "f" else ()):
        if not np.isfinite(row).all():
            raise InputError(_NOT_FINITE, index, spec.name)


def _codes(column: Column, spec: TensorSpec) -> tuple[Array, Array]:
    """A column's codes in ascending order, and the index of each among its categories."""
    # ONNX's encoders hold their float keys in float32.
    codes = np.array(column.categories).astype("f4" if np.dtype(spec.dtype).kind == "f" else "i8")
    order = np.argsort(codes)
    return codes[order], order
