"""Operators that move values, or that work with shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from batchproof.compiler.exact.context import Context, NoExactFormError
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.ir.row_checks import require
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Linear,
    Operator,
    Rounding,
    Use,
    along_axis,
    always,
    first_bound,
    largest_bound,
)


def unchanged(context: Context, node: Node) -> list[Value]:
    """The same node, with its floats in the type that it works in."""
    graph = context.builder.graph
    inputs = [context.value(name).name if name else "" for name in node.inputs]
    outputs = [graph.fresh(node.op.lower()) for _ in node.outputs]
    graph.nodes.append(Node(node.op, inputs, outputs, node.attrs))
    keeps_sign = node.op in ("Reshape", "Transpose") and context.value(node.inputs[0]).nonnegative
    return [Value(context.builder, name, keeps_sign) for name in outputs]


def constant_of_shape(context: Context, node: Node) -> Value:
    value = numpy_helper.to_array(node.attrs["value"]) if node.attrs else np.float32(0)
    return context.builder.op("Expand", np.reshape(value, ()), context.value(node.inputs[0]))


def arange(context: Context, node: Node) -> Value:
    """Runtimes add or multiply the step, which is the same only for whole numbers."""
    start, _, step = (context.layouts[name].value for name in node.inputs)
    is_float = context.layouts[node.output].dtype.kind == "f"
    if is_float and any(x is None or x % 1 for x in (start, step)):
        raise NoExactFormError("its step is not a fixed whole number")
    return unchanged(context, node)[0]


def gather(context: Context, node: Node) -> Value:
    """A table of float32 stays so, and only what is picked from it is widened."""
    table = context.source.constants.get(node.inputs[0])
    if (
        table is None
        or context.is_narrow
        or table.dtype != np.float32
        or node.inputs[0] in context.source.precise
    ):
        return unchanged(context, node)[0]
    kept = context.builder.exactly(table)
    return kept.op("Gather", context.value(node.inputs[1]), **node.attrs).cast(np.float64)


def pad(context: Context, node: Node) -> Value:
    if node.attrs.get("mode") == b"wrap":
        raise NoExactFormError("it wraps round")
    return unchanged(context, node)[0]


def guard_index(builder: Builder, node: Node, layouts: Layouts) -> Value:
    """An index out of range is an error on the CPU, and gives zeros on CUDA."""
    data, rows = (layouts[name] for name in node.inputs[:2])
    index = Value(builder, node.inputs[1])
    if node.op.endswith("ND"):  # The last axis of the indices has one for each of several axes.
        first = node.attrs.get("batch_dims", 0) % data.rank
        end = first + rows.shape[-1]
    else:
        first = node.attrs.get("axis", 0) % data.rank
        end = first + 1
    sizes = data.shape[first:end]
    if _most_positions(builder.graph, index.name, layouts) <= min(sizes):
        return index
    if len(sizes) == 1 and sizes[0] >= 0:
        size = builder.value(np.array(sizes[0], rows.dtype))
        takes = f", which takes {-sizes[0]} to {sizes[0] - 1}"
    else:
        size = Value(builder, node.inputs[0]).op("Shape", start=first, end=end).cast(rows.dtype)
        takes = ""
    valid = index.op("GreaterOrEqual", -size).op("And", index.op("Less", size))
    require(valid, rows, f"An index is out of range for {node}{takes}.")
    return valid.op("Where", index, np.zeros((), rows.dtype))


def _most_positions(graph: Graph, name: str, layouts: Layouts) -> float:
    """How many values an index can have, if it comes from an ArgMax as a label's does."""
    node = graph.producer(name)
    while node and node.op in ("Identity", "Reshape"):
        node = graph.producer(node.inputs[0])
    if node is None or node.op not in ("ArgMax", "ArgMin") or node.inputs[0] not in layouts:
        return np.inf
    return layouts[node.inputs[0]].terms([node.attrs.get("axis", 0)])


def _joined_axis(use: Use) -> Sequence[int]:
    """That of a Concat or a Split, unless it has only one part."""
    node = use.node
    return [node.attrs.get("axis", 0)] if len(node.inputs + node.outputs) > 2 else []


def _strided_axes(use: Use) -> Sequence[int]:
    """Those along which a Slice skips values, or turns them round."""
    axes, steps = use.constant(3), use.constant(4)
    if steps is None:
        return []
    if axes is None:
        axes = np.arange(steps.size)
    return [int(axis) for axis in axes[steps != 1]]


