"""What an operator's exact form is given to work with."""

from collections.abc import Callable, Sequence

import numpy as np

from batchproof.tensors import Array
from batchproof_training.graph.builder import Builder, Value
from batchproof_training.graph.layout import Layout, Layouts
from batchproof_training.graph.structure import Graph, Node


class NoExactFormError(Exception):
    """This use of an operator cannot be made exact. The message says what about it."""


class Context:
    """The source graph, and the float64 graph that is being built from it."""

    def __init__(self, source: Graph, layouts: Layouts, *, split: bool) -> None:
        self.source = source
        self.layouts = layouts
        self.split = split
        names = {*source.outputs, *(spec.name for spec in source.inputs)}
        self.builder = Builder(
            Graph(source.inputs, [], labels=source.labels, taken=names), np.float64
        )
        self.values: dict[str, Value] = {}
        # For each row, 0 if all is well and NaN if some value was not finite.
        self.faults: list[Value] = []

    def value(self, name: str) -> Value:
        if name not in self.values:
            self.values[name] = self.builder.value(self.constant(name))
        return self.values[name]

    def constant(self, name: str, default: float | None = None) -> Array:
        """A constant input, with floats in float64, or `default` if it is left out."""
        if not name and default is not None:
            return np.array(default)
        if name not in self.source.constants:
            raise NoExactFormError("an input that must be a constant is computed")
        value = self.source.constants[name]
        return self.source.wide(name) if value.dtype.kind == "f" else value

    def is_constant(self, name: str) -> bool:
        return name in self.source.constants

    def first(self, node: Node) -> tuple[Value, Layout]:
        return self.value(node.inputs[0]), self.layouts[node.inputs[0]]

    def watch(self, value: Value, node: Node) -> Value:
        """Mark the rows in which a node's result is not finite.

        What Max, Relu or ReduceMax make of a NaN depends on where it falls in a vector, so a NaN
        cannot be trusted to reach the output. `x - x` is 0 or NaN, and so is its sum in any order.
        """
        layout = self.layouts[node.output]
        if layout.row_axes != [0]:
            raise NoExactFormError("it can overflow, and rows are not on its first axis")
        width = layout.row_size
        self.faults.append((value - value).reshape(-1, width).reduce("ReduceSum", [1]))
        return value


Rule = Callable[[Context, Node], Value | Sequence[Value]]
