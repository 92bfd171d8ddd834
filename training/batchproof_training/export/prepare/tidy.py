"""From an ONNX file as exporters write it to a plain `Graph` that computes the same."""

import numpy as np
import onnx
import onnx.inliner
from onnx import numpy_helper

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError, first_line
from batchproof_training.export.prepare.opsets import lower_opsets, opsets_of, upgraded
from batchproof_training.graph.evaluate import element_types, run_node
from batchproof_training.graph.structure import OPSET, Graph, Node

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_LARGEST_COMPUTED = 2**29


def tidy(model: onnx.ModelProto, inputs: list[TensorSpec]) -> Graph:
    graph = _to_graph(upgraded(model), inputs)
    for node in [*graph.nodes]:
        if node.domain == "ai.onnx.ml":
            _replace_ml(graph, node)
    graph = graph.pruned()
    types = element_types(graph)
    for node in [*graph.nodes]:
        _refuse_random(graph, node)
        if node.op == "Dropout":
            _replace_dropout(graph, node)
        elif node.op == "CastLike" and node.inputs[1] in types:
            node.op, node.attrs = "Cast", {"to": types[node.inputs.pop()]}
        if all(name in graph.constants for name in node.reads()):
            _precompute(graph, node)
    _skip_identities(graph)
    _index_text_outputs(graph)
    graph = graph.pruned()
    lower_opsets(graph, types)
    return graph


def _to_graph(model: onnx.ModelProto, inputs: list[TensorSpec]) -> Graph:
    nodes = [Node.from_proto(node) for node in model.graph.node]
    try:
        constants = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    except (ValueError, TypeError, KeyError) as error:
        raise BatchproofError(f"The model's weights are damaged: {first_line(error)}.") from error
    made = (name for node in nodes for n in (node, *node.inner_nodes()) for name in n.outputs)
    return Graph(
        inputs,
        [output.name for output in model.graph.output],
        nodes,
        constants,
        opsets={"": OPSET, **opsets_of(model)},
        taken={*constants, *made, *(spec.name for spec in inputs)},
    )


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


def _refuse_random(graph: Graph, outer: Node) -> None:
    for node in (outer, *outer.inner_nodes()):
        if node.op in _RANDOM:
            raise BatchproofError(
                f"Cannot export: {node} draws random numbers, so a row has no one answer. "
                "Remove it, or pass the noise in as an input."
            )
        if node.op == "Dropout" and all(
            graph.constants.get(name, True) if name else default
            for name, default in ((node.input(1), 0.5), (node.input(2), False))
        ):
            raise BatchproofError(
                f"Cannot export: {node} is in training mode, and drops values at random. "
                "Export the model in inference mode (model.eval() in PyTorch)."
            )


def _replace_dropout(graph: Graph, node: Node) -> None:
    """It drops nothing, so its mask is true throughout."""
    nan, masks = graph.fresh("nan"), list(filter(None, node.outputs[1:]))
    mask = [Node("IsNaN", node.inputs[:1], [nan]), Node("Equal", [nan, nan], masks)]
    graph.replace_node(node, node, *(mask if masks else []))
    node.op, node.inputs, node.outputs, node.attrs = "Identity", node.inputs[:1], [node.output], {}


def _precompute(graph: Graph, node: Node) -> None:
    feed = {name: graph.constants[name] for name in node.inputs if name}
    if node.op in ("ConstantOfShape", "Expand"):
        if np.prod(feed[node.inputs[-1]], dtype=np.float64) > _LARGEST_COMPUTED:
            raise BatchproofError(f"Cannot export: {node} is over 2 GB, the limit for a model.")
    elif node.op == "DequantizeLinear":
        return  # Left as it is, the weights stay small.
    try:
        values = run_node(graph, node, feed)
    except Exception:  # It stays a node, and onnxruntime will compute it or say what is wrong.
        return
    if all(isinstance(value, np.ndarray) for value in values.values()):
        graph.constants |= values
        graph.nodes.remove(node)


def _skip_identities(graph: Graph) -> None:
    source: dict[str, str] = {}
    for node in graph.nodes:
        node.inputs = [source.get(name, name) for name in node.inputs]
        if node.op == "Identity":
            source[node.output] = node.inputs[0]


def _index_text_outputs(graph: Graph) -> None:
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
