"""What export adds after a model, as nodes of its graph: pooling, dense layers, an activation."""

import math

import numpy as np

from batchproof.bundle.signature import PROBABILITIES, VALUE
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.options import Dense, LayerNorm, Options
from batchproof.errors import BatchproofError
from batchproof.schema.answers import EMBEDDING
from batchproof.tensors import Tensors, take

_EPSILON = 1e-5  # that of PyTorch's LayerNorm


def with_head(graph: Graph, rows: Tensors, options: Options) -> Graph:
    """The first output that fits goes into it, and the others go."""
    pooling = options.pooling
    if not (pooling or options.normalize or options.activation):
        return graph
    graph, outputs = graph.copy(), run_graph(graph, take(rows, [0, 0]), 2)
    rank = 3 if pooling else 2
    name = next(
        (n for n, x in outputs.items() if (x.ndim, x.dtype.name) == (rank, "float32")), None
    )
    if name is None:
        raise BatchproofError(
            "--pooling needs a float32 output with a vector for each token, and the model has none."
            if pooling
            else "--normalize needs a float32 output with one vector a row. Add --pooling."
        )
    width = len(options.dense[-1].bias) if options.dense else outputs[name].shape[-1]
    gives_value = options.activation == "identity" or width == 1
    result = EMBEDDING if not options.activation else VALUE if gives_value else PROBABILITIES
    renamed = graph.rename(result)  # in case the model has a tensor of that name
    builder, graph.outputs = Builder(graph, np.float32), []
    x = Value(builder, renamed if name == result else name)
    if pooling:
        x = _pool(x, pooling, [spec.name for spec in graph.inputs if "mask" in spec.name.lower()])
    for layer in options.dense:
        x = _layer(x, layer)
    x = x.op("LpNormalization") if options.normalize else x
    x = x.cut(1, 0, options.keep_dimensions) if options.keep_dimensions else x
    builder.name_output(_activate(x, options.activation or "identity"), result)
    return graph.pruned()


def _layer(x: Value, layer: Dense | LayerNorm) -> Value:
    if isinstance(layer, LayerNorm):
        return x.op("LayerNormalization", layer.scale, layer.bias, epsilon=_EPSILON)
    y = _activate(x.op("Gemm", layer.weights, layer.bias), layer.activation)
    return y if layer.residual is None else y + x.op("MatMul", layer.residual)


def _activate(x: Value, activation: str) -> Value:
    if activation == "gelu":
        return x * ((x / math.sqrt(2)).op("Erf") + 1.0) * 0.5
    return x if activation == "identity" else x.op(activation.capitalize())


def _pool(tokens: Value, pooling: str, masks: list[str]) -> Value:
    if pooling == "cls" or (pooling == "last" and not masks):
        return tokens.op("Gather", np.array(0 if pooling == "cls" else -1), axis=1)
    if not masks:
        return tokens.reduce(f"Reduce{pooling.capitalize()}", [1], keep=False)
    kept = Value(tokens.builder, masks[0]).cast(bool)
    if pooling == "max":
        return kept.unsqueeze(2).op("Where", tokens, -1e9).reduce("ReduceMax", [1], keep=False)
    if pooling == "last":
        last = kept.cast(np.float32).op("ArgMax", axis=1, select_last_index=1)
        return tokens.op("GatherND", last, batch_dims=1)
    mask = kept.cast(np.float32).unsqueeze(2)
    count = mask.reduce("ReduceSum", [1], keep=False).op("Max", 1.0)
    return (tokens * mask).reduce("ReduceSum", [1], keep=False) / count
