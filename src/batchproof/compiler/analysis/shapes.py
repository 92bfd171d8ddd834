"""Rewrites that need to know a graph's shapes, and leave its values as they are."""

import numpy as np

from batchproof.compiler.analysis.batch_axis import find_layouts
from batchproof.compiler.analysis.batch_size import OPEN_THE_BATCH, reshape_to
from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import SIZES, Layout, Layouts
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind
from batchproof.errors import BatchproofError
from batchproof.tensors import Tensors, take


def with_layouts(graph: Graph, rows: Tensors) -> tuple[Graph, Layouts, dict[str, int]]:
    """Also puts each output's rows on its first axis, and says where those were that it moved."""
    graph, layouts = graph.copy(), find_layouts(graph, rows, advice=OPEN_THE_BATCH)
    moved = {}
    for name in graph.outputs:
        if name not in layouts or not graph.producer(name):
            continue
        axes, shapes = layouts[name].row_axes, layouts[name].shapes
        if len(axes) == 1 and axes[0] and tuple(shape[axes[0]] for shape in shapes) == SIZES:
            order = [*axes, *(axis for axis in range(layouts[name].rank) if axis not in axes)]
            graph.nodes.append(Node("Transpose", [graph.rename(name)], [name], {"perm": order}))
            moved[name] = axes[0]
    if moved or _unflatten_lookups(graph, layouts):
        graph = graph.pruned()
        layouts = find_layouts(graph, rows)
    return graph, layouts, moved


def _unflatten_lookups(graph: Graph, layouts: Layouts) -> bool:
    """Write `flat[arange(rows) * n + own]` as a lookup within each row. Says whether any was.

    That is how TorchScript spells `x[arange(rows), own]`, as last-token pooling has it. An `own`
    out of range would read another row, and now fails its own.
    """
    builder, makers = Builder(graph, np.float32), {node.output: node for node in graph.nodes}
    owns: dict[str, str] = {}  # for each index that was replaced
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        index = makers.get(node.input(1)) if node.op == "Gather" else None
        if index and not node.attrs.get("axis") and (own := _own_index(node, index, layouts)):
            flat, place = Value(builder, node.inputs[0]), Value(builder, own)
            sizes = [place.op("Shape", end=1), builder.value(integers([-1]))]
            by_row = flat.op("Reshape", builder.concat([*sizes, flat.op("Shape", start=1)], 0))
            node.op, node.attrs = "GatherND", {"batch_dims": 1}
            node.inputs = [by_row.name, place.unsqueeze(-1).name]
            owns[index.output] = own
        elif node.op == "Shape":
            node.inputs = [owns.get(name, name) for name in node.inputs]
        graph.nodes.append(node)
    return bool(owns)


def _own_index(lookup: Node, index: Node, layouts: Layouts) -> str | None:
    """The part of an index that comes from a row, if the rest is where that row starts."""
    if index.op != "Add" or not layouts[index.output].rows_first:
        return None
    start, own = sorted(index.inputs, key=lambda name: layouts[name].from_rows)
    flat, starts = layouts[lookup.inputs[0]], layouts[start].values
    if not (starts and flat.row_axes == [0] and flat.inner == flat.row_length):
        return None
    for value, places, rows in zip(starts, flat.sizes[0], (*SIZES, SIZES[0]), strict=False):
        if not np.array_equal(value.ravel(), np.arange(rows) * (places // rows)):
            return None
    same_shape = layouts[own].sizes == layouts[index.output].sizes
    return own if same_shape and layouts[start].rank == layouts[own].rank else None


def with_explicit_padding(graph: Graph, rows: Tensors) -> Graph:
    """onnxruntime forgets a pool's dilation when it works out SAME padding."""
    graph = graph.copy()
    for node in graph.nodes:
        mode, dilations = node.attrs.get("auto_pad", b""), node.attrs.get("dilations", [1])
        # Without dilation, PyTorch's meaning settles it, and onnxruntime follows that.
        if (
            max(dilations) > 1
            and node.attrs.get("ceil_mode")
            and node.attrs.get("count_include_pad")
        ):
            raise BatchproofError(
                f"Cannot export: runtimes disagree on what {node} divides by at the edge. "
                "Pad its input yourself, and turn its ceil_mode off."
            )
        if node.op.endswith("Pool") and mode.startswith(b"SAME") and max(dilations) > 1:
            before = graph.pruned(node.inputs[:1])
            (x,) = run_graph(before, take(rows, [0]), 1).values()
            kernel, lengths = np.array(node.attrs["kernel_shape"]), np.array(x.shape[2:])
            strides = np.array(node.attrs.get("strides", 1))
            reach = (lengths - 1) // strides * strides + (kernel - 1) * dilations + 1
            total = np.maximum(0, reach - lengths)
            first = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            node.attrs["pads"] = [*first.tolist(), *(total - first).tolist()]
            del node.attrs["auto_pad"]
    return graph


def with_settled_shapes(graph: Graph, layouts: Layouts) -> Graph:
    """Replace arithmetic on shapes with its results, so that none is left to do while serving."""
    graph = graph.copy()
    for node in [*graph.nodes]:
        made = [layouts.get(name) for name in node.outputs if name]
        values = [layout.value for layout in made if layout and layout.value is not None]
        if len(values) == len(made) and node.op != "DequantizeLinear":
            graph.constants |= zip(filter(None, node.outputs), values, strict=True)
            graph.nodes.remove(node)
        elif made[0] and made[0].from_rows and _changes_nothing(graph, node, layouts):
            node.op, node.inputs, node.attrs = "Identity", node.inputs[:1], {}
        elif node.op == "MatMul" and _is_outer_product(graph, node, layouts):
            node.op = "Mul"  # It has no sum, and so one float32 value: a rotary angle needs that.
        elif operator_for(node).kind is Kind.RESHAPE and made[0] and made[0].grows_with_rows:
            target = _constant_target(layouts[node.inputs[0]], made[0])
            if target and (made[0].from_rows or graph.lengths):
                reshape_to(graph, node, target)
    graph.skip_identities()
    return graph.pruned()


def _is_outer_product(graph: Graph, node: Node, layouts: Layouts) -> bool:
    a, b = (layouts[name] for name in node.inputs)
    return min(a.rank, b.rank) > 1 and a.shape[-1] == 1 and node.inputs[1] not in graph.constants


def _constant_target(x: Layout, y: Layout) -> tuple[int, ...] | None:
    """Reshape works out one size, and copies a 0 from the same axis of its input."""
    target = y.shape
    if target.count(-1) > 1:
        kept = [axis for axis, (a, b) in enumerate(zip(x.sizes, y.sizes, strict=False)) if a == b]
        target = tuple(0 if axis in kept else size for axis, size in enumerate(target))
    return target if target.count(-1) < 2 else None


def _changes_nothing(graph: Graph, node: Node, layouts: Layouts) -> bool:
    """Such a node would keep a norm from its layer."""
    x, y = layouts.get(node.input(0)), layouts[node.output]
    if x is None or (x.sizes, x.dtype) != (y.sizes, y.dtype):
        return False
    if node.op == "Slice":
        return bool(np.all(graph.constants.get(node.input(4), 0) > 0) or not node.input(4))
    return node.op in ("Cast", "Expand", "Tile") or (node.op, len(node.inputs)) == ("Concat", 1)
