"""From an ONNX file as exporters write it to a plain `Graph` that computes the same."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner
from msgspec import structs
from onnx import numpy_helper

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.compiler.frontend import classic, ensembles
from batchproof.compiler.frontend.constants import compute_constant
from batchproof.compiler.frontend.encoders import replace_encoders
from batchproof.compiler.frontend.opsets import lower_opsets, opsets_of, upgraded
from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.compiler.ir.execute import element_types
from batchproof.compiler.ir.forest import ML, ML_OPSET
from batchproof.compiler.ir.graph import OPSET, Graph, Node, onnx_type
from batchproof.compiler.onnx_file import without_weights
from batchproof.errors import BatchproofError, first_line
from batchproof.schema import (
    schema_for,
)

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_LARGEST_COMPUTED = 2**29

# Each takes the node, its first input and that input's type, and gives the node's outputs.
_SPELLINGS = classic.SPELLINGS | ensembles.SPELLINGS
# The opset after this one withdraws TreeEnsembleRegressor.
_LAST_ML_OPSET = 4


def tidy(model: onnx.ModelProto, inputs: list[TensorSpec], table: Table | None = None) -> Graph:
    schema = schema_for([spec for spec in inputs if spec.size], table)
    # Text stays text until the encoders are replaced, so that every tensor's type can be inferred.
    inputs = [
        structs.replace(s, dtype="object") if s.name in schema.text_inputs else s for s in inputs
    ]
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
    replace_encoders(graph, schema, types)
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
        if node.op == "Dropout" and _drops_values(graph, node):
            raise BatchproofError(
                f"Cannot export: {node} is in training mode, and drops values at random. "
                "Export the model in inference mode (model.eval() in PyTorch)."
            )


def _drops_values(graph: Graph, dropout: Node) -> bool:
    """A ratio or a training mode that is computed is taken to be on."""
    ratio, training_mode = dropout.input(1), dropout.input(2)
    if not training_mode:
        return False
    return bool(graph.constants.get(ratio, True) and graph.constants.get(training_mode, True))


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


def replace_classic(graph: Graph) -> None:
    builder = Builder(graph, np.float32)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.domain != ML or node.op not in _SPELLINGS:
            graph.nodes.append(node)
            continue
        if node.op in ensembles.SPELLINGS:
            graph.opsets[ML] = min(max(graph.opsets.get(ML, 0), ML_OPSET), _LAST_ML_OPSET)
        try:
            _spell(builder, node)
        except KeyError as error:
            raise BatchproofError(f"Cannot export: {node} lacks {error}.") from error
        except (IndexError, TypeError, ValueError) as error:
            reason = first_line(error).rstrip(".")
            raise BatchproofError(f"Cannot export: {node} is damaged: {reason}.") from error


def _spell(builder: Builder, node: Node) -> None:
    graph, name = builder.graph, node.inputs[0]
    dtype = element_types(replace(graph.pruned([name]), outputs=[])).get(name, np.dtype("f4"))
    start = len(graph.nodes)
    results = _SPELLINGS[node.op](node, Value(builder, name), dtype)
    names = {new.name: old for new, old in zip(results, node.outputs, strict=False) if old}
    for new in graph.nodes[start:]:
        new.inputs = [names.get(n, n) for n in new.inputs]
        new.outputs = [names.get(n, n) for n in new.outputs]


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


def constant_inputs(model: onnx.ModelProto) -> list[str]:
    """The inputs that have one row, beside others that have any number."""
    stored = {tensor.name for tensor in model.graph.initializer}
    rows = {
        value.name: value.type.tensor_type.shape.dim[0].dim_value
        for value in model.graph.input
        if value.name not in stored
    }
    leaked = [name for name, count in rows.items() if count == 1]
    return leaked if min(rows.values()) <= 0 else []
