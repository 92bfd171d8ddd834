"""The columns between two steps of a pipeline, as tensors of the graph that is being built.

Every value is a float64. A missing one is NaN, and a text is its index among its column's texts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from batchproof.compiler.frontend.estimators import formulas
from batchproof.compiler.ir.builder import Value, integers
from batchproof.errors import BatchproofError
from batchproof.tensors import Array

Function = Callable[[Array], Array]

# Relative to a column's values: more than our functions err by, and less than any real difference.
_HAIR = 1e-11
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


@dataclass
class InputColumn:
    """A column of the user's rows, and what the steps have shown of it so far."""

    name: str
    is_text: bool
    blank: Any = np.nan  # how the user's frames hold a missing value: NaN or None
    used: bool = False
    needs_value: bool = False  # whether we refuse a missing one, even if the model takes it
    categories: dict[Any, int] = field(default_factory=dict)
    landmarks: list[float] = field(default_factory=list)  # values within its range in training

    def code(self, category: Any) -> float:
        """What the graph holds for a category. One that is new gets the next index."""
        index = self.categories.setdefault(category, len(self.categories))
        return float(index if self.is_text else category)


@dataclass(frozen=True)
class Curve:
    """A feature as an increasing function of an earlier one, in the library's own arithmetic."""

    start: "Feature"
    function: Function


@dataclass(frozen=True)
class Feature:
    """One column of a matrix in the graph."""

    matrix: Value
    width: int  # of the matrix
    index: int
    source: InputColumn | None = None  # if it still holds that column's values
    imputed: bool = False
    # Whether its last bits may differ from the library's, as after a logarithm or a sum.
    approximate: bool = False
    curve: Curve | None = None  # for an approximate one, if there is one

    @property
    def is_text(self) -> bool:
        return self.source is not None and self.source.is_text


def lacks_text(column: Feature) -> BatchproofError:
    name = repr(column.source.name) if column.source else "a column"
    return BatchproofError(
        f"The model was fitted on text in {name}, and the rows to calibrate with have none there. "
        "Give them as the model was fitted on them."
    )


def columns_of(matrix: Value, width: int, *, approximate: bool = False) -> list[Feature]:
    return [Feature(matrix, width, index, approximate=approximate) for index in range(width)]


def join(columns: Sequence[Feature]) -> Value:
    """The columns as one matrix."""
    for column in columns:
        if column.source:
            column.source.used = True
    parts = []
    for _, group in groupby(columns, lambda column: column.matrix.name):
        first, *others = group
        indices = [first.index, *(column.index for column in others)]
        if indices == list(range(first.width)):
            parts.append(first.matrix)
        else:
            parts.append(first.matrix.op("Gather", integers(indices), axis=1))
    return parts[0].builder.concat(parts, axis=1)


