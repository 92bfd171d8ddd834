"""Choosing the arithmetic: exact where it is possible and passes every check, or else float32."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from batchproof.bundle.stats import Parity
from batchproof.compiler import parity
from batchproof.compiler.analysis.sample_rows import hard_rows, judged_rows, probe_rows
from batchproof.compiler.exact.accuracy import TOO_LARGE, too_large
from batchproof.compiler.exact.context import NoExactFormError
from batchproof.compiler.frontend.classes import are_shares, log_shares
from batchproof.compiler.ir.evaluate import open_graph, relative_error, run_graph, run_reference
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import largest_row
from batchproof.compiler.ir.row_checks import report_checks
from batchproof.compiler.lowering.lower import ExactGraph, make_exact, measuring_graph
from batchproof.compiler.lowering.optimiser import nest_concats
from batchproof.compiler.onnx_file import RUNTIME_ERRORS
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
# Calibration rows are tried for refusals until their largest tensors add up to this many values.
_TRIED_VALUES = 2**25


class TooFarError(NoExactFormError):
    """A graph at full precision is too far from the true values."""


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
    """The cheapest exact graph that answers the rows, and is close enough to the truth."""
    traced, asked = folded.traced, folded.traced.source.options.precision
    in_three, kept_wide = False, set[str]()
    while True:
        exact = make_exact(
            folded.graph, traced.rows.sample, split=in_three, precision=asked, kept_wide=kept_wide
        )
        with _failure_as_no_exact_form():
            refused, reasons = _too_large(exact.graph, traced)
        narrow = [node for node in folded.graph.nodes if node.output in exact.narrow_nodes]
        if outgrown := {node.inputs[0] for node in narrow if too_large(node) in reasons}:
            kept_wide |= outgrown
            continue
        if in_three or not refused:
            try:
                with _failure_as_no_exact_form():
                    error = _checked_error(exact, folded)
                judged = _judge(exact.graph, folded, exact.precision)
                break
            except (TooFarError, DepartsError):
                if in_three:
                    raise
        in_three = True
    report_checks(exact.graph, traced.outputs, np.float64)
    nest_concats(exact.graph)
    return Lowered(
        exact.graph,
        "exact",
        error,
        *judged,
        wide_outputs=tuple(exact.wide_outputs),
        split=in_three,
        refused_rows=refused,
        precision=exact.precision,
        kept_wide=bool(kept_wide),
    )


@contextmanager
def _failure_as_no_exact_form() -> Iterator[None]:
    try:
        yield
    except BatchproofError as failure:
        raise NoExactFormError(f"the exact graph fails ({str(failure).rstrip('.')})") from failure


def _checked_error(exact: ExactGraph, folded: Folded) -> float:
    """The graph's error, if that is small enough and every runtime gives the same bits."""
    traced, error, limit = folded.traced, _measure(exact.graph, folded), LIMITS[exact.precision]
    if not error <= limit:
        reasons = [f"the exact graph is {error:.1e} from float64, over the limit of {limit:.2g}"]
        if error == np.inf:
            reasons = ["the exact graph has no answer for most of the rows that were tried"]
        if not traced.rows.real:
            reasons.append("  Pass --calibrate DATA, so that it is judged on real rows.")
        raise (TooFarError if exact.precision == "full" else DepartsError)(*reasons)
    if runtime := disagreement(exact, probe_rows(traced.graph, traced.rows), traced.run_rows):
        raise NoExactFormError(f"{runtime} gives other bits for the exact graph")
    return error


