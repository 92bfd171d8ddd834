"""Running a graph: in onnxruntime, or node by node in float64 with `onnx.reference`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from batchproof.compiler.ir import forest
from batchproof.compiler.ir.graph import IR_VERSION, Graph, Node, Types, onnx_type
from batchproof.errors import BatchproofError, first_line
from batchproof.runtime.cores import usable_cores
from batchproof.runtime.session import open_session, run_session
from batchproof.tensors import Array, Tensors, join, split

# On a machine that has other work, threads that spin make an export several times slower.
_NO_SPINNING = {"session.intra_op.allow_spinning": "0"}

_erf = np.vectorize(math.erf, otypes=[np.float64])


@contextmanager
def runtime_errors(advice: str = "") -> Iterator[None]:
    try:
        yield
    except BatchproofError:
        raise
    except Exception as error:  # onnxruntime's exceptions share no other base.
        message = f"onnxruntime cannot run the model: {first_line(error)}. {advice}"
        raise BatchproofError(message.strip()) from error


def open_graph(
    graph: Graph, *, threads: int | None = None, optimise: bool = False
) -> Callable[[Tensors], Tensors]:
    """A function that runs the graph. Its weights are read where they lie, and never copied."""
    with runtime_errors():
        model, weights = graph.to_model(weightless=True).SerializeToString(), graph.weights
        session = open_session(
            model, threads=threads or usable_cores(), optimise=optimise, config=_NO_SPINNING
        )
    return lambda inputs: run_session(session, inputs | weights)


def run_graph(graph: Graph, inputs: Tensors, run_rows: int, *, optimise: bool = False) -> Tensors:
    with runtime_errors():
        return join(list(map(open_graph(graph, optimise=optimise), split(inputs, run_rows))))


def run_rows_apart(graph: Graph, inputs: Tensors) -> Iterator[Tensors]:
    """Each row's outputs in turn, for outputs that are too large to keep."""
    with runtime_errors():
        yield from map(open_graph(graph, threads=1), split(inputs, 1))


def run_reference(graph: Graph, inputs: Tensors) -> Tensors:
    """An exact graph's outputs as `onnx.reference` computes them, each node as it is written."""
    last_read = {name: node for node in graph.nodes for name in node.inputs}
    values = {**graph.constants, **inputs}
    for node in graph.nodes:
        if node.op == "MatMulInteger":  # numpy is slow on integers, and float64 holds these sums.
            a, b, a_zero, b_zero = (values[name].astype(np.float64) for name in node.inputs)
            values[node.output] = ((a - a_zero) @ (b - b_zero)).astype(np.int32)
        else:
            values |= run_node(graph, node, {name: values[name] for name in node.inputs if name})
        for name in set(node.inputs).difference(graph.outputs):
            if name and last_read[name] is node:
                del values[name]
    return {name: values[name] for name in graph.outputs}


def run_node(graph: Graph, node: Node, feed: Tensors) -> Tensors:
    results: Any
    with np.errstate(all="ignore"):
        if reference := REFERENCES.get(node.op):
            results = reference(node, [feed[name] for name in node.inputs if name])
        else:
            results = ReferenceEvaluator(_one_node(graph, node, feed)).run(None, feed)
    values: list[Any] = [r if isinstance(r, list) else np.asarray(r) for r in results]
    return dict(zip(filter(None, node.outputs), values, strict=True))


def inferred(graph: Graph) -> onnx.ModelProto:
    """The graph with each tensor's type and shape, as far as the operators' schemas tell."""
    model = graph.to_model(weightless=True)
    with suppress(onnx.shape_inference.InferenceError):  # onnxruntime will say what is wrong.
        model = onnx.shape_inference.infer_shapes(model)
    return model


def element_types(graph: Graph) -> Types:
    model = inferred(graph)
    values = (*model.graph.input, *model.graph.value_info, *model.graph.output)
    types = {v.name: kind for v in values if (kind := v.type.tensor_type.elem_type)}
    types |= {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    return {name: helper.tensor_dtype_to_np_dtype(kind) for name, kind in types.items()}


def relative_error(ours: Array, truth: Array) -> float:
    """RMS error, relative to the RMS of the true values."""
    scale = float(np.abs(truth).max(initial=0)) or 1.0
    with np.errstate(all="ignore"):
        error = np.sqrt(np.mean(((ours - truth) / scale) ** 2))
        error /= np.sqrt(np.mean((truth / scale) ** 2)) or 1.0
    return float(error) if np.isfinite(error) else float("inf")


def run_in_runtime(graph: Graph, node: Node, feed: Tensors) -> Tensors:
    with runtime_errors():
        return run_session(open_session(_one_node(graph, node, feed).SerializeToString()), feed)


def _one_node(graph: Graph, node: Node, feed: Tensors) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_sequence_value_info(name, onnx_type(value[0].dtype), None)
        if isinstance(value, list)
        else helper.make_tensor_value_info(name, onnx_type(value.dtype), value.shape)
        for name, value in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    return helper.make_model(
        helper.make_graph([node.to_proto()], "node", inputs, outputs),
        opset_imports=[helper.make_opsetid(*opset) for opset in graph.opsets.items()],
        ir_version=IR_VERSION,
    )


def erf(node: Node, inputs: list[Array]) -> list[Array]:
    return [_erf(inputs[0]).astype(inputs[0].dtype)]


def gelu(node: Node, inputs: list[Array]) -> list[Array]:
    (x,) = inputs
    if node.attrs.get("approximate") == b"tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        gate = _erf(x / math.sqrt(2))
    return [(x * (1 + gate) / 2).astype(x.dtype)]


def group_norm(node: Node, inputs: list[Array]) -> list[Array]:
    x, scale, bias = inputs
    groups = x.reshape(len(x), node.attrs["num_groups"], -1)
    centred = groups - groups.mean(axis=2, keepdims=True)
    normal = centred / np.sqrt(groups.var(axis=2, keepdims=True) + node.attrs.get("epsilon", 1e-5))
    by_channel = normal.reshape(len(x), len(scale), -1) * scale[:, None] + bias[:, None]
    return [by_channel.reshape(x.shape)]


REFERENCES: dict[str, Callable[[Node, list[Array]], Sequence[Any]]] = {
    "Erf": erf,
    "Gelu": gelu,
    "GroupNormalization": group_norm,
    **forest.REFERENCES,
}
