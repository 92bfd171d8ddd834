"""The operators of `ai.onnx.ml`, as standard ones."""

import numpy as np
import onnx

from batchproof_training.graph.structure import Graph, Node


def replace_classic(graph: Graph) -> None:
    for node in [*graph.nodes]:
        if node.domain == "ai.onnx.ml":
            _replace_ml(graph, node)


def _replace_ml(graph: Graph, node: Node) -> None:
    """scikit-learn's wrapping, as standard operators."""
    if node.op == "ZipMap":
        graph.replace_node(node, Node("Identity", node.inputs, node.outputs))
    elif node.op == "Scaler":
        offset = graph.add_constant(node.attrs.get("offset", [0]), "offset", np.float32)
        scale = graph.add_constant(node.attrs.get("scale", [1]), "scale", np.float32)
        cast, centred = graph.fresh("cast"), graph.fresh("centred")
        graph.replace_node(
            node,
            Node("Cast", node.inputs, [cast], {"to": onnx.TensorProto.FLOAT}),
            Node("Sub", [cast, offset], [centred]),
            Node("Mul", [centred, scale], node.outputs, name=node.name),
        )
    elif (
        node.op == "ArrayFeatureExtractor" and np.ndim(graph.constants.get(node.inputs[0], 0)) == 1
    ):
        # It gives [1, rows], which exporters flatten at once.
        graph.replace_node(node, Node("Gather", node.inputs, node.outputs, name=node.name))
    elif node.op == "ArrayFeatureExtractor" and node.inputs[1] in graph.constants:
        indices = graph.add_constant(graph.constants[node.inputs[1]].ravel(), "indices")
        gather = Node("Gather", [node.inputs[0], indices], node.outputs, {"axis": -1}, node.name)
        graph.replace_node(node, gather)


def index_text_outputs(graph: Graph) -> None:
    """An output that looks up text becomes the index, and the manifest keeps the text."""
    for output in graph.outputs:
        node = graph.producer(output)
        while node and node.op in ("Identity", "Reshape", "Squeeze", "Cast"):
            node = graph.producer(node.inputs[0])
        table = graph.constants.get(node.inputs[0]) if node and node.op == "Gather" else None
        if node and table is not None and table.ndim == 1 and table.dtype.kind in "OU":
            graph.labels[output] = tuple(map(str, table))
            node.inputs[0] = graph.add_constant(np.arange(len(table), dtype=np.int64), "indices")
            for cast in graph.pruned([output]).nodes:
                if cast.attrs.get("to") == onnx.TensorProto.STRING:
                    cast.attrs["to"] = onnx.TensorProto.INT64
