"""Refusing a graph in which one row's answer depends on another: by rule, then by trial."""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError
from batchproof.tensors import count_rows, take
from batchproof.verify.culprit import first_differing_node
from batchproof.verify.local import file_setting
from batchproof.verify.trials import Setting, run_trials
from batchproof_training.export.draft import Draft
from batchproof_training.export.prepare.suspects import WITHIN_A_ROW, suspicion
from batchproof_training.graph.evaluate import open_graph, run_graph, runtime_errors
from batchproof_training.graph.layout import SIZES, Layouts
from batchproof_training.graph.structure import Graph, Node

_TRIAL_ROWS = 5


def refuse_mixing(draft: Draft) -> None:
    """Follow the batch axis through each node, and on to the outputs."""
    for node in draft.source.nodes:
        if problem := suspicion(draft.source, node, draft.layouts):
            raise BatchproofError(_verdict(draft, node, problem))
    draft.outputs = _output_specs(draft.source, draft.layouts)


def confirm_by_trial(draft: Draft) -> None:
    """Catch what the rules do not know: change a row's neighbours, place and batch size."""
    run, rows = open_graph(draft.source, threads=1), take(draft.generated, slice(_TRIAL_ROWS))
    with runtime_errors():
        _, found = run_trials([Setting("1 thread", lambda batches: list(map(run, batches)))], rows)
        if found is None or found.cause == "rounding":
            return
        node = first_differing_node(draft.source.to_model(), rows, found) or "the model"
    if found.cause == "randomness":
        raise BatchproofError(f"Cannot export: {node} gives other values each run. Remove it.")
    if draft.baked == 1:
        raise BatchproofError(_not_opened(node))
    raise BatchproofError(
        f"Cannot export: {node} mixes rows. In a trial on {count_rows(rows)} rows, an answer "
        f"changed with the batch ({found.plan.varied}). {WITHIN_A_ROW}"
    )


def _verdict(draft: Draft, node: Node, problem: str) -> str:
    """Rows are called mixed only if a trial shows it."""
    if draft.baked == 1:
        return _not_opened(node)
    rows = take(draft.sample, np.arange(_TRIAL_ROWS) % count_rows(draft.sample))
    by_row = all(
        name in draft.layouts and draft.layouts[name].rows_first for name in draft.source.outputs
    )
    try:
        with runtime_errors():
            _, found = run_trials([file_setting(draft.source.to_model(), "1 thread")], rows)
        seen = found is not None and found.cause != "rounding"
    except BatchproofError:  # Some batch size does not even give an answer for each row.
        seen = True
    if seen or not by_row or "large batch" in problem:
        return f"Cannot export: {node} {problem}"
    return (
        f"Cannot export, since it cannot tell whether rows stay apart. No answer changed in a "
        f"trial on {_TRIAL_ROWS} rows, but it looks as if {node} {problem}"
    )


def _not_opened(node: object) -> str:
    return (
        f"Cannot export: the file fixes a batch of 1, and export cannot open it at {node}. "
        "Export the model with a dynamic batch axis."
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


def refuse_lost_rows(draft: Draft) -> None:
    """A limit on the rows that the graph computes shows only in a large batch."""
    for size in (1, _TRIAL_ROWS, max(_TRIAL_ROWS, draft.run_rows)):
        rows = take(draft.generated, np.arange(size) % count_rows(draft.generated))
        outputs = run_graph(draft.source, rows, size)
        for spec in draft.outputs:
            if outputs[spec.name].shape[:1] != (size,):
                raise BatchproofError(_not_by_row(spec.name, size, outputs[spec.name].shape))


def _not_by_row(name: str, rows: int, shape: Sequence[int]) -> str:
    return (
        f"Cannot export: output {name!r} does not have one row for each input row on its first "
        f"axis: {rows} rows give the shape {list(shape)}. Reshape it in the model, or remove it."
    )
