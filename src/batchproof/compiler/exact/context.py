"""What an operator's exact form is given to work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from batchproof.compiler.analysis.layout import Layout, Layouts
from batchproof.compiler.analysis.row_checks import require_zero
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.float32_steps import find_roundings
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.tensors import Array


class NoExactFormError(Exception):
    """This use of an operator cannot be made exact. The message says what about it.

    Any further arguments are lines of detail.
    """

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


@dataclass(frozen=True)
class Site:
    """Where a product is made: what decides how much care it needs."""

    node: Node
    outputs: int  # a row
    bounded: bool
    ordinary: float
    split: bool


class Context:
    """The source graph, and the float64 graph that is being built from it."""

    def __init__(
        self,
        source: Graph,
        layouts: Layouts,
        bounded: set[str],
        ordinary: dict[str, float],
        *,
        split: bool,
    ) -> None:
        self.source = source
        self.layouts = layouts
        self.bounded = bounded
        self.ordinary = ordinary
        self.split = split
        self.roundings = find_roundings(source, {name: x.dtype for name, x in layouts.items()})
        floats = (c for c in source.constants.values() if c.dtype.kind == "f")
        self.has_infinity = any(np.isinf(constant).any() for constant in floats)
        names = {*source.outputs, *(spec.name for spec in source.inputs)}
        self.builder = Builder(
            Graph(source.inputs, [], labels=source.labels, lengths=source.lengths, taken=names),
            np.float64,
        )
        self.values: dict[str, Value] = {}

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

    def is_bounded(self, node: Node) -> bool:
        return node.output in self.bounded

    def site(self, node: Node) -> Site:
        outputs, ordinary = self.layouts[node.output].row_size, self.ordinary.get(node.output, 1.0)
        return Site(node, outputs, self.is_bounded(node), ordinary, self.split)

    def is_read(self, name: str) -> bool:
        return name in self.source.outputs or any(
            name in n.inputs for n in self.source.nodes if name
        )

    def require(self, condition: Value, node: Node) -> None:
        """Refuse the rows for which a node has no value. `condition` has its result's shape."""
        self.watch(condition.op("Where", 0.0, np.nan), node)

    def watch(self, value: Value, node: Node) -> Value:
        """Refuse the rows in which a node's result is not finite.

        What Max, Relu or ReduceMax make of a NaN depends on where it falls in a vector, so a NaN
        cannot be trusted to reach the output. `x - x` is 0 or NaN.
        """
        if (layout := self.layouts[node.output]).from_rows:
            message = f"The model's output overflows or is not a number, from {node} on."
            require_zero(value - value, layout, message)
        return value


Rule = Callable[[Context, Node], Value | Sequence[Value]]
