"""Finding the source's shapes, opening its batch size, and doing its arithmetic on shapes."""

import numpy as np

from batchproof.errors import BatchproofError
from batchproof.tensors import take
from batchproof_training.export.draft import Draft
from batchproof_training.graph.evaluate import run_graph
from batchproof_training.graph.layout import RESHAPES, largest_row, trace
from batchproof_training.graph.structure import Graph, Node

_OPEN_THE_BATCH = (
    "If its batch size is fixed somewhere inside, export it with a dynamic batch axis."
)


def find_layouts(draft: Draft) -> None:
    """Also sets the most rows in a run, from the size of the largest tensor."""
    draft.layouts = trace(draft.source, draft.sample, advice=_OPEN_THE_BATCH)
    fitting = 2 ** min(10, max(0, 20 - largest_row(draft.layouts).bit_length()))
    draft.run_rows = draft.options.run_rows or fitting


def free_batch(draft: Draft) -> None:
    """Open a batch size that is baked into reshapes and constants.

    At the baked size the graph computes what it did. That it is right at other sizes follows once
    its rows are shown to be independent.
    """
    graph, baked = draft.source, draft.baked
    if baked is None:
        return
    layouts = trace(graph, draft.sample, (baked, baked))
    for node in graph.nodes:
        layout = layouts.get(node.output)
        if layout is None or not layout.from_rows or not layout.rank:
            continue
        if node.op == "Reshape" and layout.shape[0] % baked == 0:
            _reshape_to(graph, node, (-1, *layout.shape[1:]))
        elif node.op in ("Add", "Sub", "Mul", "Div", "Gemm") and baked > 1:
            for index in range(2 if node.op == "Gemm" else 0, len(node.inputs)):
                value = graph.constants.get(node.inputs[index])
                tiled = value is not None and value.ndim == layout.rank and len(value) == baked
                if value is not None and tiled and (value == value[:1]).all():
                    node.inputs[index] = graph.add_constant(value[:1], "row")


def spell_out_padding(draft: Draft) -> None:
    """onnxruntime forgets a pool's dilation when it works out SAME padding."""
    for node in draft.source.nodes:
        mode, dilations = node.attrs.get("auto_pad", b""), node.attrs.get("dilations", [1])
        # Without dilation, PyTorch's meaning settles it, and onnxruntime follows that.
        if max(dilations) > 1 and all(map(node.attrs.get, ("ceil_mode", "count_include_pad"))):
            raise BatchproofError(
                f"Cannot export: runtimes disagree on what {node} divides by at the edge. "
                "Pad its input yourself, and turn its ceil_mode off."
            )
        if node.op.endswith("Pool") and mode.startswith(b"SAME") and max(dilations) > 1:
            before = draft.source.pruned(node.inputs[:1])
            (x,) = run_graph(before, take(draft.sample, [0]), 1).values()
            kernel, lengths = np.array(node.attrs["kernel_shape"]), np.array(x.shape[2:])
            strides = np.array(node.attrs.get("strides", 1))
            reach = (lengths - 1) // strides * strides + (kernel - 1) * dilations + 1
            total = np.maximum(0, reach - lengths)
            first = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            node.attrs["pads"] = [*first.tolist(), *(total - first).tolist()]
            del node.attrs["auto_pad"]


def settle_shapes(draft: Draft) -> None:
    """Replace arithmetic on shapes with its results, so that none is left to do while serving."""
    graph, layouts = draft.source, draft.layouts
    for node in [*graph.nodes]:
        made = [layouts.get(name) for name in node.outputs if name]
        values = [layout.value for layout in made if layout and layout.value is not None]
        if len(values) == len(made) and node.op != "DequantizeLinear":
            graph.constants |= zip(filter(None, node.outputs), values, strict=True)
            graph.nodes.remove(node)
        elif node.op in RESHAPES and made[0] and made[0].from_rows and made[0].grows_with_rows:
            _reshape_to(graph, node, made[0].shape)
    draft.source = graph.pruned()


def _reshape_to(graph: Graph, node: Node, shape: tuple[int, ...]) -> None:
    target = graph.add_constant(np.array(shape, np.int64), "shape")
    node.op, node.inputs, node.attrs = "Reshape", [node.inputs[0], target], {}
