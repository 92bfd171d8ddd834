"""Whether one row's answer depends on another: by rule, then by trial."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.compiler.analysis.file_trials import file_setting, first_differing_node
from batchproof.compiler.ir.execute import open_graph, run_graph, run_node, runtime_errors
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import SIZES, Layout, Layouts
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind, Use
from batchproof.errors import BatchproofError
from batchproof.tensors import Array, Tensors, count_rows, take
from batchproof.trials import one_at_a_time, run_trials

_TRIAL_ROWS = 5

WITHIN_A_ROW = "Work along another axis, or move this step out of the model."


@dataclass(frozen=True)
class Suspicion:
    """Why a node looks as if one row's result depends on another, as the end of a sentence."""

    problem: str
    needs_trial: bool = True  # If not, it is certain, though no small batch would show it.


def refuse_by_rule(graph: Graph, layouts: Layouts, rows: Tensors, fixed_batch: int | None) -> None:
    """Follow the batch axis through each node. Rows are called mixed only if a trial shows it."""
    for node in graph.nodes:
        if (found := _suspicion(graph, node, layouts)) is None:
            continue
        if fixed_batch == 1:
            raise BatchproofError(_not_opened(node))
        if not found.needs_trial or _shows_mixing(graph, layouts, rows):
            raise BatchproofError(f"Cannot export: {node} {found.problem}")
        raise BatchproofError(
            f"Cannot export, since it cannot tell whether rows stay apart. No answer changed in a "
            f"trial on {_TRIAL_ROWS} rows, but it looks as if {node} {found.problem}"
        )


def refuse_by_trial(graph: Graph, generated: Tensors, fixed_batch: int | None) -> None:
    """Catch what the rules do not know: change a row's neighbours, place and batch size."""
    rows = take(generated, slice(_TRIAL_ROWS))
    with runtime_errors():
        _, found = run_trials([one_at_a_time("1 thread", open_graph(graph, threads=1))], rows)
        if found is None or found.cause == "rounding":
            return
        node = first_differing_node(graph.to_model(), rows, found) or "the model"
    if found.cause == "randomness":
        raise BatchproofError(f"Cannot export: {node} gives other values each run. Remove it.")
    if fixed_batch == 1:
        raise BatchproofError(_not_opened(node))
    raise BatchproofError(
        f"Cannot export: {node} mixes rows. In a trial on {count_rows(rows)} rows, an answer "
        f"changed with the batch ({found.plan.varied}). {WITHIN_A_ROW}"
    )


def _shows_mixing(graph: Graph, layouts: Layouts, sample: Tensors) -> bool:
    if not all(name in layouts and layouts[name].rows_first for name in graph.outputs):
        return True
    rows = take(sample, np.arange(_TRIAL_ROWS) % count_rows(sample))
    try:
        with runtime_errors():
            _, found = run_trials([file_setting(graph.to_model(), "1 thread")], rows)
    except BatchproofError:  # Some batch size does not even give an answer for each row.
        return True
    return found is not None and found.cause != "rounding"


def _not_opened(node: object) -> str:
    return (
        f"Cannot export: the file fixes a batch of 1, and export cannot open it at {node}. "
        "Export the model with a dynamic batch axis."
    )


def output_specs(graph: Graph, layouts: Layouts) -> list[TensorSpec]:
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


def refuse_lost_rows(graph: Graph, generated: Tensors, run_rows: int) -> None:
    """A limit on the rows that the graph computes shows only in a large batch."""
    for size in (1, _TRIAL_ROWS, max(_TRIAL_ROWS, run_rows)):
        rows = take(generated, np.arange(size) % count_rows(generated))
        for name, output in run_graph(graph, rows, size).items():
            if output.shape[:1] != (size,):
                raise BatchproofError(_not_by_row(name, size, output.shape))


def _not_by_row(name: str, rows: int, shape: Sequence[int]) -> str:
    return (
        f"Cannot export: output {name!r} does not have one row for each input row on its first "
        f"axis: {rows} rows give the shape {list(shape)}. Reshape it in the model, or remove it."
    )


