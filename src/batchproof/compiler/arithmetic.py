"""Choosing the arithmetic: exact where it is possible and passes every check, or else float32."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from batchproof.bundle.stats import Parity
from batchproof.compiler import parity
from batchproof.compiler.analysis.sample_rows import judged_rows, probe_rows
from batchproof.compiler.exact.context import NoExactFormError
from batchproof.compiler.ir.evaluate import open_graph, relative_error, run_graph, run_reference
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.row_checks import report_checks
from batchproof.compiler.lowering.lower import ExactGraph, make_exact, measuring_graph
from batchproof.compiler.stages import Folded, Lowered, Traced
from batchproof.errors import BatchproofError, ParityError
from batchproof.schema import schema_for
from batchproof.tensors import Tensors, changed_rows, count_rows, join, split, take

# RMS error against the unfolded network in float64, relative to each output's RMS.
LIMITS = {"full": 1e-5, "int16": 5e-3, "int8": 0.15, "float32": 1e-3}
# The share of whole-number outputs, such as labels, that may fall the other side of a tie.
_TIES = 0.02
# For the worst row against the source in onnxruntime, in the same measure.
SOURCE_LIMITS = {"full": 1e-4, "int16": 2.5e-2, "int8": 0.75, "float32": 1e-3}
_HALF_PRECISION_LIMIT = 2e-2
# At these, a label may change, and the limits above apply to the share of labels that do.
NARROW = ("int16", "int8")


class DepartsError(NoExactFormError):
    """A graph does not give its source's answers."""


def lower(folded: Folded) -> Lowered:
    options = folded.traced.source.options
    options.progress("choosing the arithmetic")
    if options.arithmetic == "float32":
        return _in_float32(folded)
    try:
        return _exactly(folded)
    except NoExactFormError as reason:
        details = "".join(f" {line.strip()}" for line in reason.args[1:])
        if isinstance(reason, DepartsError) and options.precision != "full":
            finer = "int16" if options.precision == "int8" else "full"
            raise ParityError(
                f"Cannot export at {options.precision}: {reason}.{details} Use --precision {finer}."
            ) from None
        if options.arithmetic == "exact" or options.precision != "full":
            raise (ParityError if isinstance(reason, DepartsError) else BatchproofError)(
                f"Cannot export in exact arithmetic: {reason}.{details} Or use --arithmetic "
                "float32, whose bits hold on one machine only."
            ) from None
        fallback = (f"Using float32, because {reason}.", *reason.args[1:])
    return replace(_in_float32(folded), fallback=fallback)


def _exactly(folded: Folded) -> Lowered:
    """The cheapest exact graph that is close enough to the truth."""
    traced, asked = folded.traced, folded.traced.source.options.precision
    for in_three in (False, True):
        exact = make_exact(folded.graph, traced.rows.sample, split=in_three, precision=asked)
        limit = LIMITS[exact.precision]
        try:
            error, refused = _measure(exact.graph, folded)
            if not error <= limit or (refused and not in_three):
                continue
            runtime = disagreement(exact, probe_rows(traced.graph, traced.rows), traced.run_rows)
        except BatchproofError as failure:
            reason = f"the exact graph fails ({str(failure).rstrip('.')})"
            raise NoExactFormError(reason) from failure
        if runtime:
            raise NoExactFormError(f"{runtime} gives other bits for the exact graph")
        try:
            judged = _judge(exact.graph, traced, exact.precision)
        except DepartsError:
            if in_three:
                raise
            continue
        report_checks(exact.graph, traced.outputs, np.float64)
        wide = tuple(exact.wide_outputs)
        return Lowered(
            exact.graph, "exact", error, *judged, wide, in_three, refused, precision=exact.precision
        )
    raise (NoExactFormError if exact.precision == "full" else DepartsError)(
        f"the exact graph is {error:.1e} from float64, over the limit of {limit:.2g}",
        *["  Pass --calibrate DATA, so that it is judged on real rows."] * (not traced.rows.real),
    )


