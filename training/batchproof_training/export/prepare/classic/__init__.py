"""The operators of `ai.onnx.ml`, as standard ones and one plain kind of tree ensemble."""

from dataclasses import replace

import numpy as np
import onnx

from batchproof.errors import BatchproofError, first_line
from batchproof_training.export.prepare.classic import features, linear, trees
from batchproof_training.graph.builder import Builder, Value
from batchproof_training.graph.evaluate import element_types
from batchproof_training.graph.structure import Graph, Node
from batchproof_training.graph.tree_reference import ML, ML_OPSET

# Each takes the node, its first input and that input's type, and gives the node's outputs.
_SPELLINGS = features.SPELLINGS | linear.SPELLINGS | trees.SPELLINGS
# The opset after this one withdraws TreeEnsembleRegressor.
_LAST_ML_OPSET = 4


def replace_classic(graph: Graph) -> None:
    builder = Builder(graph, np.float32)
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.domain != ML or node.op not in _SPELLINGS:
            graph.nodes.append(node)
            continue
        if node.op in trees.SPELLINGS:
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
        new.inputs, new.outputs = (
            [names.get(n, n) for n in side] for side in (new.inputs, new.outputs)
        )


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