@dataclass(frozen=True)
class Features:
    """What a step is given."""

    columns: Sequence[Feature]
    # A few rows of it as the library has them, which show the names, the types and any sparsity.
    sample: Any
    calibrated: bool = False  # whether a calibrator will read the scores, and magnify their errors

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def is_sparse(self) -> bool:
        return hasattr(self.sample, "nnz")

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """The type that scikit-learn computes in, for such rows."""
        types = self.sample.dtypes if hasattr(self.sample, "columns") else [self.sample.dtype]
        plain = all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in types)
        return np.float32 if plain and np.result_type(*types) == np.float32 else np.float64

    def numbers(self) -> Value:
        for column in self.columns:
            if column.source and column.is_text:
                raise BatchproofError(
                    f"Cannot export: {column.source.name!r} does not hold numbers, and reaches a "
                    "step that computes with it. Text can only be a category, as in OneHotEncoder."
                )
        return join(self.columns)

    def select(self, indices: Iterable[int]) -> "Features":
        chosen = [int(index) for index in indices]
        rows = self.sample.iloc if hasattr(self.sample, "iloc") else self.sample
        return replace(self, columns=[self.columns[i] for i in chosen], sample=rows[:, chosen])

    def note_landmarks(self, values: Iterable[Iterable[float]]) -> None:
        """Record, for each column, some values that lay within its range in training."""
        for column, own in zip(self.columns, values, strict=True):
            if column.source:
                column.source.landmarks.extend(own)

    def with_values(self, matrix: Value, *, same_bits: bool) -> "Features":
        """As many columns, with new values that are rounded as the library rounds them.

        Without `same_bits`, `matrix` only comes close to what the library makes of the old ones.
        """
        matrix = formulas.rounded(matrix, self.dtype)
        columns = [
            Feature(matrix, len(self), index, approximate=old.approximate or not same_bits)
            for index, old in enumerate(self.columns)
        ]
        return replace(self, columns=columns)

    def calculate(self, op: str, constants: Any) -> "Features":
        """Add, Sub, Mul or Div, with a constant for each column."""
        constants = np.broadcast_to(np.asarray(constants, np.float64), len(self))
        matrix = self.numbers().op(op, constants)
        if op in ("Mul", "Div") and (constants <= 0).any():
            return self.with_values(matrix, same_bits=True)
        functions = [partial(_apply, _ARITHMETIC[op], constant) for constant in constants]
        return self.increasing(matrix, functions, same_bits=True)

    def clip(self, low: float, high: float) -> "Features":
        matrix = formulas.clip(self.numbers(), low, high)
        function = partial(np.clip, a_min=low, a_max=high)
        return self.increasing(matrix, [function] * len(self), same_bits=True)

    def increasing(
        self, matrix: Value, functions: Sequence[Function], *, same_bits: bool
    ) -> "Features":
        """New values that never fall as the old ones rise. `functions` are the library's own."""
        result, columns = self.with_values(matrix, same_bits=same_bits), []
        for old, new, function in zip(self.columns, result.columns, functions, strict=True):
            if old.curve or not same_bits:
                before = old.curve or Curve(old, np.asarray)
                chained = partial(_chain, before.function, function, self.dtype)
                new = replace(new, curve=Curve(before.start, chained))
            columns.append(new)
        return replace(result, columns=columns)

    def for_decisions(self, cuts: Mapping[int, Array], dtype: Any, *, ties: int) -> Value:
        """The matrix in `dtype`, with each value on the library's side of its column's `cuts`.

        A decision asks whether a value is at least a cut. After a logarithm the last bit can
        settle that, since a bin's edge is often the logarithm of a value in the data. So there we
        find the least input at which the library's own arithmetic reaches each cut, compare the
        input with those, and hand on the last cut that it has reached.

        An approximate value with no such curve is moved by a hair, so that one on an edge falls as
        a tie does: upward if `ties` is 1, and downward if it is -1.
        """
        matrix, hairs = self.numbers(), np.zeros(len(self))
        for index, own in cuts.items():
            if self.columns[index].approximate and np.dtype(dtype) == np.float64:
                hairs[index] = ties * _HAIR * np.median(np.abs(own))
        matrix = formulas.rounded(matrix + hairs if hairs.any() else matrix, dtype)
        self.note_landmarks(cuts.get(index, ()) for index in range(len(self)))
        curves = {i: c.curve for i, c in enumerate(self.columns) if c.curve and i in cuts}
        if not curves:
            return matrix
        starts, stand_ins = [], []
        for index, curve in curves.items():
            own = np.unique(cuts[index])
            starts.append(_first_reaching(partial(_chain, curve.function, np.asarray, dtype), own))
            stand_ins.append(np.append(own[0] - abs(own[0]) - 1, own))
        inputs = join([curve.start for curve in curves.values()])
        settled = formulas.pick(stand_ins, formulas.count_reached(inputs, starts))
        columns = columns_of(matrix, len(self))
        settled = inputs.op("IsNaN").op("Where", join([columns[i] for i in curves]), settled)
        for index, column in zip(curves, columns_of(settled, len(curves)), strict=True):
            columns[index] = column
        return join(columns)


def _apply(operation: Any, constant: np.float64, values: Array) -> Array:
    return np.asarray(operation(values, constant))


def _chain(first: Function, second: Function, dtype: Any, values: Array) -> Array:
    return np.asarray(second(first(values).astype(dtype)), dtype).astype(np.float64)


def _first_reaching(function: Function, cuts: Array) -> Array:
    """For each cut, the least float at which an increasing function reaches it.

    Floats of one sign are in the order of their bits, so it bisects those as integers.
    """

    def as_floats(ranks: Array) -> Array:
        return np.asarray(np.copysign(np.abs(ranks).view(np.float64), ranks))

    high = np.full(len(cuts), np.finfo(np.float32).max, np.float64).view(np.int64)
    low = -high
    with np.errstate(all="ignore"):
        for _ in range(64):
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
            reached = function(as_floats(middle)) >= cuts
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return np.maximum.accumulate(as_floats(high))