def _too_large(graph: Graph, traced: Traced) -> tuple[int, set[str]]:
    """How many rows the graph refuses for the size of their values, and all that it says of them.

    If there are too many calibration rows to try, those with the largest values are taken.
    """
    messages = np.array(list(graph.checks.values()))
    for_size = np.array([message.startswith(TOO_LARGE) for message in messages], bool)
    if not for_size.any():
        return 0, set()
    rows = traced.source.options.rows or traced.rows.sample
    sizes = [np.fmax.reduce(np.abs(x.reshape(len(x), -1)), axis=1) for x in rows.values()]
    most = max(count_rows(traced.rows.sample), _TRIED_VALUES // largest_row(traced.layouts))
    rows = take(rows, np.argsort(-np.fmax.reduce(sizes).astype(float), kind="stable")[:most])
    results = run_graph(graph.pruned(list(graph.checks)), rows, traced.run_rows)
    failed = np.concatenate([results[name] for name in graph.checks], axis=1) != 0
    # A row that failed for another cause first may hold NaN, which fails every later check.
    refused = failed.any(axis=1) & for_size[failed.argmax(axis=1)]
    return int(refused.sum()), set(messages[failed[refused].any(axis=0)].tolist())


def _in_float32(folded: Folded) -> Lowered:
    graph = folded.graph.copy()
    error = _measure(graph, folded)
    if not error <= LIMITS["float32"]:
        raise BatchproofError(
            f"Cannot export: in float32 the model is {error:.1e} from its float64 values, over the "
            f"limit of {LIMITS['float32']:.0e}. Standardise its inputs, or pass --calibrate DATA "
            "so that it is judged on real rows."
        )
    try:
        judged = _judge(graph, folded, "float32")
    except DepartsError as departure:
        raise ParityError(
            f"Cannot export: even in float32, {departure}. Write that step with other operators, "
            "or export the model with another opset."
        ) from None
    report_checks(graph, folded.traced.outputs, np.float32)
    nest_concats(graph)
    return Lowered(graph, "float32", error, *judged)


def _measure(graph: Graph, folded: Folded) -> float:
    """The error on the sample's rows that the graph answers. It is infinite if most are refused."""
    rows = folded.traced.rows.sample
    outputs = run_graph(_with_checks(graph), rows, folded.traced.run_rows)
    refused = np.zeros(count_rows(rows), bool)
    for name in graph.checks:
        refused |= outputs.pop(name)[:, 0] != 0
    if 2 * refused.sum() > len(refused):
        return np.inf
    ours, truth = (_as_judged(folded, take(x, ~refused)) for x in (outputs, folded.truth))
    return _error(ours, truth)


def _as_judged(folded: Folded, outputs: Tensors) -> Tensors:
    """The outputs, or their logarithms if they are the class probabilities of images."""
    truth, *others = folded.truth.values()
    if folded.graph.takes_pixels and not others and truth.ndim == 2 and are_shares(truth):
        return {name: log_shares(x) for name, x in outputs.items()}
    return outputs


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


def _judge(graph: Graph, folded: Folded, kind: str) -> tuple[Parity | None, int]:
    """The judge's figures, and how many rows it found onnxruntime to be wrong on."""
    traced = folded.traced
    source, run = traced.source, open_graph(_with_checks(graph))
    usual = _answers(run, graph, judged_rows(traced.graph, traced.rows, traced.shortest))
    hard = _answers(run, graph, hard_rows(traced.rows, source.table, traced.layouts))
    rows = [row for row, _ in usual + hard]
    ours = [_as_judged(folded, answer) for _, answer in usual + hard]
    half = any(layout.dtype == np.float16 for layout in traced.layouts.values())
    limit = max(SOURCE_LIMITS[kind], half * _HALF_PRECISION_LIMIT)

    def head(row: Tensors, outputs: Tensors) -> Tensors:
        return _as_judged(folded, parity.with_head(source.options, row, outputs))

    original = parity.Original(
        source.file, source.fixed_batch or 1, traced.frozen, traced.row_axes, head
    )
    schema = schema_for(traced.graph.inputs, source.table)
    empty = {spec.name: np.empty((1, *spec.shape), spec.dtype) for spec in source.empty_inputs}
    given = [schema.with_text(row) | empty for row in rows]
    verdict = parity.judge(original, given, ours, limit, len(usual), labels=kind not in NARROW)
    if verdict is None:
        return None, 0
    if (index := verdict.departing) is None:
        return verdict.parity, verdict.nonstandard
    node = parity.first_departure(original, given[index], _every_tensor(traced, rows[index]), limit)
    problem = (
        f"its answers are up to {verdict.parity.worst:.1e} from the source's in onnxruntime, and "
        f"{verdict.parity.labels_changed} labels differ"
    )
    if index >= len(usual):
        problem = "it differs from the source on a row of huge, tiny, equal or missing values"
    raise DepartsError(f"{problem}, from {Node.from_proto(node)} on" if node else problem)


def _answers(
    run: Callable[[Tensors], Tensors], graph: Graph, rows: Iterable[Tensors]
) -> list[tuple[Tensors, Tensors]]:
    """Each row that the graph answers, with its answer."""
    answered = []
    for row in rows:
        try:
            outputs = run(row)
        except RUNTIME_ERRORS:  # such as for a length that the model does not take
            continue
        refused = any(outputs.pop(name).any() for name in graph.checks)
        if not refused and all(x.size for x in outputs.values()):
            for name in graph.labels.keys() & outputs.keys():
                outputs[name] = np.array(graph.labels[name], object)[outputs[name]]
            answered.append((row, outputs))
    return answered


def _every_tensor(traced: Traced, row: Tensors) -> Tensors:
    names = [name for node in traced.graph.nodes for name in node.outputs if name in traced.layouts]
    run = open_graph(measuring_graph(traced.graph, names, traced.rows.sample))
    values = run(take(row, [0] * (traced.source.fixed_batch or 1))).values()
    return dict(zip(names, values, strict=True))


def _with_checks(graph: Graph) -> Graph:
    return replace(graph, outputs=[*graph.outputs, *graph.checks])
