"""Arithmetic on single values, which IEEE 754 already rounds one way, and moves of data."""

from functools import reduce

import numpy as np
import onnx
from onnx import numpy_helper

from batchproof.compiler.exact.context import Context, NoExactFormError, Rule
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.ir.layout import Layout
from batchproof.compiler.operators import powers
from batchproof.compiler.operators.dense import add_constant


def unchanged(context: Context, node: Node) -> list[Value]:
    """The same node, with its floats in the type that it works in."""
    graph = context.builder.graph
    inputs = [context.value(name).name if name else "" for name in node.inputs]
    outputs = [graph.fresh(node.op.lower()) for _ in node.outputs]
    graph.nodes.append(Node(node.op, inputs, outputs, node.attrs))
    keeps_sign = node.op in ("Reshape", "Transpose") and context.value(node.inputs[0]).nonnegative
    return [Value(context.builder, name, keeps_sign) for name in outputs]


def arithmetic(context: Context, node: Node) -> Value:
    layout = context.layouts[node.output]
    if layout.dtype.kind != "f":
        return unchanged(context, node)[0]
    left, right = node.inputs
    if node.op in ("Add", "Mul") and context.is_constant(left):
        left, right = right, left
    x, constant = context.value(left), context.is_constant(right)
    if node.op == "Add" and constant and context.layouts[left].shape == layout.shape:
        return add_constant(x, context.constant(right))
    result = x.op(node.op, context.value(right))
    if node.op == "Div" and not (constant and context.constant(right).all()):
        return context.watch(result, node)
    may_overflow = node.op == "Mul" and not (
        constant or context.is_narrow or context.is_bounded(node)
    )
    return context.watch(result, node) if may_overflow else result


def chain(context: Context, node: Node) -> Value:
    """Sum and Mean of several tensors, in a fixed order."""
    total = reduce(Value.__add__, map(context.value, node.inputs))
    return total / float(len(node.inputs)) if node.op == "Mean" else total


def extreme(op: str, values: list[Value], layout: Layout) -> Value:
    """Max or Min. onnxruntime's own can compare only the low half of an int64."""
    if layout.dtype != np.int64:
        return values[0].op(op, *values[1:])
    beats = "Greater" if op == "Max" else "Less"
    return reduce(lambda a, b: a.op(beats, b).op("Where", a, b), values)


def max_or_min(context: Context, node: Node) -> Value:
    return extreme(node.op, list(map(context.value, node.inputs)), context.layouts[node.output])


def cast(context: Context, node: Node) -> Value:
    x, layout = context.first(node)
    target = context.layouts[node.output].dtype
    if target.kind not in "fiub" or layout.dtype.kind not in "fiub":
        raise NoExactFormError("it casts to or from a type that is not a plain number")
    if target.kind == "f":
        return x if layout.dtype.kind == "f" else x.op("Cast", to=onnx.TensorProto.DOUBLE)
    if layout.dtype.kind == "f" and target.kind != "b":
        # Processors differ on a float that the integer cannot hold.
        limits = np.iinfo(target)
        x = x.clip(
            float(limits.min), min(float(limits.max), float(np.nextafter(limits.max + 1.0, 0)))
        )
    return x.cast(target)


def modulo(context: Context, node: Node) -> Value:
    if context.layouts[node.output].dtype.kind == "f":
        raise NoExactFormError("it divides floats")
    return unchanged(context, node)[0]


def filled(context: Context, node: Node) -> Value:
    """ConstantOfShape."""
    value = numpy_helper.to_array(node.attrs["value"]) if node.attrs else np.float32(0)
    return context.builder.op("Expand", np.reshape(value, ()), context.value(node.inputs[0]))


def counted(context: Context, node: Node) -> Value:
    """Range. Runtimes add or multiply the step, which is the same only for whole numbers."""
    ends = [context.layouts[node.inputs[index]].value for index in (0, 2)]
    if context.layouts[node.output].dtype.kind == "f" and any(x is None or x % 1 for x in ends):
        raise NoExactFormError("its step is not a fixed whole number")
    return unchanged(context, node)[0]


def look_up(context: Context, node: Node) -> Value:
    """Gather. A table of float32 stays so, and only what is picked from it is widened."""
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


def where(context: Context, node: Node) -> Value:
    """PyTorch's attention replaces a softmax's NaNs, and ours has none."""
    test = context.source.producer(node.inputs[0])
    tested = test and test.op == "IsNaN" and context.source.producer(test.inputs[0])
    if tested and tested.op == "Softmax" and tested.output == node.inputs[2]:
        same = context.layouts[node.output].shapes == context.layouts[tested.output].shapes
        return context.value(tested.output) if same else unchanged(context, node)[0]
    return unchanged(context, node)[0]


def pad(context: Context, node: Node) -> Value:
    if node.attrs.get("mode") == b"wrap":
        raise NoExactFormError("it wraps round")
    return unchanged(context, node)[0]


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Add", "Div", "Mul", "Sub"], arithmetic),
    **dict.fromkeys(["Cast", "CastLike"], cast),
    **dict.fromkeys(["Mean", "Sum"], chain),
    **dict.fromkeys(["Abs", "Ceil", "Floor", "Neg", "Round", "Sign"], unchanged),
    **dict.fromkeys(["Max", "Min"], max_or_min),
    "Mod": modulo,
    **powers.RULES,
}
_COMPARISONS = "And Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Not Or Xor"
COMPARISONS: dict[str, Rule] = {**dict.fromkeys(_COMPARISONS.split(), unchanged), "Where": where}
_MOVES = (
    "Concat DepthToSpace Expand Flatten GatherElements GatherND Identity Reshape Shape Size "
    "Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze"
)
MOVES: dict[str, Rule] = {
    **dict.fromkeys(_MOVES.split(), unchanged),
    "ConstantOfShape": filled,
    "Gather": look_up,
    "Pad": pad,
    "Range": counted,
}
