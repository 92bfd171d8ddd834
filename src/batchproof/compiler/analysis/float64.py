"""A graph's true values: node by node in float64, with `onnx.reference`."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx

from batchproof.compiler.analysis.float32_steps import find_roundings
from batchproof.compiler.ir.execute import REFERENCES, element_types, run_in_runtime, run_node
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Rounding
from batchproof.tensors import Array, Tensors

_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}


def run_float64(
    graph: Graph, inputs: Tensors, also: Collection[str] = (), narrowed: set[str] | None = None
) -> Tensors:
    """The outputs, and the tensors in `also`, with every float widened to float64.

    The steps that lead to a decision keep their own rounding.
    The operators that had to run in float32 are added to `narrowed`. They run in onnxruntime,
    whose error is far inside any limit that export applies.
    """
    wanted, rounded = {*graph.outputs, *also}, find_roundings(graph, element_types(graph)).types
    last_read = {name: node for node in graph.nodes for name in node.reads()}
    values = {name: _as(np.float64, array) for name, array in inputs.items()}
    for node in graph.nodes:
        feed = {
            name: _as(np.float64, graph.precise.get(name, graph.constants[name]))
            if name in graph.constants
            else values[name]
            for name in node.reads()
            if name in graph.constants or name in values
        }
        if (results := _run_wide(graph, node, feed)) is None:
            results = run_in_runtime(graph, node, {n: _as(np.float32, v) for n, v in feed.items()})
            if narrowed is not None and operator_for(node).rounding is not Rounding.NEVER:
                narrowed.add(node.op)
        with np.errstate(over="ignore"):
            results |= {n: results[n].astype(rounded[n]) for n in rounded.keys() & results}
        values |= {name: _as(np.float64, value) for name, value in results.items()}
        for name in feed.keys() - wanted:
            if last_read[name] is node:
                values.pop(name, None)
    return {name: values[name] for name in wanted}


def _run_wide(graph: Graph, node: Node, feed: Tensors) -> Tensors | None:
    if (
        not operator_for(node).float64_reference
        or (node.domain and node.op not in REFERENCES)
        or any(node.inner_nodes())
    ):
        return None
    if node.op == "Cast" and node.attrs["to"] in _FLOATS:
        node = replace(node, attrs={"to": onnx.TensorProto.DOUBLE})
    try:
        return run_node(graph, node, feed)
    except Exception:  # It lacks or mishandles the operator: onnxruntime knows more of them.
        return None


def _as(dtype: type[np.floating], value: Array) -> Array:
    floating = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(dtype, copy=False) if floating else value
