"""From an ONNX file as exporters write it to a plain `Graph` that computes the same."""

import numpy as np
import onnx
import onnx.inliner
from msgspec.structs import replace
from onnx import numpy_helper

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.columns.codec import Codec
from batchproof.errors import BatchproofError, first_line
from batchproof.graphs.reading import without_weights
from batchproof_training.export.prepare.classic import index_text_outputs, replace_classic
from batchproof_training.export.prepare.constants import compute_constant
from batchproof_training.export.prepare.encoders import replace_encoders
from batchproof_training.export.prepare.odd_inputs import drop_empty_inputs
from batchproof_training.export.prepare.opsets import lower_opsets, opsets_of, upgraded
from batchproof_training.graph.evaluate import element_types
from batchproof_training.graph.structure import OPSET, Graph, Node, onnx_type

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_LARGEST_COMPUTED = 2**29


def tidy(model: onnx.ModelProto, inputs: list[TensorSpec], table: Table | None = None) -> Graph:
    codec = Codec([spec for spec in inputs if spec.size], table)
    # Text stays text until the encoders are replaced, so that every tensor's type can be inferred.
    inputs = [replace(s, dtype="object") if s.name in codec.text_inputs else s for s in inputs]
    graph = _to_graph(model, inputs)
    drop_empty_inputs(graph)
    replace_classic(graph)
    graph = graph.pruned()
    types = element_types(graph)
    for node in [*graph.nodes]:
        _refuse_random(graph, node)
        if node.op == "Dropout":
            _replace_dropout(graph, node)
        elif node.op == "CastLike" and node.inputs[1] in types:
            node.op, node.attrs = "Cast", {"to": onnx_type(types[node.inputs.pop()])}
        if all(name in graph.constants for name in node.reads()):
            _precompute(graph, node)
    graph.skip_identities()
    replace_encoders(graph, codec, types)
    index_text_outputs(graph)
    graph = graph.pruned()
    lower_opsets(graph, types)
    return graph


def _to_graph(source: onnx.ModelProto, inputs: list[TensorSpec]) -> Graph:
    model = upgraded(without_weights(source))
    nodes = [Node.from_proto(node) for node in model.graph.node]
    tensors = {t.name: t for t in (*source.graph.initializer, *model.graph.initializer)}
    try:
        constants = {name: numpy_helper.to_array(tensor) for name, tensor in tensors.items()}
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
        values = compute_constant(graph, node, feed)
    except Exception:  # It stays a node, and onnxruntime will compute it or say what is wrong.
        return
    if all(isinstance(value, np.ndarray) for value in values.values()):
        graph.constants |= values
        graph.nodes.remove(node)
