"""Freezing a batch norm that takes its statistics from the batch."""

import numpy as np

from batchproof.compiler.ir.execute import open_graph, runtime_errors
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.portable import average, total
from batchproof.compiler.lowering.lower import measuring_graph
from batchproof.errors import BatchproofError
from batchproof.tensors import Array, Tensors, count_rows, split

_VALUES_A_RUN = 2**18


def freeze_norms(
    graph: Graph, rows: Tensors | None
) -> tuple[Graph, dict[str, tuple[Array, Array]]]:
    """Give each live norm the statistics that it would see with the real rows as one batch.

    Norms are frozen in order, so each is measured behind frozen ones. The statistics become
    part of the model, so they are measured in exact arithmetic. They are also returned, by
    the output of their norm.
    """
    graph, frozen = graph.copy(), {}
    for node in graph.nodes:
        if node.op != "BatchNormalization" or not _is_live(graph, node):
            continue
        if rows is None or count_rows(rows) < 2:
            raise BatchproofError(
                f"Cannot export: {node} takes its mean and variance from the batch, so each row's "
                "answer depends on the others. Export the model in inference mode (model.eval(), "
                "with track_running_stats=True), or pass --calibrate DATA to freeze it from your "
                "rows."
            )
        mean, variance = _moments(measuring_graph(graph, node.inputs[:1], rows), rows)
        dtype = graph.constants.get(node.inputs[1], np.float32(0)).dtype
        node.inputs[3:] = [
            graph.add_constant(mean.astype(dtype), "mean"),
            graph.add_constant(variance.astype(dtype), "variance"),
        ]
        node.attrs.pop("training_mode", None)
        graph.outputs = [name for name in graph.outputs if name not in node.outputs[1:]]
        del node.outputs[1:]
        frozen[node.output] = mean.astype(dtype), variance.astype(dtype)
    return graph.pruned(), frozen


def _is_live(graph: Graph, node: Node) -> bool:
    frozen = all(name in graph.constants for name in node.inputs[3:])
    return bool(node.attrs.get("training_mode")) or not frozen


def _moments(graph: Graph, rows: Tensors) -> tuple[Array, Array]:
    """The mean and biased variance of each channel of a graph's only output."""
    size = max(1, _VALUES_A_RUN // sum(spec.size for spec in graph.inputs))
    counts, means, variances = [], [], []
    with runtime_errors():
        run = open_graph(graph)
        for part in split(rows, size):
            (value,) = run(part).values()
            channels = np.moveaxis(value, 1, 0).reshape(value.shape[1], -1).astype(np.float64)
            counts.append(channels.shape[1])
            means.append(average(channels, 1))
            variances.append(average(np.square(channels - means[-1][:, None]), 1))
    shares = np.array(counts)[:, None] / sum(counts)
    mean = total(shares * means)
    return mean, total(shares * (variances + np.square(means - mean)))
