"""Refusing a graph in which one row's answer depends on another: by rule, then by trial."""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError
from batchproof.tensors import count_rows, take
from batchproof.verify.culprit import first_differing_node
from batchproof.verify.local import file_setting
from batchproof.verify.trials import run_trials
from batchproof_training.export.draft import Draft
from batchproof_training.graph.evaluate import run_graph, runtime_errors
from batchproof_training.graph.layout import SIZES, Layout, Layouts
from batchproof_training.graph.structure import Graph, Node

_WITHIN_A_ROW = "Work along another axis, or move this step out of the model."
_TRIAL_ROWS = 5

# Operators that combine values along one axis and keep the shape, with the default for that axis.
_ALONG_AXIS = {
    "GatherElements": 0,
    "Hardmax": -1,
    "LogSoftmax": -1,
    "LpNormalization": -1,
    "Softmax": -1,
    "TopK": -1,
}
_BATCH_FIRST = {
    "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool",
    "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN", "MaxPool",
}  # fmt: skip
# Operators that may read the batch size, since it only sets the size of their result.
_SIZED_BY = {"ConstantOfShape", "Expand", "Reshape", "Resize", "Slice", "Tile"}


def refuse_mixing(draft: Draft) -> None:
    """Follow the batch axis through each node, and on to the outputs."""
    graph, layouts = draft.source, draft.layouts
    for node in graph.nodes:
        if problem := _problem(graph, node, layouts):
            raise BatchproofError(f"Cannot export: {node} {problem}")
    draft.outputs = _output_specs(graph, layouts)


def confirm_by_trial(draft: Draft) -> None:
    """Catch what the rules do not know: change a row's neighbours, place and batch size."""
    model, rows = draft.source.to_model(), take(draft.generated, slice(_TRIAL_ROWS))
    with runtime_errors():
        _, found = run_trials([file_setting(model, "1 thread")], rows)
        if found is None or found.cause == "rounding":
            return
        node = first_differing_node(model, rows, found) or "the model"
    if found.cause == "randomness":
        raise BatchproofError(f"Cannot export: {node} gives other values each run. Remove it.")
    raise BatchproofError(
        f"Cannot export: {node} mixes rows. In a trial on {count_rows(rows)} rows, an answer "
        f"changed with the batch ({found.plan.varied}). {_WITHIN_A_ROW}"
    )


def _output_specs(graph: Graph, layouts: Layouts) -> list[TensorSpec]:
    specs = []
    for name in graph.outputs:
        layout = layouts.get(name)
        if layout is None or layout.dtype.kind not in "fiub":
            raise BatchproofError(f"Cannot export: output {name!r} is not a tensor of numbers.")
        if not layout.rows_first:
            raise BatchproofError(_not_by_row(name, SIZES[0], layout.shapes[0]))
        if not layout.row_size:
            raise BatchproofError(f"Cannot export: output {name!r} is empty. Remove it.")
        specs.append(
            TensorSpec(name, layout.dtype.name, layout.shape[1:], graph.labels.get(name, ()))
        )
    return specs


def _problem(graph: Graph, node: Node, layouts: Layouts) -> str | None:
    read = [layouts[name] for name in node.inputs if name in layouts]
    if not any(layout.from_rows for layout in read) or node.op in ("Shape", "Size"):
        return None
    if node.op.startswith("DynamicQuantize"):
        return (
            "takes its quantisation scale from the whole batch. "
            "Quantise statically, or export the float model."
        )
    counts = [x for x in read if not x.from_rows and x.value is None and not x.row_axes]
    if counts and node.op not in _SIZED_BY:
        return "computes with the batch size. Replace that with a constant."
    for made in (layouts[name] for name in node.outputs if name in layouts):
        if len(made.row_axes) > 1:
            return f"pairs every row with every other row. {_WITHIN_A_ROW}"
        if not made.row_axes:
            return f"combines or picks values across the batch. {_WITHIN_A_ROW}"
        if not made.grows_with_rows:
            return f"adds or removes rows, or has a size that depends on them. {_WITHIN_A_ROW}"
    first = layouts.get(node.inputs[0])
    if first and node.op == "Slice" and _cuts_rows(graph, node, first):
        return f"keeps only some of a large batch's rows. {_WITHIN_A_ROW}"
    if (
        first
        and first.from_rows
        and any(a % first.rank in first.row_axes for a in _axes(graph, node, first))
    ):
        return f"works across the batch axis, so each row depends on the others. {_WITHIN_A_ROW}"
    return None


def _cuts_rows(graph: Graph, node: Node, x: Layout) -> bool:
    """Whether a Slice has a fixed bound on the batch axis, which small batches do not reach."""
    starts, ends, axes = (graph.constants.get(node.input(index)) for index in (1, 2, 3))
    return any(
        axis % x.rank in x.row_axes and 0 < abs(int(bound)) < 2**31 - 1
        for bounds in (starts, ends)
        if bounds is not None
        for axis, bound in zip(range(x.rank) if axes is None else axes, bounds, strict=False)
    )


def refuse_lost_rows(draft: Draft) -> None:
    """A limit on the rows that the graph computes shows only in a large batch."""
    for size in (1, _TRIAL_ROWS, max(_TRIAL_ROWS, draft.run_rows)):
        rows = take(draft.generated, np.arange(size) % count_rows(draft.generated))
        outputs = run_graph(draft.source, rows, size)
        for spec in draft.outputs:
            if outputs[spec.name].shape != (size, *spec.shape):
                raise BatchproofError(_not_by_row(spec.name, size, outputs[spec.name].shape))


def _not_by_row(name: str, rows: int, shape: Sequence[int]) -> str:
    return (
        f"Cannot export: output {name!r} does not have one row for each input row on its first "
        f"axis: {rows} rows give the shape {list(shape)}. Reshape it in the model, or remove it."
    )


def _axes(graph: Graph, node: Node, x: Layout) -> Sequence[int]:
    """The axes of its first input along which a node combines or moves values."""

    def given(index: int) -> list[int] | None:
        value = graph.constants.get(node.input(index))
        return None if value is None else [int(number) for number in value.ravel()]

    if node.op in _ALONG_AXIS:
        return [node.attrs.get("axis", _ALONG_AXIS[node.op])]
    if node.op in _BATCH_FIRST:
        return range(1, x.rank)
    if node.op in ("LayerNormalization", "RMSNormalization"):
        return range(node.attrs.get("axis", -1) % x.rank, x.rank)
    if node.op == "MeanVarianceNormalization":
        return list(node.attrs.get("axes", [0, 2, 3]))
    if node.op in ("Gather", "Concat", "Split"):
        return [node.attrs.get("axis", 0)]
    if node.op in ("CumSum", "CumProd"):
        return given(1) or []
    if node.op in ("GRU", "LSTM", "RNN"):
        return [node.attrs.get("layout", 0), 2]
    if node.op == "Slice" and (steps := given(4)):
        return [
            axis for axis, step in zip(given(3) or range(x.rank), steps, strict=False) if step != 1
        ]
    return []
