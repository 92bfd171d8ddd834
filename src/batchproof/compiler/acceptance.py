"""The checks that a lowered graph must pass before it goes into a bundle."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from batchproof.bundle.stats import Parity
from batchproof.compiler.analysis.sample_rows import hard_rows, judged_rows
from batchproof.compiler.exact.accuracy import TOO_LARGE
from batchproof.compiler.exact.context import NoExactFormError
from batchproof.compiler.frontend.classes import are_shares, log_shares
from batchproof.compiler.ir.execute import open_graph, relative_error, run_graph, run_reference
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import largest_row
from batchproof.compiler.judge import parity
from batchproof.compiler.judge.distance import NARROW, ROW_LIMITS
from batchproof.compiler.lowering.lower import ExactGraph, measuring_graph
from batchproof.compiler.onnx_file import RUNTIME_ERRORS
from batchproof.compiler.stages import Folded, Traced
from batchproof.schema import schema_for
from batchproof.tensors import Tensors, changed_rows, count_rows, join, split, take

# The share of whole-number outputs, such as labels, that may fall the other side of a tie.
_TIES = 0.02
# For the worst row, if the source itself works in float16.
_HALF_PRECISION_LIMIT = 2e-2
# Calibration rows are tried for refusals until their largest tensors add up to this many values.
_TRIED_VALUES = 2**25


class DepartsError(NoExactFormError):
    """A graph does not give its source's answers."""


def refused_as_too_large(graph: Graph, traced: Traced) -> tuple[int, set[str]]:
    """How many rows the graph refuses for the size of their values, and all that it says of them.

    If there are too many calibration rows to try, those with the largest values are taken.
    """
    messages = np.array(list(graph.checks.values()))
    for_size = np.array([message.startswith(TOO_LARGE) for message in messages], bool)
    if not for_size.any():
        return 0, set()
    rows = traced.source.options.rows or traced.rows.sample
    by_input = [np.fmax.reduce(np.abs(x.reshape(len(x), -1)), axis=1) for x in rows.values()]
    largest_first = np.argsort(-np.fmax.reduce(by_input).astype(float), kind="stable")
    most = max(count_rows(traced.rows.sample), _TRIED_VALUES // largest_row(traced.layouts))
    rows = take(rows, largest_first[:most])
    results = run_graph(graph.pruned(list(graph.checks)), rows, traced.run_rows)
    failed = np.concatenate([results[name] for name in graph.checks], axis=1) != 0
    # A row that failed for another cause first may hold NaN, which fails every later check.
    refused = failed.any(axis=1) & for_size[failed.argmax(axis=1)]
    return int(refused.sum()), set(messages[failed[refused].any(axis=0)].tolist())


def error_from_float64(graph: Graph, folded: Folded) -> float:
    """The error on the sample's rows that the graph answers. It is infinite if most are refused."""
    rows = folded.traced.rows.sample
    outputs = run_graph(_with_checks(graph), rows, folded.traced.run_rows)
    refused = np.zeros(count_rows(rows), bool)
    for name in graph.checks:
        refused |= outputs.pop(name)[:, 0] != 0
    if 2 * refused.sum() > len(refused):
        return np.inf
    ours = _as_judged(folded, take(outputs, ~refused))
    return _error(ours, _as_judged(folded, take(folded.truth, ~refused)))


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
            if ours.dtype == np.float16:  # Its own rounding is no error.
                half = np.abs(np.spacing(ours)).astype(np.float64) / 2
                wide = truth[name].clip(wide - half, wide + half)
            errors.append(relative_error(wide, truth[name]))
        elif (share := float(np.mean(ours != truth[name]))) > _TIES:
            errors.append(share)
    return max(errors)


def disagreement(exact: ExactGraph, rows: Tensors, run_rows: int) -> str | None:
    """Which way of running an exact graph gives other float64 bits, if any does."""
    outputs = list(dict.fromkeys([*exact.wide_outputs, *exact.graph.outputs]))
    graph = replace(exact.graph, outputs=outputs)
    plain = run_graph(graph, rows, run_rows)
    if changed_rows(plain, run_graph(graph, rows, 1, optimise=True)).any():
        return "onnxruntime with its optimiser on"
    reference = join([run_reference(graph, part) for part in split(rows, run_rows)])
    return "onnx.reference" if changed_rows(plain, reference).any() else None


def judge_graph(graph: Graph, folded: Folded, kind: str) -> tuple[Parity | None, int]:
    """The judge's figures, and how many rows it found onnxruntime to be wrong on."""
    traced = folded.traced
    source, run = traced.source, open_graph(_with_checks(graph))
    usual = _answers(run, graph, judged_rows(traced.graph, traced.rows, traced.shortest))
    hard = _answers(run, graph, hard_rows(traced.rows, source.table, traced.layouts))
    rows = [row for row, _ in usual + hard]
    ours = [_as_judged(folded, answer) for _, answer in usual + hard]
    limit = ROW_LIMITS[kind]
    if any(layout.dtype == np.float16 for layout in traced.layouts.values()):
        limit = max(limit, _HALF_PRECISION_LIMIT)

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
