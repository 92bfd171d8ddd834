"""Inputs that exporters leave behind: those with no values, and constants written as inputs."""

import numpy as np
import onnx

from batchproof.bundle.manifest import TensorSpec
from batchproof_training.graph.builder import Builder, Value, integers
from batchproof_training.graph.structure import Graph


def drop_empty_inputs(graph: Graph) -> None:
    """An input such as [N, 0] holds nothing, so users need not send it."""
    specs = [spec for spec in graph.inputs if not spec.size]
    graph.inputs = [spec for spec in graph.inputs if spec.size]
    empty = {spec.name for spec in specs}
    for node in graph.nodes:
        if node.op in ("Cast", "Flatten", "Identity") and node.inputs[0] in empty:
            empty.add(node.output)
        elif node.op == "Concat" and empty.intersection(node.inputs):
            node.inputs = [name for name in node.inputs if name not in empty] or node.inputs
            if len(node.inputs) == 1:
                node.op, node.attrs = "Identity", {}
    nodes, graph.nodes = graph.nodes, []
    for spec in specs:  # for any node that still reads it
        _make_empty(Builder(graph, np.float32), spec)
    graph.nodes += nodes


def _make_empty(builder: Builder, spec: TensorSpec) -> None:
    rows = Value(builder, builder.graph.inputs[0].name).op("Shape", end=1)
    shape = builder.concat([rows, builder.value(integers(spec.shape))], axis=0)
    builder.name(shape.op("ConstantOfShape").cast(spec.dtype), spec.name)


def leaked_constant_notes(model: onnx.ModelProto) -> list[str]:
    """A warning for inputs that have one row beside inputs that have any number."""
    stored = {tensor.name for tensor in model.graph.initializer}
    rows = {
        value.name: value.type.tensor_type.shape.dim[0].dim_value
        for value in model.graph.input
        if value.name not in stored
    }
    leaked = [name for name, count in rows.items() if count == 1]
    if not leaked or min(rows.values()) > 0:
        return []
    return [
        f"Warning: some inputs have one row whatever the batch: {', '.join(map(repr, leaked))}. "
        "They look like constants that the exporter wrote as inputs, as Keras does with a "
        "Normalization layer's mean and variance. The file does not hold their values, so every "
        "row must bring them. To avoid that, add each to the file as an initializer of the same "
        "name, and export again."
    ]
