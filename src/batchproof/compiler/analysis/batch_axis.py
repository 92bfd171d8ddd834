"""Finding each tensor's `Layout`.

The graph is run at two batch sizes, and an axis whose length changes counts rows. That needs no
rule for any operator. With an open length, those runs are at the longest, and a third at a short
one finds the axes that follow the length.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.execute import open_graph, runtime_errors
from batchproof.compiler.ir.graph import Graph, Node, computed_from
from batchproof.compiler.ir.layout import SIZES, Layout, Layouts
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind
from batchproof.runtime.session import open_session
from batchproof.tensors import Tensors, count_rows, take


def find_layouts(
    graph: Graph, rows: Tensors, sizes: tuple[int, int] = SIZES, advice: str = ""
) -> Layouts:
    """The layout of every tensor. Sequences and maps have none."""
    from_rows = computed_from((spec.name for spec in graph.inputs), graph.nodes)
    with runtime_errors(advice):
        run = _tracer(graph, from_rows)
        batches = [take(rows, np.arange(size) % count_rows(rows)) for size in sizes]
        if graph.lengths:
            short, longest = graph.lengths
            batches = [stretch(graph, batch, longest) for batch in batches]
            batches.append(stretch(graph, batches[0], short))
        runs = list(map(run, batches))
    layouts = {
        name: Layout(
            x.dtype,
            (x.shape, runs[1][name].shape),
            name in from_rows,
            () if name in from_rows else tuple(values[name] for values in runs),
            runs[2][name].shape if graph.lengths else None,
        )
        for name, x in runs[0].items()
    }
    for node in graph.nodes:
        for name in node.outputs:
            if name in from_rows and name in layouts and layouts[name].grows_with_rows:
                read = [layouts[n] for n in node.inputs if n in from_rows and n in layouts]
                layouts[name] = replace(layouts[name], inner=_inner(node, read, layouts[name]))
    return layouts


def stretch(graph: Graph, rows: Tensors, length: int) -> Tensors:
    """The rows, cut or repeated to a length."""
    return rows | {
        name: rows[name].take(np.arange(length), axis, mode="wrap")
        for name, axis in graph.open_axes.items()
    }


def _tracer(graph: Graph, from_rows: set[str]) -> Callable[[Tensors], Tensors]:
    """A function that gives every tensor. To save memory, those from rows have only a shape."""
    types = _tensor_types(graph)
    traced = graph.copy()
    builder = Builder(traced, np.float32)
    # onnxruntime works back from the last node, so in this order it frees each tensor early.
    made = [name for node in reversed(graph.nodes) for name in node.outputs if name in from_rows]
    shapes = {name: Value(builder, name).op("Shape").name for name in made if name in types}
    traced.outputs = [shapes.get(name, name) for name in types]
    run_traced = open_graph(traced) if types else lambda inputs: {}

    def run(inputs: Tensors) -> Tensors:
        values = run_traced(inputs)
        tensors = graph.constants | inputs
        for name, dtype in types.items():
            if name in shapes:
                tensors[name] = np.broadcast_to(np.zeros((), dtype), values[shapes[name]].tolist())
            else:
                tensors[name] = values[name].copy()  # or it would keep the session's memory
        return tensors

    return run


def _tensor_types(graph: Graph) -> dict[str, np.dtype[Any]]:
    """The type of each computed tensor, from onnxruntime, which knows its own operators too."""
    made = [name for node in graph.nodes for name in node.outputs if name]
    model = replace(graph, outputs=made).to_model(weightless=True)
    return {
        output.name: onnx.helper.tensor_dtype_to_np_dtype(
            onnx.TensorProto.DataType.Value(output.type[len("tensor(") : -1].upper())
        )
        for output in open_session(model.SerializeToString()).get_outputs()
        if output.type.startswith("tensor(")
    }


def _inner(node: Node, read: list[Layout], made: Layout) -> int | None:
    """`Layout.inner` of a node's result, from that of its inputs."""
    if not read or not all(x.inner and x.grows_with_rows for x in read):
        return None
    if operator_for(node).kind is Kind.RESHAPE:  # Rows stay as many values apart as they were.
        inner, rest = divmod((read[0].inner or 1) * read[0].row_step, made.row_step or 1)
        return inner if inner and not rest and made.row_length % inner == 0 else None
    if made.row_length == 1:
        return 1
    kept = {x.inner for x in read if x.row_length == made.row_length}
    return kept.pop() if len(kept) == 1 else None