def _suspicion(graph: Graph, node: Node, layouts: Layouts) -> Suspicion | None:
    read = [layouts[name] for name in node.inputs if name in layouts]
    operator = operator_for(node)
    if not any(layout.from_rows for layout in read) or operator.kind is Kind.SHAPE:
        return None
    if node.op.startswith("DynamicQuantize"):
        return Suspicion(
            "takes its quantisation scale from the whole batch. "
            "Quantise statically, or export the float model."
        )
    if any(map(_follows_batch_size, read)) and not operator.takes_sizes:
        return Suspicion("computes with the batch size. Replace that with a constant.")
    for made in (layouts[name] for name in node.outputs if name in layouts):
        if len(made.row_axes) > 1:
            return Suspicion(f"pairs every row with every other row. {WITHIN_A_ROW}")
        if not made.row_axes:
            return Suspicion(f"combines or picks values across the batch. {WITHIN_A_ROW}")
        if not made.grows_with_rows:
            return Suspicion(
                f"adds or removes rows, or has a size that depends on them. {WITHIN_A_ROW}"
            )
    first = layouts.get(node.inputs[0])
    looks_up_rows = first and first.from_rows and operator.kind is Kind.LOOKUP
    if looks_up_rows and _picks_own_values(graph, node, layouts):
        return None
    placed = [x for x in read if not x.from_rows and x.row_axes and not _same_for_each_row(x)]
    if placed and not _only_indexes(graph, node):
        return Suspicion("computes with a row's place in the batch. Take that out of the model.")
    if first and node.op == "Slice" and _cuts_rows(graph, node, first):
        return Suspicion(f"keeps only some of a large batch's rows. {WITHIN_A_ROW}", False)
    if first and first.from_rows:
        axes = operator.axes(Use(node, graph, layouts))
        if any(axis % first.rank in first.row_axes for axis in axes):
            return Suspicion(
                f"works across the batch axis, so each row depends on the others. {WITHIN_A_ROW}"
            )
    return None


def _follows_batch_size(x: Layout) -> bool:
    """Whether a tensor of a fixed shape is computed from the number of rows."""
    if x.from_rows or x.row_axes:
        return False
    return not np.array_equal(x.values[0], x.values[1], equal_nan=x.dtype.kind == "f")


def _only_indexes(graph: Graph, node: Node) -> bool:
    reader = graph.only_reader(node.output)
    return node.op == "Concat" and reader is not None and reader.op == "GatherND"


def _cuts_rows(graph: Graph, node: Node, x: Layout) -> bool:
    """Whether a Slice has a fixed bound on the batch axis, which small batches do not reach."""
    starts, ends, axes = (graph.constants.get(node.input(index)) for index in (1, 2, 3))
    for bounds in (starts, ends):
        if bounds is not None:
            for axis, bound in zip(range(x.rank) if axes is None else axes, bounds, strict=False):
                if axis % x.rank in x.row_axes and 0 < abs(int(bound)) < 2**31 - 1:
                    return True
    return False


def _same_for_each_row(x: Layout) -> bool:
    """Whether a tensor made from shapes gives both rows of the smaller run the same values."""
    if not x.grows_with_rows:
        return False
    value = np.moveaxis(x.values[0], x.row_axes[0], 0)
    half = len(value) // 2
    return np.array_equal(value[:half], value[half:]) or np.array_equal(value[::2], value[1::2])


def _picks_own_values(graph: Graph, node: Node, layouts: Layouts) -> bool:
    """Whether a lookup along the batch axis, as `mask[arange(rows), ...]` is, stays in its row."""
    data, indices, made = (layouts[name] for name in (*node.inputs, node.output))
    for run in range(len(SIZES)):
        owners, expected = data.owners(run), made.owners(run)
        picks = indices.values[run] if indices.values else _row_numbers(graph, node, layouts, run)
        if owners is None or expected is None or picks is None:
            return False
        feed = {node.inputs[0]: owners, node.inputs[1]: picks}
        (found,) = run_node(graph, node, feed).values()
        if not np.array_equal(found, expected):
            return False
    return True


def _row_numbers(graph: Graph, node: Node, layouts: Layouts, run: int) -> Array | None:
    """GatherND's indices with zeros for the part that comes from rows, if the first does not."""
    joined = graph.producer(node.inputs[1])
    if node.op != "GatherND" or joined is None or joined.op != "Concat":
        return None
    parts = [layouts[name] for name in joined.inputs]
    if parts[0].from_rows or not layouts[node.inputs[0]].rows_first:
        return None
    known = [x.values[run] if x.values else np.zeros(x.shapes[run], x.dtype) for x in parts]
    return np.concatenate(known, joined.attrs["axis"])
