"""Opening a batch size that is fixed in reshapes and constants.

Each node is run on twice that many rows, and mended first where it names that size. At the fixed
size the graph computes what it did. That it is right at other sizes follows once its rows are shown
to be independent.
"""

from math import prod

import numpy as np

from batchproof.compiler.analysis.batch_axis import find_layouts
from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.compiler.ir.execute import run_in_runtime
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind
from batchproof.errors import BatchproofError
from batchproof.tensors import Array, Tensors, count_rows, take

OPEN_THE_BATCH = "If its batch size is fixed somewhere inside, export it with a dynamic batch axis."


def open_batch(graph: Graph, rows: Tensors, fixed_batch: int) -> Graph:
    opened, layouts = graph.copy(), find_layouts(graph, rows, (fixed_batch, fixed_batch))
    doubled = take(rows, np.arange(2 * fixed_batch) % count_rows(rows))
    _Opener(opened, layouts, fixed_batch).open(doubled)
    return opened


def reshape_to(graph: Graph, node: Node, shape: tuple[int, ...]) -> None:
    target = graph.add_constant(integers(shape), "shape")
    node.op, node.inputs, node.attrs = "Reshape", [node.inputs[0], target], {}


class _Opener:
    def __init__(self, graph: Graph, layouts: Layouts, fixed_batch: int) -> None:
        self.graph, self.layouts, self.fixed_batch = graph, layouts, fixed_batch
        self.builder = Builder(graph, np.float32)
        self.doubled: Tensors = {}
        # For a tensor with rows: their axis, and how many places on it a row has side by side.
        self.rows: dict[str, tuple[int, int]] = {}

    def open(self, inputs: Tensors) -> None:
        graph = self.graph
        self.doubled, self.rows = dict(inputs), dict.fromkeys(inputs, (0, 1))
        last_read = {name: node for node in graph.nodes for name in node.reads()}
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            done = len(graph.nodes)
            inner = self._mend(node)  # which may add nodes
            graph.nodes.append(node)
            for step in graph.nodes[done:]:
                self._run(step, node)
            self._find_rows(node, inner)
            for name in node.reads():
                if last_read.get(name) is node:
                    self.doubled.pop(name, None)

    def _run(self, step: Node, node: Node) -> None:
        known = self.graph.constants | self.doubled
        try:
            feed = {name: known[name] for name in step.reads() if name in known}
            self.doubled |= run_in_runtime(self.graph, step, feed)
        except BatchproofError:
            raise BatchproofError(
                f"Cannot export: the file fixes a batch of {self.fixed_batch}, and export cannot "
                f"open it at {node}. Export the model with a dynamic batch axis."
            ) from None

    def _find_rows(self, node: Node, inner: int) -> None:
        for name in self.layouts.keys() & node.outputs:
            shapes = zip(self.layouts[name].shape, self.doubled[name].shape, strict=False)
            if axes := [axis for axis, (a, b) in enumerate(shapes) if a != b]:
                length = self.layouts[name].shape[axes[0]]
                self.rows[name] = axes[0], 1 if length == self.fixed_batch else inner

    def _mend(self, node: Node) -> int:
        """Returns how many places a row has side by side in the result."""
        source = next((name for name in node.inputs if name in self.rows), None)
        kind = operator_for(node).kind
        sized_by_rows = kind is Kind.RESHAPE and node.input(1) in self.rows
        if source is None or node.output not in self.layouts or sized_by_rows:
            return 1
        (axis, inner), before = self.rows[source], self.layouts[source].shape
        shape = self.layouts[node.output].shape
        if kind is Kind.RESHAPE and source == node.inputs[0]:
            return self._reshape(node, shape, inner * prod(before[axis + 1 :]))
        if node.op == "Expand" and source == node.inputs[0]:
            target = np.array(shape)
            target[axis - len(before)] = 1
            node.inputs[1] = self.builder.value(target).name
        elif node.op == "Resize" and node.input(3) and "axes" not in node.attrs:
            node.inputs[3] = self.builder.value(integers(shape[2:])).name
            node.attrs["axes"] = list(range(2, len(shape)))
        for index in range(len(node.inputs)):
            self._mend_constant(node, index, source)
        return inner

    def _mend_constant(self, node: Node, index: int, source: str) -> None:
        """Cut a constant that has a copy for each row to one copy, which is broadcast or expanded.

        `source` is an input that has rows.
        """
        layout = self.layouts.get(node.inputs[index])
        if node.inputs[index] in self.rows or layout is None or (value := layout.value) is None:
            return
        kind = operator_for(node).kind
        broadcasts = kind is Kind.ELEMENTWISE or (node.op, index) == ("Gemm", 2)
        # A recurrent layer's inputs 4 to 6 are its lengths and its first state.
        needs_expanding = node.op == "Concat" or (kind is Kind.RECURRENT and index in (4, 5, 6))
        if not (broadcasts or needs_expanding):
            return
        (axis, _), shape = self.rows[source], self.layouts[source].shape
        own_axis = max(0, min(axis, value.ndim - 1)) if needs_expanding else axis - len(shape)
        row = _one_row(value, own_axis, shape[axis])
        if row is None:
            return
        constant = Value(self.builder, self.graph.add_constant(row, "row"))
        if needs_expanding:
            count = Value(self.builder, source).op("Shape", start=axis, end=axis + 1)
            ones = self.builder.value(np.ones(value.ndim - 1 - own_axis, np.int64))
            constant = constant.op("Expand", self.builder.concat([count, ones], 0))
        node.inputs[index] = constant.name

    def _reshape(self, node: Node, shape: tuple[int, ...], stride: int) -> int:
        """Rows lie `stride` values apart. An axis of their own is the likeliest place for them."""
        places = {}  # For each axis that could hold the rows: how many places each has on it.
        for axis, size in enumerate(shape):
            step = prod(shape[axis + 1 :]) or 1
            if stride % step == 0 and size % (self.fixed_batch * stride // step or 1) == 0:
                places[axis] = stride // step
        if not places:
            return 1
        own = [axis for axis in places if shape[axis] == self.fixed_batch]
        axis = own[0] if own else max(places, key=lambda axis: (axis < len(shape) - 1, axis))
        reshape_to(self.graph, node, (*shape[:axis], -1, *shape[axis + 1 :]))
        return places[axis]


def _one_row(value: Array, axis: int, length: int) -> Array | None:
    """A constant's first row, if it has `length` along `axis` and they are all the same."""
    if not -value.ndim <= axis < value.ndim or value.shape[axis] != length:
        return None
    first: Array = value.take([0], axis)
    return first if (value == first).all() else None
