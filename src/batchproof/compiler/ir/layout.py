"""A tensor's type and shape, and which of its axes counts rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from batchproof.tensors import Array

SIZES = (2, 3)


@dataclass(frozen=True)
class Layout:
    dtype: np.dtype[Any]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # at each of SIZES
    # Whether the values come from the rows. If not, the tensor is made from shapes and constants,
    # and `values` has it at each of SIZES.
    from_rows: bool
    values: tuple[Array, ...] = ()
    short: tuple[int, ...] | None = None  # the shape in the run with short rows
    # Where rows share their axis with others, as [outer * rows * inner], the inner length.
    # None if it is not known which values are whose.
    inner: int | None = 1

    @property
    def value(self) -> Array | None:
        """The tensor's value, if it is the same in every run."""
        if not self.values:
            return None
        first, *others = self.values
        return first if all(x is first or np.array_equal(x, first) for x in others) else None

    @property
    def row_axes(self) -> list[int]:
        return [axis for axis, (a, b) in enumerate(zip(*self.shapes, strict=False)) if a != b]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape with -1 where it follows the rows or their length."""
        return tuple(sizes[0] if len({*sizes}) == 1 else -1 for sizes in self.sizes)

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        """For each axis, its length in each run."""
        return list(zip(*self.shapes, self.short or self.shapes[0], strict=False))

    def is_open(self, *axes: int) -> bool:
        """Whether any of these axes follows the rows' length."""
        return any(self.sizes[axis][0] != self.sizes[axis][2] for axis in axes)

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    @property
    def row_size(self) -> int:
        """The number of values that each row has in this tensor."""
        return prod(self.shapes[0]) // SIZES[0]

    @property
    def row_length(self) -> int:
        """The number of places that each row has on the axis that counts rows."""
        return self.shapes[0][self.row_axes[0]] // SIZES[0]

    @property
    def rows_first(self) -> bool:
        """Whether the first axis counts rows, and nothing else."""
        return self.row_axes == [0] and (self.shapes[0][0], self.shapes[1][0]) == SIZES

    @property
    def row_step(self) -> int:
        """The number of values from one of those places to the next."""
        return prod(self.shapes[0][self.row_axes[0] + 1 :])

    def reshaped(self, change: Callable[[tuple[int, ...]], tuple[int, ...]]) -> "Layout":
        """The same rows, in a tensor whose shape is `change` of this one's."""
        shapes = change(self.shapes[0]), change(self.shapes[1])
        return replace(self, shapes=shapes, short=self.short and change(self.short))

    @property
    def as_matrix(self) -> "Layout":
        """The same tensor with all its axes but the last as one."""
        matrix = self.reshaped(lambda shape: (prod(shape[:-1]), shape[-1]))
        if not self.grows_with_rows or self.inner is None:
            return matrix
        return replace(matrix, inner=self.inner * self.row_step // max(1, self.shapes[0][-1]))

    @property
    def transposed(self) -> "Layout":
        return self.reshaped(lambda shape: shape[::-1])

    def terms(self, axes: Sequence[int]) -> int:
        """The most values in a sum along `axes`."""
        return prod(self.shapes[0][axis] for axis in axes)

    def owners(self, run: int) -> Array | None:
        """For each value in the run with `SIZES[run]` rows, the number of its row."""
        if not self.grows_with_rows or self.inner is None:
            return None
        shape = self.shapes[run]
        return (np.arange(prod(shape)) // (self.inner * self.row_step) % SIZES[run]).reshape(shape)

    @property
    def rows_known(self) -> bool:
        """Whether a graph can tell which row each value belongs to, and so check the rows."""
        if not self.grows_with_rows or self.inner is None:
            return False
        outer = self.row_length // self.inner
        return not (self.is_open(*self.row_axes) and min(outer, self.inner) > 1)

    @property
    def grows_with_rows(self) -> bool:
        """Whether one axis, and only one, is in proportion to the number of rows."""
        small, large = map(prod, self.shapes)
        return len(self.row_axes) == 1 and small * SIZES[1] == large * SIZES[0]


Layouts = dict[str, Layout]


def largest_row(layouts: Layouts) -> int:
    """The most values that a row has in any tensor."""
    return max(1, *(layout.row_size for layout in layouts.values() if layout.from_rows))
