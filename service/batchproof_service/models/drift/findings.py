"""Deciding what has drifted: a change must exceed both a margin and what chance could do."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import msgspec
import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import ColumnStats, NormStats, Stats
from batchproof.schema.scores import FEWEST_ROWS
from batchproof.tensors import Array
from batchproof_service.models.drift import summaries
from batchproof_service.models.drift.profiles import Categories, Numbers, categories, numbers
from batchproof_service.models.drift.sums import Sums

SHIFT_MARGIN = 0.2  # standard deviations
SPREAD_MARGIN = 1.25  # times
RATE_MARGIN = 0.05  # of the rows
STANDARD_ERRORS = 4

Verdict = Literal["ok", "drifted", "not judged"]


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    flagged: bool
    verdict: Verdict
    summary: str
    capped: bool  # whether the sizes of `shift` and `spread_ratio` are only lower bounds
    rows: int  # that it is about
    latest: bool = False  # whether those are only the latest of the window
    shift: float | None = None
    spread_ratio: float | None = None
    missing_rate: float | None = None
    unseen_rate: float | None = None
    distance: float | None = None
    then: Numbers | Categories | None = None
    now: Numbers | Categories | None = None


class Drift(msgspec.Struct, frozen=True):
    rows: int
    fewest_rows: int
    columns: list[Finding]
    outputs: list[Finding]
    norms: list[Finding]


def judge(whole: Sums, latest: Sums, stats: Stats, inputs: Table | None, outputs: Table) -> Drift:
    """Each finding is about the whole window, unless only its latest rows have drifted."""

    def either(find: Callable[[Sums, bool], list[Finding]]) -> list[Finding]:
        sudden = {at: new for at, new in enumerate(find(latest, True)) if new.flagged}
        return [
            _as_latest(sudden[at]) if at in sudden and not old.flagged else old
            for at, old in enumerate(find(whole, False))
        ]

    columns = either(partial(_columns, "columns", inputs, stats.columns, stats.rows))
    scores = either(partial(_columns, "outputs", outputs, stats.outputs, stats.output_rows))
    if outputs.columns and not stats.outputs:
        name = outputs.columns[0].name
        scores = [Finding(name, False, "not judged", summaries.NO_SCORES, capped=False, rows=0)]
    norms = either(lambda sums, _: _norms(stats.norms, sums))
    return Drift(int(whole.get("rows", 0)), FEWEST_ROWS, columns, scores, norms)


def _as_latest(finding: Finding) -> Finding:
    summary = f"In the latest {finding.rows:,} rows only. {finding.summary}"
    return msgspec.structs.replace(finding, summary=summary, latest=True)


def _columns(
    kind: str,
    table: Table | None,
    stats: Sequence[ColumnStats],
    count: int | None,
    sums: Sums,
    latest: bool,
) -> list[Finding]:
    if not table or kind not in sums:
        return []
    rows, trained, changed = int(sums["rows"]), count or math.inf, sums[f"{kind} changed"]
    return [
        _category(seen, column.categories, sums[f"{kind} {index}"], rows, trained)
        if column.categories
        else _number(seen, sums[kind][:, index], int(changed[index]), rows, trained, latest)
        for index, (seen, column) in enumerate(zip(stats, table.columns, strict=True))
    ]


def _norms(stats: Sequence[NormStats], sums: Sums) -> list[Finding]:
    return [
        _norm(norm, sums[f"norm {index}"], int(sums["norm rows"]))
        for index, norm in enumerate(stats if "norm rows" in sums else ())
    ]


def _category(
    seen: ColumnStats, names: tuple[str, ...], counts: Array, rows: int, trained: float
) -> Finding:
    missing, chance = 1 - int(counts.sum()) / rows, _chance(rows, trained)
    expected = np.array([*seen.shares, max(0.0, 1 - sum(seen.shares) - seen.missing)])
    # Training's shares end with all that it did not keep, so rare and unseen go together.
    shares = np.append(counts[:-2], counts[-2:].sum()) / rows
    distance = float(np.abs(shares - expected).sum() / 2)
    # By chance each share is off by 0.8 standard errors, and their sum varies by at most 0.5.
    usual = 0.4 * np.sqrt(expected * (1 - expected)).sum() / STANDARD_ERRORS
    moved = (
        _rate_moved(missing, seen.missing, chance)
        or distance > RATE_MARGIN + chance * (usual + 0.3)
        or _rate_moved(shares[-1], expected[-1], chance)
    )
    verdict = _verdict(moved, rows)
    then, now = categories(names, expected, seen.missing), categories(names, shares, missing)
    return Finding(
        seen.name,
        verdict == "drifted",
        verdict,
        summaries.of_category(then, now) + summaries.too_few(rows, FEWEST_ROWS, "row"),
        capped=False,
        rows=rows,
        missing_rate=missing,
        unseen_rate=float(counts[-1] / rows),
        distance=distance,
        then=then,
        now=now,
    )


def _number(
    seen: ColumnStats, moments: Array, changed: int, rows: int, trained: float, latest: bool
) -> Finding:
    present, total, squares, capped, near_total, near_squares, whole_total, _ = moments.tolist()
    then, now = numbers(seen, moments, rows)
    moved, shift, ratio = False, None, None
    if present and seen.std:
        shift, ratio = _shift_and_spread(present, total, squares)
        near = _shift_and_spread(present, near_total, near_squares) if latest else (shift, ratio)
        chance = _chance(present, max(1, trained * (1 - seen.missing)))
        # A heavy tail makes a sample's spread vary more, and a small sample may miss it altogether.
        slack = SPREAD_MARGIN - 1 + chance * math.sqrt(max(0.0, seen.kurtosis - 1)) / 2
        moved = abs(near[0]) > SHIFT_MARGIN + chance or near[1] > 1 + slack or ratio < 1 - slack
        if math.isfinite(whole := whole_total / present):
            # Capping never widens a spread, but it can take a mean further out, or across zero.
            shift = math.copysign(min(abs(shift), abs(whole)), whole)
    elif present:  # With no spread to measure by, any other value is a change.
        moved = changed / present > RATE_MARGIN

    # Where the values cannot be compared, the missing rate alone decides, on all the rows.
    emptied = _rate_moved(now.missing, seen.missing, _chance(rows, trained))
    by_rate = emptied or then.mean is None
    behind = rows if by_rate or rows < FEWEST_ROWS else int(present)
    verdict = _verdict(emptied if by_rate else moved, behind)
    far = int(capped) if seen.std else 0
    summary = summaries.of_number(then, now, changed / (present or 1), far)
    return Finding(
        seen.name,
        verdict == "drifted",
        verdict,
        summary + summaries.too_few(behind, FEWEST_ROWS, "row" if behind == rows else "value"),
        capped=far > 0,
        rows=rows,
        shift=shift,
        spread_ratio=ratio,
        missing_rate=now.missing,
        then=then,
        now=now,
    )


def _norm(norm: NormStats, moments: Array, rows: int) -> Finding:
    """A layer's shift is the RMS of its channels' shifts, and likewise its spread."""
    count, total, squares, far, *_, whole_total, _ = moments
    shifts = total / np.maximum(count, 1)
    variance = np.maximum(squares / np.maximum(count, 1) - shifts**2, 0).mean()
    expected = np.divide(norm.variance, np.add(norm.variance, norm.eps)).mean()
    shift, ratio = _rms(shifts), math.sqrt(variance / expected) if expected else 1.0
    chance = _chance(rows, norm.count or math.inf) / 2  # Averaged over channels, it varies less.
    moved = shift > SHIFT_MARGIN + chance or abs(ratio - 1) > SPREAD_MARGIN - 1 + chance
    verdict, capped = _verdict(moved, rows), bool(far.any())
    shift = _rms(np.fmin(np.abs(shifts), np.abs(whole_total) / np.maximum(count, 1)))
    summary = summaries.of_norm(shift, ratio, capped=capped, drifted=verdict == "drifted")
    summary += summaries.too_few(rows, FEWEST_ROWS, "row")
    return Finding(
        norm.name,
        verdict == "drifted",
        verdict,
        summary,
        capped,
        rows,
        shift=shift,
        spread_ratio=ratio,
    )


def _shift_and_spread(count: float, total: float, squares: float) -> tuple[float, float]:
    return total / count, math.sqrt(max(0.0, squares / count - (total / count) ** 2))


def _verdict(moved: bool, rows: int) -> Verdict:
    return "not judged" if rows < FEWEST_ROWS else "drifted" if moved else "ok"


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _chance(rows: float, trained: float) -> float:
    """How far chance could move the mean of a value whose standard deviation is 1."""
    return STANDARD_ERRORS * math.sqrt(1 / rows + 1 / trained)


def _rate_moved(rate: float, expected: float, chance: float) -> bool:
    return bool(abs(rate - expected) > RATE_MARGIN + chance * math.sqrt(expected * (1 - expected)))
