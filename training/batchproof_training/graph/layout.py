"""Every tensor's type and shape, and which of its axes counts rows.

The graph is run at two batch sizes, and an axis whose length changes counts rows. That needs no
rule for any operator.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from batchproof.runtime.session import open_session, run_session, usable_cores
from batchproof.tensors import Array, Tensors, count_rows, take
from batchproof_training.graph.builder import Builder, Value
from batchproof_training.graph.evaluate import runtime_errors
from batchproof_training.graph.structure import Graph, Node

SIZES = (2, 3)
RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class Layout:
    dtype: np.dtype[Any]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # at each of SIZES
    # Whether the values come from the rows. If not, the tensor is made from shapes and constants,
    # and `values` has it at each of SIZES.
    from_rows: bool
    values: tuple[Array, ...] = ()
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
        """The shape with -1 where rows are counted."""
        return tuple(a if a == b else -1 for a, b in zip(*self.shapes, strict=False))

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

    @property
    def transposed(self) -> "Layout":
        return replace(self, shapes=(self.shapes[0][::-1], self.shapes[1][::-1]))

    def terms(self, axes: Sequence[int]) -> int:
        """The number of values in a sum along `axes`."""
        return prod(self.shapes[0][axis] for axis in axes)

    def owners(self, run: int) -> Array | None:
        """For each value in the run with `SIZES[run]` rows, the number of its row."""
        if not self.grows_with_rows or self.inner is None:
            return None
        shape = self.shapes[run]
        return (np.arange(prod(shape)) // (self.inner * self.row_step) % SIZES[run]).reshape(shape)

    def with_axes(self, count: int) -> "Layout":
        """The same rows, in a tensor that has this many more axes at its end."""
        small, large = ((*shape, *[1] * count) for shape in self.shapes)
        return replace(self, shapes=(small, large))

    @property
    def grows_with_rows(self) -> bool:
        """Whether one axis, and only one, is in proportion to the number of rows."""
        small, large = map(prod, self.shapes)
        return len(self.row_axes) == 1 and small * SIZES[1] == large * SIZES[0]


Layouts = dict[str, Layout]


def trace(graph: Graph, rows: Tensors, sizes: tuple[int, int] = SIZES, advice: str = "") -> Layouts:
    """The layout of every tensor. Sequences and maps have none."""
    from_rows = {spec.name for spec in graph.inputs}
    for node in graph.nodes:
        if node.op not in ("Shape", "Size") and from_rows.intersection(node.reads()):
            from_rows.update(node.outputs)

    with runtime_errors(advice):
        run = _tracer(graph, from_rows)
        small, large = (run(take(rows, np.arange(size) % count_rows(rows))) for size in sizes)
    layouts = {
        name: Layout(
            x.dtype,
            (x.shape, large[name].shape),
            name in from_rows,
            () if name in from_rows else (x, large[name]),
        )
        for name, x in small.items()
    }
    for node in graph.nodes:
        for name in node.outputs:
            if name in from_rows and name in layouts and layouts[name].grows_with_rows:
                read = [layouts[n] for n in node.inputs if n in from_rows and n in layouts]
                layouts[name] = replace(layouts[name], inner=_inner(node, read, layouts[name]))
    return layouts


def _tracer(graph: Graph, from_rows: set[str]) -> Callable[[Tensors], Tensors]:
    """A function that gives every tensor. Those from rows come back hollow, to save memory."""
    made = [name for node in graph.nodes for name in node.outputs if name]
    declared = open_session(
        replace(graph, outputs=made).to_model(weightless=True).SerializeToString()
    )
    tensors = [out.name for out in declared.get_outputs() if out.type.startswith("tensor")]
    traced = graph.copy()
    builder, hollow = Builder(traced, np.float32), {}
    for name in from_rows.intersection(tensors):
        x = Value(builder, name)
        hollow[name] = x.op("Shape").name, x.reshape(-1).cut(0, 0, 1).name
    whole = [name for name in tensors if name not in hollow]
    traced.outputs = [*whole, *chain.from_iterable(hollow.values())]
    session = open_session(traced.to_model().SerializeToString(), threads=usable_cores())

    def run(inputs: Tensors) -> Tensors:
        values = run_session(session, inputs)
        return (
            graph.constants
            | inputs
            | {name: values[name] for name in whole}
            | {
                name: np.broadcast_to(np.zeros((), values[first].dtype), values[shape].tolist())
                for name, (shape, first) in hollow.items()
            }
        )

    return run


def _inner(node: Node, read: list[Layout], made: Layout) -> int | None:
    if not read or not all(x.inner and x.grows_with_rows for x in read):
        return None
    if node.op in RESHAPES:  # It keeps the order of the values, and so how far apart rows are.
        inner, rest = divmod((read[0].inner or 1) * read[0].row_step, made.row_step or 1)
        return inner if inner and not rest and made.row_length % inner == 0 else None
    kept = {x.inner for x in read if x.row_length == made.row_length}
    return 1 if made.row_length == 1 else kept.pop() if len(kept) == 1 else None


def largest_row(layouts: Layouts) -> int:
    """The most values that a row has in any tensor."""
    return max(1, *(layout.row_size for layout in layouts.values() if layout.from_rows))
