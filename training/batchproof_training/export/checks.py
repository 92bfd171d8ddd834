"""What export demands of its own result before it writes anything."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from batchproof.columns.codec import Codec
from batchproof.graphs.tracing import describe_node
from batchproof.tensors import Tensors, changed_rows, count_rows, join, split, take
from batchproof_training.export.draft import Draft
from batchproof_training.export.exact.rewrite import ExactGraph, measuring_graph
from batchproof_training.export.parity import Source, first_departure, judge, pooled
from batchproof_training.export.prepare.check_rows import judged_rows
from batchproof_training.graph.evaluate import open_graph, relative_error, run_graph, run_reference
from batchproof_training.graph.structure import Graph

# RMS error against the unfolded network in float64, relative to each output's RMS.
LIMITS = {"exact": 1e-5, "float32": 1e-3}
# The share of whole-number outputs, such as labels, that may fall the other side of a tie.
_TIES = 0.02
# For the worst row against the source in onnxruntime, in the same measure.
SOURCE_LIMITS = {"exact": 1e-4, "float32": 1e-3}
_HALF_PRECISION_LIMIT = 2e-2


def measure(graph: Graph, draft: Draft) -> tuple[float, int]:
    """The error on the sample's rows that the graph answers, and how many it refuses."""
    outputs = run_graph(
        replace(graph, outputs=[*graph.outputs, *graph.checks]), draft.sample, draft.run_rows
    )
    refused = np.zeros(count_rows(draft.sample), bool)
    for name in graph.checks:
        refused |= outputs.pop(name)[:, 0] != 0
    if 2 * refused.sum() > len(refused):
        return np.inf, int(refused.sum())
    return _error(take(outputs, ~refused), take(draft.truth, ~refused)), int(refused.sum())


def _error(outputs: Tensors, truth: Tensors) -> float:
    errors = [0.0]
    for name, ours in outputs.items():
        if ours.dtype.kind == "f":
            wide = ours.astype(np.float64)
            if ours.dtype == np.float16:  # It is not blamed for being one.
                half = np.abs(np.spacing(ours)).astype(np.float64) / 2
                wide = truth[name].clip(wide - half, wide + half)
            errors.append(relative_error(wide, truth[name]))
        elif (share := float(np.mean(ours != truth[name]))) > _TIES:
            errors.append(share)
    return max(errors)


def compare_with_source(graph: Graph, draft: Draft, limit: float) -> str | None:
    """Record the judge's figures in the draft, or say how the graph departs from its source."""
    run, rows, ours = open_graph(replace(graph, outputs=[*graph.outputs, *graph.checks])), [], []
    for row in judged_rows(draft):
        with suppress(Exception):  # A length that the model does not take.
            outputs = run(row)
            refused = any(outputs.pop(name).any() for name in graph.checks)
            if not refused and all(x.size for x in outputs.values()):
                texts = {
                    name: np.array(x, object)[outputs[name]] for name, x in graph.labels.items()
                }
                rows.append(row)
                ours.append(outputs | texts)
    del run
    if any(x.dtype == np.float16 for x in draft.layouts.values()):
        limit = _HALF_PRECISION_LIMIT
    source, given = _source(draft), [_as_given(draft, row) for row in rows]
    if (verdict := judge(source, given, ours, limit)) is None:
        return None
    if (index := verdict.departing) is not None:
        node = first_departure(source, given[index], _every_tensor(draft, rows[index]), limit)
        where = node and describe_node(node.op_type, node.name, node.output[0])
        return (
            f"its answers are up to {verdict.parity.worst:.1e} from the source's in onnxruntime, "
            f"and {verdict.parity.labels_changed} labels differ" + f", from {where} on" * bool(node)
        )
    draft.stats = msgspec.structs.replace(draft.stats, parity=(verdict.parity,))
    if verdict.nonstandard:
        draft.notes.append(
            f"On {verdict.nonstandard} rows onnxruntime departs from the ONNX standard. This "
            "model follows the standard."
        )
    return None


def _source(draft: Draft) -> Source:
    graph, options = draft.source, draft.options
    frozen = {
        node.output: (graph.constants[node.inputs[3]], graph.constants[node.inputs[4]])
        for node in graph.nodes
        if node.output in draft.norm_counts
    }
    head = partial(pooled, options.pooling, options.normalize)
    return Source(draft.file, draft.baked or 1, frozen, head)


def _as_given(draft: Draft, row: Tensors) -> Tensors:
    empty = {spec.name: np.empty((1, *spec.shape), spec.dtype) for spec in draft.empty}
    return Codec(draft.source.inputs, draft.table).with_text(row) | empty


def _every_tensor(draft: Draft, row: Tensors) -> Tensors:
    made = (name for node in draft.source.nodes for name in node.outputs)
    names = [name for name in made if name in draft.layouts]
    run = open_graph(measuring_graph(draft.source, names, draft.sample))
    values = run(take(row, [0] * (draft.baked or 1))).values()
    return dict(zip(names, values, strict=True))


def disagreement(exact: ExactGraph, rows: Tensors, run_rows: int) -> str | None:
    """Which way of running an exact graph gives other float64 bits, if any does."""
    graph = replace(exact.graph, outputs=_unique([*exact.wide_outputs, *exact.graph.outputs]))
    plain = run_graph(graph, rows, run_rows)
    if changed_rows(plain, run_graph(graph, rows, 1, optimise=True)).any():
        return "onnxruntime with its optimiser on"
    reference = join([run_reference(graph, part) for part in split(rows, run_rows)])
    return "onnx.reference" if changed_rows(plain, reference).any() else None


def _unique(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names))
