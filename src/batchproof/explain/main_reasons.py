"""Which of a row's reasons a person should be told, and which are only rounding."""

from collections.abc import Callable, Sequence
from typing import Any

from batchproof.explain.shapley import MARGIN

Reason = dict[str, Any]

_MOST_REASONS = 4
_SMALLEST_SHARE = 0.1  # of the largest contribution either way
# Of a noticeable change. Typing the reference's values to three or four digits does less.
_SLIGHT = 0.02
# Scores and inputs are float32, whose last few bits are rounding.
_ROUNDING = 2**-20


def above_rounding(reasons: Sequence[Reason], size: float) -> list[Reason]:
    """`size` is that of the scores that the contributions are differences of."""
    largest = max(size, *(abs(reason["contribution"]) for reason in reasons))
    return [reason for reason in reasons if abs(reason["contribution"]) > _ROUNDING * largest]


def all_slight(reasons: Sequence[Reason], noticeable: float) -> bool:
    """Whether the row is the reference in all but its last digits, as far as the score can tell."""
    return all(abs(reason["contribution"]) < _SLIGHT * noticeable for reason in reasons)


def main_reasons(
    reasons: Sequence[Reason], *, of_class: bool, credible: Callable[[Reason], bool]
) -> list[Reason]:
    """The largest whose direction is sure. For a class, those for it, or else those against it."""
    ranked = sorted(reasons, key=lambda reason: -abs(reason["contribution"]))
    main = [
        reason
        for reason in ranked
        if abs(reason["contribution"]) >= _SMALLEST_SHARE * abs(ranked[0]["contribution"])
        and abs(reason["contribution"]) > MARGIN * reason.get("error", 0.0)
        and credible(reason)
    ]
    towards = [reason for reason in main if reason["contribution"] > 0]
    if of_class and towards:
        main = towards
    return main[:_MOST_REASONS]
