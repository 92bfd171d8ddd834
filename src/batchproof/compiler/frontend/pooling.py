"""Pooling a text model's tokens into one embedding, as nodes of its own graph."""

import numpy as np

from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.evaluate import run_graph
from batchproof.compiler.ir.graph import Graph
from batchproof.errors import BatchproofError
from batchproof.tensors import Tensors, take

EMBEDDING = "embedding"


def with_pooling(graph: Graph, rows: Tensors, pooling: str | None, *, normalize: bool) -> Graph:
    """The first output that fits becomes the embedding, and the others go."""
    if not pooling and not normalize:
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
    renamed = graph.rename(EMBEDDING)  # in case the model has a tensor of that name
    builder, graph.outputs = Builder(graph, np.float32), []
    x = Value(builder, renamed if name == EMBEDDING else name)
    if pooling == "cls":
        x = x.op("Gather", np.array(0), axis=1)
    elif pooling:
        x = _mean(x, [spec.name for spec in graph.inputs if "mask" in spec.name.lower()])
    builder.name_output(x.op("LpNormalization") if normalize else x, EMBEDDING)
    return graph.pruned()


def _mean(tokens: Value, masks: list[str]) -> Value:
    if not masks:
        return tokens.reduce("ReduceMean", [1], keep=False)
    mask = Value(tokens.builder, masks[0]).cast(bool).cast(np.float32).unsqueeze(2)
    count = mask.reduce("ReduceSum", [1], keep=False).op("Max", 1.0)
    return (tokens * mask).reduce("ReduceSum", [1], keep=False) / count
