"""Choosing the arithmetic: exact where it is possible and passes every check, or else float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from batchproof.compiler.acceptance import (
    DepartsError,
    disagreement,
    error_from_float64,
    judge_graph,
    refused_as_too_large,
)
from batchproof.compiler.analysis.sample_rows import probe_rows
from batchproof.compiler.exact.accuracy import too_large
from batchproof.compiler.exact.context import NoExactFormError
from batchproof.compiler.ir.row_checks import report_checks
from batchproof.compiler.judge.distance import MEAN_LIMITS
from batchproof.compiler.lowering.lower import ExactGraph, make_exact
from batchproof.compiler.lowering.optimiser import nest_concats
from batchproof.compiler.stages import Folded, Lowered
from batchproof.errors import BatchproofError, ParityError


class TooFarError(NoExactFormError):
    """A graph at full precision is too far from the true values."""


def lower(folded: Folded) -> Lowered:
    options = folded.traced.source.options
    options.progress("choosing the arithmetic")
    if options.arithmetic == "float32":
        return _in_float32(folded)
    try:
        return _exactly(folded)
    except NoExactFormError as reason:
        if options.arithmetic == "exact" or options.precision != "full":
            raise _refusal(reason, options.precision) from None
        fallback = (f"Using float32, because {reason}.", *reason.args[1:])
    return replace(_in_float32(folded), fallback=fallback)


def _refusal(reason: NoExactFormError, precision: str) -> BatchproofError:
    details = "".join(f" {line.strip()}" for line in reason.args[1:])
    departs = isinstance(reason, DepartsError)
    if departs and precision != "full":
        finer = "int16" if precision == "int8" else "full"
        return ParityError(
            f"Cannot export at {precision}: {reason}.{details} Use --precision {finer}."
        )
    message = (
        f"Cannot export in exact arithmetic: {reason}.{details} Or use --arithmetic float32, whose "
        "bits hold on one machine only."
    )
    return ParityError(message) if departs else BatchproofError(message)


def _exactly(folded: Folded) -> Lowered:
    """The cheapest exact graph that answers the rows, and is close enough to the truth.

    A product of bytes that refuses rows goes back to full precision. If rows are still refused, or
    the graph is too far off, every product is split in three, which is the last resort.
    """
    traced, asked = folded.traced, folded.traced.source.options.precision
    split, kept_wide = False, set[str]()
    while True:
        exact = make_exact(
            folded.graph, traced.rows.sample, split=split, precision=asked, kept_wide=kept_wide
        )
        with _failure_as_no_exact_form():
            refused, messages = refused_as_too_large(exact.graph, traced)
        narrow = [node for node in folded.graph.nodes if node.output in exact.narrow_nodes]
        outgrown = {node.inputs[0] for node in narrow if too_large(node) in messages}
        if outgrown:
            kept_wide |= outgrown
            continue
        if refused and not split:
            split = True
            continue
        try:
            with _failure_as_no_exact_form():
                error = _checked_error(exact, folded)
            parity, nonstandard_rows = judge_graph(exact.graph, folded, exact.precision)
            break
        except (TooFarError, DepartsError):
            if split:
                raise
            split = True
    report_checks(exact.graph, traced.outputs, np.float64)
    nest_concats(exact.graph)
    return Lowered(
        exact.graph,
        "exact",
        error,
        parity,
        nonstandard_rows,
        wide_outputs=tuple(exact.wide_outputs),
        split=split,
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
    traced, limit = folded.traced, MEAN_LIMITS[exact.precision]
    error = error_from_float64(exact.graph, folded)
    if not error <= limit:
        reasons = [f"the exact graph is {error:.1e} from float64, over the limit of {limit:.2g}"]
        if error == np.inf:
            reasons = ["the exact graph has no answer for most of the rows that were tried"]
        if not traced.rows.real:
            reasons.append("  Pass --calibrate DATA, so that it is judged on real rows.")
        if exact.precision == "full":
            raise TooFarError(*reasons)
        raise DepartsError(*reasons)
    if runtime := disagreement(exact, probe_rows(traced.graph, traced.rows), traced.run_rows):
        raise NoExactFormError(f"{runtime} gives other bits for the exact graph")
    return error


def _in_float32(folded: Folded) -> Lowered:
    graph = folded.graph.copy()
    error = error_from_float64(graph, folded)
    limit = MEAN_LIMITS["float32"]
    if not error <= limit:
        raise BatchproofError(
            f"Cannot export: in float32 the model is {error:.1e} from its float64 values, over the "
            f"limit of {limit:.0e}. Standardise its inputs, or pass --calibrate DATA "
            "so that it is judged on real rows."
        )
    try:
        parity, nonstandard_rows = judge_graph(graph, folded, "float32")
    except DepartsError as departure:
        raise ParityError(
            f"Cannot export: even in float32, {departure}. Write that step with other operators, "
            "or export the model with another opset."
        ) from None
    report_checks(graph, folded.traced.outputs, np.float32)
    nest_concats(graph)
    return Lowered(graph, "float32", error, parity, nonstandard_rows)
