"""All that the compiler knows of one ONNX operator. Every default is the safe one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from batchproof.compiler.exact.context import Context
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layout, Layouts
from batchproof.tensors import Array


class Kind(Enum):
    OTHER = auto()  # Nothing is assumed of it.
    RESHAPE = auto()  # keeps the values, and their order
    MOVE = auto()  # copies values to other places
    LOOKUP = auto()  # copies the values that its second input picks
    SHAPE = auto()  # reads only its input's shape
    FILL = auto()  # makes a tensor from sizes
    ELEMENTWISE = auto()  # each result comes from the values in the same place, after broadcasting
    PICK = auto()  # finds the largest or least values along some axes
    SUM = auto()  # adds values along some axes, as a norm or a softmax does too
    PRODUCT = auto()  # multiplies its first two inputs as matrices
    RECURRENT = auto()
    TREES = auto()


class Rounding(Enum):
    """How the source's own node rounds a float result."""

    NEVER = auto()  # It needs no more digits than its operands have.
    IEEE = auto()  # It rounds one way on every machine.
    VARIES = auto()  # Its last bit depends on the library or the processor.


class Linear(Enum):
    """Which inputs may vary, with the others constant, for the result to be linear in them."""

    NO = auto()
    FIRST = auto()
    ANY_ONE = auto()
    ALL = auto()


@dataclass(frozen=True)
class Use:
    """A node in its graph, with a bound on the magnitudes in each tensor before it."""

    node: Node
    graph: Graph
    layouts: Layouts
    bounds: Mapping[str, float] = field(default_factory=dict)

    def bound(self, index: int) -> float:
        """The bound on an input, or 0 if that input is left out."""
        return self.bound_of(self.node.input(index))

    def bound_of(self, name: str) -> float:
        return self.bounds.get(name, np.inf) if name else 0.0

    def constant(self, index: int) -> Array | None:
        return self.graph.constants.get(self.node.input(index))

    @property
    def x(self) -> Layout:
        """Of the first input."""
        return self.layouts[self.node.inputs[0]]

    @property
    def y(self) -> Layout:
        """Of the first output."""
        return self.layouts[self.node.output]


class Example:
    """A small graph from `x` to `y`, in ONNX's text syntax, from which the tests are made.

    A tuple is the shape of random floats, which for `x` is a row's. Any other value is a constant.
    """

    def __init__(self, body: str, *, opset: int = 20, **inputs: Any) -> None:
        self.body, self.opset, self.inputs = body, opset, {"x": (8,)} | inputs


def unbounded(use: Use) -> float:
    return np.inf


def at_most(bound: float) -> Callable[[Use], float]:
    return lambda use: bound


def first_bound(use: Use) -> float:
    return use.bound(0)


def largest_bound(use: Use) -> float:
    return max(map(use.bound_of, use.node.inputs))


def no_axes(use: Use) -> Sequence[int]:
    return ()


def along_axis(default: int) -> Callable[[Use], Sequence[int]]:
    return lambda use: [use.node.attrs.get("axis", default)]


def within_a_row(use: Use) -> Sequence[int]:
    """All the axes but the first, which such an operator takes to count rows."""
    return range(1, use.x.rank)


def always(use: Use) -> bool:
    return True


def never(use: Use) -> bool:
    return False


@dataclass(frozen=True)
class Operator:
    kind: Kind = Kind.OTHER
    # Its exact form. A model with an operator that has none is served in float32.
    lower: Callable[[Context, Node], Value | Sequence[Value]] | None = None
    example: Example | None = None
    # The largest magnitude in any of its outputs. What follows an unbounded one is checked as the
    # model runs.
    bound: Callable[[Use], float] = unbounded
    # The axes of its first input along which it combines or moves values. One that is left out
    # shows in export's trial of batches.
    axes: Callable[[Use], Sequence[int]] = no_axes
    rounding: Rounding = Rounding.VARIES
    linear: Linear = Linear.NO
    # Below full precision: whether its exact form holds in float32 too.
    in_float32: Callable[[Use], bool] = never
    # The inputs whose values it copies, if it `moves`. None stands for all of them.
    data: Sequence[int] | None = (0,)
    decides: bool = False  # A float's last digits can change its result by a whole step.
    partial: bool = False  # It gives NaN for some ordinary values.
    takes_sizes: bool = False  # It may read the batch size, which only sizes its result.
    # If devices disagree on some integers in its second input: a check, and a harmless substitute.
    guard: Callable[[Builder, Node, Layouts], Value] | None = None
    # False if `onnx.reference` takes minutes over it on an image, or ignores some of its options.
    float64_reference: bool = True
    domain: str = ""

    @property
    def moves(self) -> bool:
        return self.kind in (Kind.RESHAPE, Kind.MOVE, Kind.LOOKUP)

    @property
    def sums(self) -> bool:
        return self.kind in (Kind.SUM, Kind.PRODUCT, Kind.RECURRENT)

    def data_inputs(self, node: Node) -> list[str]:
        names = node.inputs if self.data is None else map(node.input, self.data)
        return [name for name in names if name]

    def is_linear_in(self, node: Node, varying: Sequence[str]) -> bool:
        match self.linear:
            case Linear.FIRST:
                return list(varying) == node.inputs[:1]
            case Linear.ANY_ONE:
                return len(varying) == 1
        return self.linear is Linear.ALL