def _in_float32(folded: Folded) -> Lowered:
    graph = folded.graph.copy()
    error, _ = _measure(graph, folded)
    if not error <= LIMITS["float32"]:
        raise BatchproofError(
            f"Cannot export: in float32 the model is {error:.1e} from its float64 values, over the "
            f"limit of {LIMITS['float32']:.0e}. Standardise its inputs, or pass --calibrate DATA "
            "so that it is judged on real rows."
        )
    try:
        judged = _judge(graph, folded.traced, "float32")
    except DepartsError as departure:
        raise ParityError(
            f"Cannot export: even in float32, {departure}. Write that step with other operators, "
            "or export the model with another opset."
        ) from None
    report_checks(graph, folded.traced.outputs, np.float32)
    return Lowered(graph, "float32", error, *judged)


def _measure(graph: Graph, folded: Folded) -> tuple[float, int]:
    """The error on the sample's rows that the graph answers, and how many it refuses."""
    rows = folded.traced.rows.sample
    outputs = run_graph(_with_checks(graph), rows, folded.traced.run_rows)
    refused = np.zeros(count_rows(rows), bool)
    for name in graph.checks:
        refused |= outputs.pop(name)[:, 0] != 0
    if 2 * (count := int(refused.sum())) > len(refused):
        return np.inf, count
    return _error(take(outputs, ~refused), take(folded.truth, ~refused)), count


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


def disagreement(exact: ExactGraph, rows: Tensors, run_rows: int) -> str | None:
    """Which way of running an exact graph gives other float64 bits, if any does."""
    graph = replace(
        exact.graph, outputs=[*dict.fromkeys([*exact.wide_outputs, *exact.graph.outputs])]
    )
    plain = run_graph(graph, rows, run_rows)
    if changed_rows(plain, run_graph(graph, rows, 1, optimise=True)).any():
        return "onnxruntime with its optimiser on"
    reference = join([run_reference(graph, part) for part in split(rows, run_rows)])
    return "onnx.reference" if changed_rows(plain, reference).any() else None


def _judge(graph: Graph, traced: Traced, kind: str) -> tuple[Parity | None, int]:
    """The judge's figures, and how many rows it found onnxruntime to be wrong on."""
    source, (rows, ours) = traced.source, _answers(graph, traced)
    half = any(layout.dtype == np.float16 for layout in traced.layouts.values())
    limit = max(SOURCE_LIMITS[kind], half * _HALF_PRECISION_LIMIT)
    head = partial(parity.with_head, source.options)
    original = parity.Original(
        source.file, source.fixed_batch or 1, traced.frozen, traced.row_axes, head
    )
    schema = schema_for(traced.graph.inputs, source.table)
    empty = {spec.name: np.empty((1, *spec.shape), spec.dtype) for spec in source.empty_inputs}
    given = [schema.with_text(row) | empty for row in rows]
    if (verdict := parity.judge(original, given, ours, limit, labels=kind not in NARROW)) is None:
        return None, 0
    if (index := verdict.departing) is None:
        return verdict.parity, verdict.nonstandard
    node = parity.first_departure(original, given[index], _every_tensor(traced, rows[index]), limit)
    raise DepartsError(
        f"its answers are up to {verdict.parity.worst:.1e} from the source's in onnxruntime, and "
        f"{verdict.parity.labels_changed} labels differ"
        + (f", from {Node.from_proto(node)} on" if node else "")
    )


def _answers(graph: Graph, traced: Traced) -> tuple[list[Tensors], list[Tensors]]:
    """The rows to be judged on that the graph answers, and those answers."""
    run, rows, answers = open_graph(_with_checks(graph)), [], []
    for row in judged_rows(traced.graph, traced.rows, traced.shortest):
        with suppress(Exception):  # A length that the model does not take.
            outputs = run(row)
            refused = any(outputs.pop(name).any() for name in graph.checks)
            if not refused and all(x.size for x in outputs.values()):
                texts = {n: np.array(x, object)[outputs[n]] for n, x in graph.labels.items()}
                rows.append(row)
                answers.append(outputs | texts)
    return rows, answers


def _every_tensor(traced: Traced, row: Tensors) -> Tensors:
    names = [name for node in traced.graph.nodes for name in node.outputs if name in traced.layouts]
    run = open_graph(measuring_graph(traced.graph, names, traced.rows.sample))
    values = run(take(row, [0] * (traced.source.fixed_batch or 1))).values()
    return dict(zip(names, values, strict=True))


def _with_checks(graph: Graph) -> Graph:
    return replace(graph, outputs=[*graph.outputs, *graph.checks])
