"""Every tensor's type and shape, and which of its axes counts rows.

The graph is run at two batch sizes, and an axis whose length changes counts rows. That needs no
rule for any operator. With an open length, those runs are at the longest, and a third at a short
one finds the axes that follow the length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import onnx

from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.evaluate import open_graph, runtime_errors
from batchproof.compiler.ir.graph import Graph, Node, computed_from
from batchproof.runtime.session import open_session
from batchproof.tensors import Array, Tensors, count_rows, take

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
    def grows_with_rows(self) -> bool:
        """Whether one axis, and only one, is in proportion to the number of rows."""
        small, large = map(prod, self.shapes)
        return len(self.row_axes) == 1 and small * SIZES[1] == large * SIZES[0]


Layouts = dict[str, Layout]


def find_layouts(
    graph: Graph, rows: Tensors, sizes: tuple[int, int] = SIZES, advice: str = ""
) -> Layouts:
    """The layout of every tensor. Sequences and maps have none."""
    from_rows = computed_from((spec.name for spec in graph.inputs), graph.nodes)
    with runtime_errors(advice):
        run = _tracer(graph, from_rows)
        batches = [take(rows, np.arange(size) % count_rows(rows)) for size in sizes]
        if graph.lengths:
            short, longest = graph.lengths
            batches = [stretch(graph, batch, longest) for batch in batches]
            batches.append(stretch(graph, batches[0], short))
        runs = list(map(run, batches))
    layouts = {
        name: Layout(
            x.dtype,
            (x.shape, runs[1][name].shape),
            name in from_rows,
            () if name in from_rows else tuple(values[name] for values in runs),
            runs[2][name].shape if graph.lengths else None,
        )
        for name, x in runs[0].items()
    }
    for node in graph.nodes:
        for name in node.outputs:
            if name in from_rows and name in layouts and layouts[name].grows_with_rows:
                read = [layouts[n] for n in node.inputs if n in from_rows and n in layouts]
                layouts[name] = replace(layouts[name], inner=_inner(node, read, layouts[name]))
    return layouts


def stretch(graph: Graph, rows: Tensors, length: int) -> Tensors:
    """The rows, cut or repeated to a length."""
    return rows | {
        name: rows[name].take(np.arange(length), axis, mode="wrap")
        for name, axis in graph.open_axes.items()
    }


def _tracer(graph: Graph, from_rows: set[str]) -> Callable[[Tensors], Tensors]:
    """A function that gives every tensor. Those from rows come back hollow, to save memory."""
    types = _tensor_types(graph)
    traced = graph.copy()
    builder = Builder(traced, np.float32)
    # onnxruntime works back from the last node, so in this order it frees each tensor early.
    hollow = [name for node in reversed(graph.nodes) for name in node.outputs if name in from_rows]
    shapes = {name: Value(builder, name).op("Shape").name for name in hollow if name in types}
    traced.outputs = [shapes.get(name, name) for name in types]
    run_traced = open_graph(traced) if types else lambda inputs: {}

    def run(inputs: Tensors) -> Tensors:
        values = run_traced(inputs)
        made = {
            name: np.broadcast_to(np.zeros((), dtype), values[shapes[name]].tolist())
            if name in shapes
            else values[name].copy()  # or it would keep the session's memory
            for name, dtype in types.items()
        }
        return graph.constants | inputs | made

    return run


def _tensor_types(graph: Graph) -> dict[str, np.dtype[Any]]:
    """The type of each computed tensor, from onnxruntime, which knows its own operators too."""
    made = [name for node in graph.nodes for name in node.outputs if name]
    model = replace(graph, outputs=made).to_model(weightless=True)
    return {
        output.name: onnx.helper.tensor_dtype_to_np_dtype(
            onnx.TensorProto.DataType.Value(output.type[len("tensor(") : -1].upper())
        )
        for output in open_session(model.SerializeToString()).get_outputs()
        if output.type.startswith("tensor(")
    }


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
