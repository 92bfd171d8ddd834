"""Every tensor's type and shape, and which of its axes counts rows.

The graph is run at two batch sizes, and an axis whose length changes counts rows. That needs no
rule for any operator.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from batchproof.graphs.tracing import open_traced
from batchproof.runtime.session import run_session
from batchproof.tensors import Array, Tensors, count_rows, take
from batchproof_training.graph.evaluate import runtime_errors
from batchproof_training.graph.structure import Graph

SIZES = (2, 3)
RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class Layout:
    dtype: np.dtype[Any]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # at each of SIZES
    # Whether the values come from the rows. If not, the tensor is made from shapes and constants,
    # and `value` is set if the batch size does not change it.
    from_rows: bool
    value: Array | None = None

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

    runs = []
    with runtime_errors(advice):
        session = open_traced(graph.to_model())
        for size in sizes:
            inputs = take(rows, np.arange(size) % count_rows(rows))
            values = graph.constants | inputs | run_session(session, inputs)
            runs.append({
                name: (value.dtype, value.shape, None if name in from_rows else value)
                for name, value in values.items()
                if isinstance(value, np.ndarray)
            })  # fmt: skip
    layouts = {}
    for name, (dtype, shape, value) in runs[0].items():
        _, other_shape, other = runs[1][name]
        fixed = (
            value is not None
            and other is not None
            and (value is other or np.array_equal(value, other))
        )
        layouts[name] = Layout(
            dtype, (shape, other_shape), name in from_rows, value if fixed else None
        )
    return layouts


def largest_row(layouts: Layouts) -> int:
    """The most values that a row has in any tensor."""
    return max(1, *(layout.row_size for layout in layouts.values() if layout.from_rows))
