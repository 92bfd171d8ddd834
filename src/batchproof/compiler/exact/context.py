"""What an operator's exact form is given to work with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from batchproof.bundle.manifest import Precision
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layout, Layouts
from batchproof.compiler.ir.row_checks import require_zero
from batchproof.tensors import Array

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# Values with a bound up to this are called bounded. No value that goes into bytes is larger.
LARGEST_OPERAND = 2.0**40


class NoExactFormError(Exception):
    """This use of an operator cannot be made exact. The message says what about it.

    Any further arguments are lines of detail.
    """

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


@dataclass(frozen=True)
class ByteInput:
    """How a product's input is fitted into bytes."""

    factors: Array  # Each channel is multiplied by its own, and its weights are divided by it.
    limit: float  # After that, a row with a larger value is refused.


@dataclass(frozen=True)
class Narrowing:
    """What works below full precision. Nodes are known by their first output."""

    precision: Precision = "full"
    nodes: frozenset[str] = frozenset()  # those in float32
    bounds: Mapping[str, float] = field(default_factory=dict)  # given the limits of the bytes
    byte_inputs: Mapping[str, ByteInput] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """Where a product is made: what decides how much care it needs."""

    node: Node
    outputs: int  # a row
    bounds: tuple[float, ...]  # of each operand that is not a constant
    ordinary: float
    split: bool
    bytes: int = 0  # for each value, below full precision
    byte_input: ByteInput | None = None

    @property
    def bounded(self) -> bool:
        return max(self.bounds) <= LARGEST_OPERAND


class Context:
    """The source graph, and the exact graph that is being built from it."""

    def __init__(
        self,
        source: Graph,
        layouts: Layouts,
        bounds: Mapping[str, float],
        ordinary: Mapping[str, float],
        narrowing: Narrowing,
        *,
        split: bool,
    ) -> None:
        self.source = source
        self.layouts = layouts
        self.bounds = bounds
        self.ordinary = ordinary
        self.narrowing = narrowing
        self.split = split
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
        return self.bounds[node.output] <= LARGEST_OPERAND

    def site(self, node: Node) -> Site:
        layout = self.layouts[node.output]
        bounds = [self.bounds[name] for name in node.inputs[:2] if not self.is_constant(name)]
        count = 2 if self.narrowing.precision == "int16" else 1
        return Site(
            node,
            layout.row_size,
            # If no row has a part in it, export's own trials see all the values that it can have.
            tuple(bounds) if bounds and layout.from_rows else (0.0,),
            self.ordinary.get(node.output, 1.0),
            self.split,
            count if self.is_narrow else 0,
            self.narrowing.byte_inputs.get(node.output),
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
