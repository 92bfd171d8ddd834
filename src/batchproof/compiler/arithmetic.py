"""Choosing the arithmetic: exact where it is possible and accurate, and otherwise float32."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from batchproof import tensors
from batchproof.compiler.analysis.row_checks import report_checks
from batchproof.compiler.analysis.sample_rows import judged_rows, probe_rows
from batchproof.compiler.analysis.tracing import describe_node
from batchproof.compiler.draft import Draft
from batchproof.compiler.exact.context import NoExactFormError
from batchproof.compiler.exact.lower import ExactGraph, make_exact, measuring_graph
from batchproof.compiler.ir.evaluate import open_graph, relative_error, run_graph, run_reference
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.parity import Source, first_departure, judge, pooled
from batchproof.errors import BatchproofError, ParityError
from batchproof.schema.codec import Codec
from batchproof.tensors import Tensors, changed_rows, count_rows, join, take

# RMS error against the unfolded network in float64, relative to each output's RMS.
LIMITS = {"exact": 1e-5, "float32": 1e-3}
# The share of whole-number outputs, such as labels, that may fall the other side of a tie.
_TIES = 0.02
# For the worst row against the source in onnxruntime, in the same measure.
SOURCE_LIMITS = {"exact": 1e-4, "float32": 1e-3}
_HALF_PRECISION_LIMIT = 2e-2


class DepartsError(NoExactFormError):
    """The exact graph does not give its source's answers."""


def choose_arithmetic(draft: Draft) -> None:
    if draft.options.arithmetic == "float32":
        _use_float32(draft)
        return
    try:
        _use_exact(draft)
    except NoExactFormError as reason:
        if draft.options.arithmetic == "exact":
            details = "".join(f" {line.strip()}" for line in reason.args[1:])
            raise (ParityError if isinstance(reason, DepartsError) else BatchproofError)(
                f"Cannot export in exact arithmetic: {reason}.{details} Or use --arithmetic "
                "float32, whose bits hold on one machine only."
            ) from None
        fallback = (f"Using float32, because {reason}.", *reason.args[1:])
        draft.stats = msgspec.structs.replace(draft.stats, fallback=fallback)
        _use_float32(draft)


def _use_exact(draft: Draft) -> None:
    """The cheapest exact graph that is close enough to the truth."""
    for split in (False, True):
        exact = make_exact(draft.served, draft.sample, split=split)
        try:
            error, refused = measure(exact.graph, draft)
            if not error <= LIMITS["exact"] or (refused and not split):
                continue
            runtime = disagreement(exact, probe_rows(draft), draft.run_rows)
        except BatchproofError as failure:
            reason = f"the exact graph fails ({str(failure).rstrip('.')})"
            raise NoExactFormError(reason) from failure
        if runtime:
            raise NoExactFormError(f"{runtime} gives other bits for the exact graph")
        if departure := compare_with_source(exact.graph, draft, SOURCE_LIMITS["exact"]):
            if split:
                raise DepartsError(departure)
            continue
        draft.notes += ["Each product is split in three to stay accurate, which is slower."] * split
        draft.notes += [f"{refused} of the rows that were tried would be refused."] * (refused > 0)
        draft.served, draft.arithmetic, draft.error = exact.graph, "exact", error
        draft.wide_outputs = exact.wide_outputs
        report_checks(draft.served, draft.outputs, np.float64)
        return
    raise NoExactFormError(
        f"the exact graph is {error:.1e} from float64, over the limit of {LIMITS['exact']:.0e}",
        "  Pass --calibrate DATA, so that it is judged on real rows.",
    )


def _use_float32(draft: Draft) -> None:
    error, _ = measure(draft.served, draft)
    if not error <= LIMITS["float32"]:
        raise BatchproofError(
            f"Cannot export: in float32 the model is {error:.1e} from its float64 values, over the "
            f"limit of {LIMITS['float32']:.0e}. Standardise its inputs, or pass --calibrate DATA "
            "so that it is judged on real rows."
        )
    if departure := compare_with_source(draft.served, draft, SOURCE_LIMITS["float32"]):
        raise ParityError(
            f"Cannot export: even in float32, {departure}. Write that step with other operators, "
            "or export the model with another opset."
        )
    draft.arithmetic, draft.error = "float32", error
    report_checks(draft.served, draft.outputs, np.float32)
    # Every run is padded to this size, so it is kept small.
    draft.run_rows = draft.options.run_rows or (16 if draft.run_rows >= 32 else 1)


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
    reference = join([run_reference(graph, part) for part in tensors.split(rows, run_rows)])
    return "onnx.reference" if changed_rows(plain, reference).any() else None


def _unique(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names))