def _moving(
    example: Example,
    kind: Kind = Kind.MOVE,
    lower: Callable[[Context, Node], Value | Sequence[Value]] = unchanged,
    **facts: Any,
) -> Operator:
    usual: dict[str, Any] = {"bound": first_bound, "linear": Linear.FIRST, "in_float32": always}
    return Operator(kind, lower, example, rounding=Rounding.NEVER, **(usual | facts))


_IMAGE = (4, 4, 4)

OPERATORS = {
    "Flatten": _moving(Example("y = Flatten(x)", x=(2, 4)), Kind.RESHAPE),
    "Reshape": _moving(Example("y = Reshape(x, s)", s=[0, 2, 4]), Kind.RESHAPE, takes_sizes=True),
    "Squeeze": _moving(Example("y = Squeeze(x, axes)", x=(8, 1), axes=[2]), Kind.RESHAPE),
    "Unsqueeze": _moving(Example("y = Unsqueeze(x, axes)", axes=[1]), Kind.RESHAPE),
    "Concat": _moving(
        Example("s = Shape(x); b = Expand(z, s); y = Concat<axis=1>(x, b)", z=(8,)),
        bound=largest_bound,
        axes=_joined_axis,
        linear=Linear.ALL,
        data=None,
    ),
    "DepthToSpace": _moving(Example("y = DepthToSpace<blocksize=2>(x)", x=_IMAGE)),
    "Expand": _moving(Example("y = Expand(x, s)", x=(1, 8), s=[1, 2, 1]), takes_sizes=True),
    "Identity": _moving(Example("y = Identity(x)")),
    "Pad": _moving(
        Example("y = Pad(x, pads, fill)", pads=[0, 1, 0, 2], fill=()),
        lower=pad,
        bound=lambda use: max(use.bound(0), use.bound(2)),
        data=(0, 2),
    ),
    "Slice": _moving(
        Example("y = Slice(x, start, end, axis)", start=[0], end=[6], axis=[1]),
        axes=_strided_axes,
        takes_sizes=True,
    ),
    "SpaceToDepth": _moving(Example("y = SpaceToDepth<blocksize=2>(x)", x=_IMAGE)),
    "Split": _moving(Example("rest, y = Split<axis=1, num_outputs=2>(x)"), axes=_joined_axis),
    "Tile": _moving(Example("y = Tile(x, times)", times=[1, 2]), takes_sizes=True),
    "Transpose": _moving(Example("y = Transpose<perm=[0,2,1]>(x)", x=(2, 4))),
    "Trilu": _moving(Example("y = Trilu(x)", x=(3, 3))),
    "Gather": _moving(
        Example("y = Gather<axis=1>(x, picks)", picks=[0, 5, 2, 2]),
        Kind.LOOKUP,
        gather,
        axes=along_axis(0),
        guard=guard_index,
    ),
    "GatherElements": _moving(
        Example("i = ArgMax<axis=1>(x); y = GatherElements<axis=1>(x, i)", x=(2, 4)),
        Kind.LOOKUP,
        axes=along_axis(0),
        guard=guard_index,
    ),
    "GatherND": _moving(
        Example(
            "m = ReduceMax<keepdims=0>(x, last); i = ArgMax<axis=1>(m); "
            "y = GatherND<batch_dims=1>(x, i)",
            x=(2, 4),
            last=[2],
        ),
        Kind.LOOKUP,
        axes=lambda use: range(use.node.attrs.get("batch_dims", 0), use.x.rank),
        guard=guard_index,
    ),
    "Shape": Operator(
        Kind.SHAPE, unchanged, Example("s = Shape(x); y = Reshape(x, s)"), in_float32=always
    ),
    "Size": Operator(
        Kind.SHAPE,
        unchanged,
        Example("n = Size(x); r = Div(n, k); s = Concat<axis=0>(r, k); y = Reshape(x, s)", k=[8]),
    ),
    "ConstantOfShape": Operator(
        Kind.FILL,
        constant_of_shape,
        Example("s = Shape(x); z = ConstantOfShape(s); y = Concat<axis=1>(x, z)"),
        rounding=Rounding.NEVER,
        takes_sizes=True,
    ),
    "Range": Operator(
        Kind.FILL,
        arange,
        Example(
            "s = Shape(x); n = Gather(s, one); r = Range(zero, n, one); y = Gather<axis=1>(x, r)",
            zero=0,
            one=1,
        ),
        decides=True,
    ),
}
