"""Graph nodes written as formulas: `(x + c) - c` adds an Add and a Sub."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchproof.compiler.ir.graph import Graph, Node, onnx_type
from batchproof.tensors import Array

END = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph being built, and what is known of it that can save a node."""

    builder: "Builder"
    name: str
    nonnegative: bool = False
    # The same values as a matrix whose first axis is this tensor's last, and this tensor's shape
    # without that axis. Whichever form goes unread is pruned.
    transposed: "Value | None" = None
    leading: "Value | None" = None

    # Without this, `array * value` would make an array of nodes.
    __array_ufunc__ = None

    def __add__(self, other: "Operand") -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        both_nonnegative = self.nonnegative and isinstance(other, Value) and other.nonnegative
        return self.op("Mul", other).known_nonnegative(both_nonnegative)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.op("Div", other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.op("Sub", other, self)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.op("Div", other, self)

    def __neg__(self) -> "Value":
        return self.op("Neg")

    def __abs__(self) -> "Value":
        return self if self.nonnegative else self.op("Abs").known_nonnegative()

    def op(self, op: str, *others: "Operand | None", **attrs: Any) -> "Value":
        return self.builder.op(op, self, *others, **attrs)

    def known_nonnegative(self, known: bool = True) -> "Value":
        return replace(self, nonnegative=known)

    def each(self, function: Callable[["Value"], "Value"]) -> "Value":
        """A function of single values, in both forms."""
        transposed = self.transposed and function(self.transposed)
        return replace(function(self), transposed=transposed, leading=self.leading)

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", to=onnx_type(dtype))

    def clip(self, low: "Operand", high: "Operand") -> "Value":
        """Max and Min take vectors, and onnxruntime cannot load a float64 Relu before a Clip."""
        return self.op("Max", low).op("Min", high)

    def reshape(self, *shape: int) -> "Value":
        return self.op("Reshape", integers(shape)).known_nonnegative(self.nonnegative)

    def cut(self, axis: int, start: int, end: int = END, step: int = 1) -> "Value":
        return self.op("Slice", *(integers([n]) for n in (start, end, axis, step)))

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", integers(axes)).known_nonnegative(self.nonnegative)

    def squeeze(self, *axes: int) -> "Value":
        return self.op("Squeeze", integers(axes)).known_nonnegative(self.nonnegative)

    def reduce(self, op: str, axes: Sequence[int], *, keep: bool = True) -> "Value":
        return self.op(op, integers(axes), keepdims=int(keep))


Operand = Value | Array | float


class Builder:
    """Appends nodes to a graph. Float constants are stored as `dtype`, each once."""

    def __init__(self, graph: Graph, dtype: type[np.floating[Any]]) -> None:
        self.graph = graph
        self.dtype = dtype
        self._constants: dict[object, str] = {}

    def op(self, op: str, *operands: Operand | None, **attrs: Any) -> Value:
        inputs = ["" if operand is None else self.value(operand).name for operand in operands]
        node = Node(op, inputs, [self.graph.fresh(op.lower())], attrs)
        self.graph.nodes.append(node)
        return Value(self, node.output)

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand)
        if array.dtype.kind == "f" or isinstance(operand, int):
            array = array.astype(self.dtype, copy=False)
        return self.exactly(array)

    def exactly(self, value: Array | np.generic, hint: str = "constant") -> Value:
        """A constant in its own type."""
        array = np.asarray(value)
        key = hint, array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            self._constants[key] = self.graph.add_constant(array, hint)
        return Value(self, self._constants[key])

    def several(self, count: int, op: str, *operands: Operand, **attrs: Any) -> list[Value]:
        """A node with `count` outputs."""
        self.op(op, *operands, **attrs)
        outputs = self.graph.nodes[-1].outputs
        outputs += [self.graph.fresh(op.lower()) for _ in range(count - 1)]
        return [Value(self, name) for name in outputs]

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def name(self, value: Value, name: str) -> None:
        """Give the tensor that was just computed a name of our choosing."""
        last = self.graph.nodes[-1] if self.graph.nodes else None
        if last is None or last.outputs != [value.name]:
            value.op("Identity")
        self.graph.nodes[-1].outputs = [name]

    def name_output(self, value: Value, name: str) -> None:
        self.name(value, name)
        self.graph.outputs = [*self.graph.outputs, name]


def integers(values: Sequence[int] | Array) -> Array:
    return np.array(values, np.int64)
