"""Choosing the arithmetic: exact where it is possible and accurate, and otherwise float32."""

import msgspec
import numpy as np

from batchproof.errors import BatchproofError, ParityError
from batchproof_training.export.checks import (
    LIMITS,
    SOURCE_LIMITS,
    compare_with_source,
    disagreement,
    measure,
)
from batchproof_training.export.draft import Draft
from batchproof_training.export.exact.context import NoExactFormError
from batchproof_training.export.exact.rewrite import make_exact
from batchproof_training.export.prepare.check_rows import probe_rows
from batchproof_training.graph.verdicts import report_checks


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
