"""Shortcuts that compilers take in float64, made by rewriting a graph as it is opened."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def fuse_multiply_add(node, makers, emit):
    """a * b + c, with the product's rounding error put back, as Dekker's product finds it."""
    maker = makers.get(node.input[0])
    if node.op_type not in ("Add", "Sub") or maker is None or maker.op_type != "Mul":
        return None

    def halves(x):
        spread = emit("Mul", x, 2.0**27 + 1)
        high = emit("Sub", spread, emit("Sub", spread, x))
        return high, emit("Sub", x, high)

    left, right = map(halves, maker.input)
    error = emit("Neg", node.input[0])
    for x in left:
        for y in right:
            error = emit("Add", error, emit("Mul", x, y))
    return emit("Add", emit(node.op_type, *node.input), error)


def divide_by_reciprocal(node, makers, emit):
    if node.op_type != "Div":
        return None
    return emit("Mul", node.input[0], emit("Div", 1.0, node.input[1]))


def root_by_reciprocal(node, makers, emit):
    if node.op_type != "Sqrt":
        return None
    return emit("Div", node.input[0], emit("Sqrt", node.input[0]))


def cancel_add_and_subtract(node, makers, emit):
    maker = makers.get(node.input[0])
    cancels = node.op_type == "Sub" and maker and maker.op_type == "Add"
    return maker.input[0] if cancels and maker.input[1] == node.input[1] else None


def sum_in_52_bits(node, makers, emit):
    if node.op_type not in ("MatMul", "Gemm", "ReduceSum") or node.attribute:
        return None
    total = emit(node.op_type, *node.input)
    tripled = emit("Mul", total, 3.0)
    return emit("Sub", tripled, emit("Sub", tripled, total))


def move_through_float32(node, makers, emit):
    if node.op_type not in ("ReduceMax", "Transpose"):
        return None
    attrs = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    return emit("Cast", emit("Cast", emit(node.op_type, *node.input, **attrs), to=1), to=11)


def keep_float32_wide(node, makers, emit):
    """Steps in float32 with no rounding between them, as a fused kernel has."""

    def wide(name):
        maker = makers[name]
        return (
            maker.input[0]
            if maker.op_type == "Cast"
            else emit(maker.op_type, *map(wide, maker.input))
        )

    return wide(node.input[0]) if node.op_type == "Cast" and node.input[0] in makers else None


def with_fault(content, fault):
    """The model, with each float64 node replaced by what `fault` makes of it, if anything."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(content))
    graph, nodes = model.graph, []
    typed = [*graph.value_info, *graph.output]
    wide = {v.name for v in typed if v.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE}
    makers = {name: node for node in graph.node for name in node.output}

    def named(value):
        if isinstance(value, str):
            return value
        name = f"fault constant {len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.array(value), name))
        return name

    def emit(op, *inputs, **attrs):
        nodes.append(
            helper.make_node(op, list(map(named, inputs)), [f"fault {len(nodes)}"], **attrs)
        )
        return nodes[-1].output[0]

    for node in graph.node:
        result = node.input and node.output[0] in wide and fault(node, makers, emit)
        nodes.append(helper.make_node("Identity", [result], node.output) if result else node)
    faulty = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    graph.CopyFrom(faulty)
    return model.SerializeToString()
