"""A finding for each column, score and layer, and one verdict on them all."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from batchproof.bundle.manifest import Table
from batchproof.bundle.stats import ColumnStats, NormStats, Stats
from batchproof.errors import counted
from batchproof.schema.scores import FEWEST_ROWS
from batchproof.tensors import Array
from batchproof_service.models.drift import changes, summaries
from batchproof_service.models.drift.changes import Change, Verdict
from batchproof_service.models.drift.profiles import Categories, Numbers, categories, numbers
from batchproof_service.models.drift.sums import Moments, Sums

# Fewer values do not show a column's spread, and every error is worked out from that.
FEWEST_REFERENCE_ROWS = 20


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    flagged: bool
    verdict: Verdict
    summary: str
    capped: bool  # whether the sizes of `shift` and `spread_ratio` are only lower bounds
    rows: int  # that it is about
    latest: bool = False  # whether those are only the latest of the window
    detectable: float | None = None  # the smallest change that is ruled out, in margins
    shift: float | None = None
    spread_ratio: float | None = None
    missing_rate: float | None = None
    unseen_rate: float | None = None
    distance: float | None = None
    then: Numbers | Categories | None = None
    now: Numbers | Categories | None = None


class Drift(msgspec.Struct, frozen=True):
    verdict: Verdict
    summary: str
    rows: int
    fewest_rows: int
    columns: list[Finding]
    outputs: list[Finding]
    norms: list[Finding]


class _Judgement(NamedTuple):
    verdict: Verdict
    doubt: str = ""  # why it is not judged, as a last sentence
    detectable: float | None = None


def judge(whole: Sums, latest: Sums, stats: Stats, inputs: Table | None, outputs: Table) -> Drift:
    """Each finding is about the whole window, unless only its latest rows have drifted."""

    def either(find: Callable[[Sums], list[Finding]]) -> list[Finding]:
        findings = find(whole)
        for index, sudden in enumerate(find(latest)):
            if sudden.flagged and not findings[index].flagged:
                summary = f"In the latest {sudden.rows:,} rows only. {sudden.summary}"
                findings[index] = msgspec.structs.replace(sudden, summary=summary, latest=True)
        return findings

    columns = either(lambda sums: _columns("columns", inputs, stats.columns, stats.rows, sums))
    scores = either(
        lambda sums: _columns("outputs", outputs, stats.outputs, stats.output_rows, sums)
    )
    if outputs.columns and not stats.outputs:
        name = outputs.columns[0].name
        scores = [Finding(name, False, "not judged", summaries.NO_SCORES, capped=False, rows=0)]
    norms = either(lambda sums: _norms(stats.norms, sums))

    rows = int(whole.get("rows", 0))
    verdict: Verdict = "not judged"
    if not (stats.columns or stats.outputs or stats.norms):
        summary = "Not judged: this model has no statistics to compare with."
    elif not rows:
        summary = "Not judged: no traffic yet."
    elif rows < FEWEST_ROWS:
        summary = f"Not judged: {counted(rows, 'recent row')}, and it takes {FEWEST_ROWS}."
    else:
        verdict, summary = _overall(rows, scores, columns, norms)
    return Drift(verdict, summary, rows, FEWEST_ROWS, columns, scores, norms)


def _overall(
    rows: int, scores: list[Finding], columns: list[Finding], norms: list[Finding]
) -> tuple[Verdict, str]:
    """`ok` only if every finding is."""

    def those(verdict: Verdict) -> str:
        parts = []
        if any(found.verdict == verdict for found in scores):
            parts.append("the model's answers")
        if count := sum(found.verdict == verdict for found in columns):
            parts.append(f"{count} of {counted(len(columns), 'column')}")
        if not parts and any(found.verdict == verdict for found in norms):
            parts.append("values inside the model")
        return " and ".join(parts)

    recent = f"{rows:,} recent rows"
    if drifted := [found for found in (*scores, *columns, *norms) if found.flagged]:
        if all(found.latest for found in drifted):
            recent = f"the latest {drifted[0].rows:,} of {recent}"
        return "drifted", f"{those('drifted').capitalize()} drifted, in {recent}."
    if not those("ok"):
        return "not judged", f"Nothing could be judged in {recent}."
    if unjudged := those("not judged"):
        return "not judged", f"No drift found in {recent}, but {unjudged} could not be judged."
    return "ok", f"No drift found in {recent}."


def _columns(
    kind: str, table: Table | None, stats: Sequence[ColumnStats], count: int | None, sums: Sums
) -> list[Finding]:
    if not table or kind not in sums:
        return []
    rows, findings = int(sums["rows"]), []
    for index, (seen, column) in enumerate(zip(stats, table.columns, strict=True)):
        reference = seen.rows or count or math.inf
        if column.categorical:
            counts, decisions = sums[f"{kind} {index}"], kind == "outputs"
            findings.append(_category(seen, column.categories, counts, rows, reference, decisions))
        else:
            moments, far = Moments.of(sums[kind][:, index]), int(sums[f"{kind} far"][index])
            findings.append(_number(seen, moments, far, rows, reference))
    return findings


def _norms(stats: Sequence[NormStats], sums: Sums) -> list[Finding]:
    if "norm rows" not in sums:
        return []
    rows = int(sums["norm rows"])
    return [_norm(norm, sums[f"norm {index}"], rows) for index, norm in enumerate(stats)]


def _category(
    seen: ColumnStats,
    names: tuple[str, ...],
    counts: Array,
    rows: int,
    reference: float,
    decisions: bool,
) -> Finding:
    missing, unit = 1 - int(counts.sum()) / rows, changes.unit_error(rows, reference)
    expected = np.array([*seen.shares, max(0.0, 1 - sum(seen.shares) - seen.missing)])
    # Training's shares end with all that it did not keep, so rare and unseen go together.
    shares = np.append(counts[:-2], counts[-2:].sum()) / rows
    measured = [
        changes.of_share("missing rate", seen.missing, missing, unit),
        *changes.of_categories(expected, shares, unit, reference, decisions=decisions),
    ]
    verdict, doubt, detectable = _judgement(measured, rows, reference)
    then, now = categories(names, expected, seen.missing), categories(names, shares, missing)
    return Finding(
        seen.name,
        verdict == "drifted",
        verdict,
        summaries.of_category(then, now) + doubt,
        capped=False,
        rows=rows,
        detectable=detectable,
        missing_rate=missing,
        unseen_rate=float(counts[-1] / rows),
        distance=changes.distance(expected, shares),
        then=then,
        now=now,
    )


def _number(seen: ColumnStats, moments: Moments, far: int, rows: int, reference: float) -> Finding:
    then, now = numbers(seen, moments, rows)
    unit = changes.unit_error(rows, reference)
    missing = changes.of_share("missing rate", seen.missing, now.missing, unit)
    judgement = _judgement([missing], rows, reference)

    # Unless the missing rate settles it, the values decide, and only those present count.
    values, reference_values = int(moments.present), reference * (1 - seen.missing)
    if rows >= FEWEST_ROWS and then.mean is not None and judgement.verdict != "drifted":
        measured = [missing]
        if values:
            unit = changes.unit_error(values, reference_values)
            margin = changes.FAR_MARGIN if seen.std else changes.SHARE_MARGIN
            measured.append(changes.of_far_values(far / values, unit, margin))
            if seen.std:
                measured += changes.of_values(seen, moments, reference_values)
        noun = "row" if values == rows else "value"
        judgement = _judgement(measured, values, reference_values, noun)

    shift = ratio = None
    if values and seen.std:
        shift, ratio = moments.capped.mean_and_std(values)
        if math.isfinite(whole := moments.whole.total / values):
            # Capping never widens a spread, but it can take a mean further out, or across zero.
            shift = math.copysign(min(abs(shift), abs(whole)), whole)
    return Finding(
        seen.name,
        judgement.verdict == "drifted",
        judgement.verdict,
        summaries.of_number(then, now, far, values) + judgement.doubt,
        capped=bool(seen.std and moments.beyond_cap),
        rows=rows,
        detectable=judgement.detectable,
        shift=shift,
        spread_ratio=ratio,
        missing_rate=now.missing,
        then=then,
        now=now,
    )


def _norm(norm: NormStats, sums: Array, rows: int) -> Finding:
    """A layer's shift is the RMS of its channels' shifts, and likewise its spread."""
    count, beyond_cap, whole_total, _, total, squares, *_ = sums  # of `Moments`, by channel
    count = np.maximum(count, 1)
    shifts = total / count
    ratio = norm.spread_of(np.maximum(squares / count - shifts**2, 0)) / (norm.usual_spread or 1)
    reference = norm.count or math.inf
    unit = changes.unit_error(rows, reference)
    measured = changes.of_layer(_rms(shifts), ratio, unit, measured=bool(norm.usual_spread))
    verdict, doubt, detectable = _judgement(measured, rows, reference)

    capped = bool(beyond_cap.any())
    shift = _rms(np.fmin(np.abs(shifts), np.abs(whole_total) / count))
    summary = summaries.of_norm(shift, ratio, capped=capped, drifted=verdict == "drifted")
    return Finding(
        norm.name,
        verdict == "drifted",
        verdict,
        summary + doubt,
        capped,
        rows,
        detectable=detectable,
        shift=shift,
        spread_ratio=ratio,
    )


def _judgement(
    measured: Sequence[Change], count: int, reference: float, noun: str = "row"
) -> _Judgement:
    if count < FEWEST_ROWS:
        return _Judgement("not judged", summaries.too_few(count, FEWEST_ROWS, noun))
    if round(reference, 0) < FEWEST_REFERENCE_ROWS:
        doubt = summaries.small_reference(round(reference), FEWEST_REFERENCE_ROWS)
        return _Judgement("not judged", doubt)
    verdict, worst = changes.weigh(measured)
    if verdict == "drifted":
        return _Judgement(verdict)
    doubt = "" if verdict == "ok" else summaries.unresolved(worst, count, reference, noun)
    return _Judgement(verdict, doubt, worst.detectable / worst.margin)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))
