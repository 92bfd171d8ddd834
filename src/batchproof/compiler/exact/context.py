"""What an operator's exact form is given to work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from batchproof.compiler.analysis.float32_steps import find_roundings
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layout, Layouts
from batchproof.compiler.ir.row_checks import require_zero
from batchproof.compiler.lowering.narrow import LARGEST_FLOAT32, LARGEST_OPERAND, Narrowing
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
    # Below full precision: the bytes for each value, the factor for each channel of the input, and
    # whether a row could make that input too large for float32.
    bytes: int = 0
    factors: Array | None = None
    may_overflow: bool = False


class Context:
    """The source graph, and the exact graph that is being built from it."""

    def __init__(
        self,
        source: Graph,
        layouts: Layouts,
        bounded: set[str],
        ordinary: dict[str, float],
        narrowing: Narrowing,
        *,
        split: bool,
    ) -> None:
        self.source = source
        self.layouts = layouts
        self.bounded = bounded
        self.ordinary = ordinary
        self.narrowing = narrowing
        self.split = split
        self.roundings = find_roundings(source, {name: x.dtype for name, x in layouts.items()})
        floats = (c for c in source.constants.values() if c.dtype.kind == "f")
        self.has_infinity = any(np.isinf(constant).any() for constant in floats)
        names = {*source.outputs, *(spec.name for spec in source.inputs)}
        graph = Graph(source.inputs, [], labels=source.labels, lengths=source.lengths, taken=names)
        self._builders = Builder(graph, np.float64), Builder(graph, np.float32)
        self.is_narrow = False  # whether the node at hand works in float32
        self.values: dict[str, Value] = {}

    @property
    def builder(self) -> Builder:
        return self._builders[self.is_narrow]

    @property
    def lowest(self) -> float:
        return float(np.finfo(self.builder.dtype).min)

    def value(self, name: str) -> Value:
        """A tensor, with its floats in the type that the node at hand works in."""
        if name not in self.values:
            return self.builder.value(self.constant(name))
        x = self.values[name]
        if x.builder is self.builder:
            return x
        if self.layouts[name].dtype.kind == "f":
            huge = self.is_narrow and self.narrowing.bounds.get(name, np.inf) > LARGEST_FLOAT32
            if huge and not self.has_infinity:
                x = x.clip(-LARGEST_FLOAT32, LARGEST_FLOAT32)
            x = x.cast(self.builder.dtype)
        return Value(self.builder, x.name, self.values[name].nonnegative)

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
        site = Site(node, outputs, self.is_bounded(node), ordinary, self.split)
        narrowing = self.narrowing
        if not self.is_narrow:
            return site
        return replace(
            site,
            bytes=2 if narrowing.precision == "int16" else 1,
            factors=narrowing.factors.get(node.output),
            may_overflow=narrowing.bounds.get(node.inputs[0], np.inf) > LARGEST_OPERAND,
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
