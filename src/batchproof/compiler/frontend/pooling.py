"""Pooling a text model's tokens into one embedding, as nodes of its own graph."""

import numpy as np

from batchproof.compiler.draft import Draft
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.evaluate import run_graph
from batchproof.errors import BatchproofError
from batchproof.tensors import take

EMBEDDING = "embedding"


def attach_head(draft: Draft) -> None:
    """The first output that fits becomes the embedding, and the others go."""
    graph, pooling = draft.source, draft.options.pooling
    if not pooling and not draft.options.normalize:
        return
    outputs = run_graph(graph, take(draft.sample, [0, 0]), 2)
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
    builder.name_output(x.op("LpNormalization") if draft.options.normalize else x, EMBEDDING)
    draft.source = graph.pruned()


def _mean(tokens: Value, masks: list[str]) -> Value:
    if not masks:
        return tokens.reduce("ReduceMean", [1], keep=False)
    mask = Value(tokens.builder, masks[0]).cast(bool).cast(np.float32).unsqueeze(2)
    count = mask.reduce("ReduceSum", [1], keep=False).op("Max", 1.0)
    return (tokens * mask).reduce("ReduceSum", [1], keep=False) / count
