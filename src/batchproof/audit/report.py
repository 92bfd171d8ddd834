"""A replay's findings, in lines for people."""

from collections.abc import Iterator

import msgspec

from batchproof.audit.challenge import Challenge
from batchproof.audit.reader import Integrity
from batchproof.audit.replay import Decision, Replay, describe
from batchproof.errors import counted
from batchproof.explain.explainer import EXPLAINED, REASONS
from batchproof.schema.answers import Answer
from batchproof.terminal import aligned

_LONGEST = 400


def replay_lines(found: Replay) -> Iterator[str]:
    for decision in found.decisions:
        yield from _decision_lines(decision)
    yield (
        f"Replayed {counted(found.same + found.different, 'decision')}: "
        f"{counted(found.same, 'has', 'have')} the same bits, "
        f"and {counted(found.different, 'differs', 'differ')}."
    )
    yield from (f"  Differs: {example}" for example in found.differences)
    yield from (f"Not replayed, {count:,}: {why}" for why, count in found.skipped.items())
    if found.checks:
        left_out = "" if found.challenges is None else ", which no challenger is given"
        yield f"That includes {counted(found.checks, 'row')} marked as a check{left_out}."
    yield from integrity_lines(found.log)
    for challenge in found.challenges or ():
        yield from _challenge_lines(challenge)
    if found.challenges == []:
        yield "Nothing was compared: no decision is by a model that has that version."


def integrity_lines(log: Integrity) -> Iterator[str]:
    if log.breaks:
        yield f"The log was altered. Its chain fails in {counted(log.breaks, 'place')}:"
        yield from (f"  {sentence}" for sentence in log.broken)
    elif (chained := log.records + log.erased - log.unchained) and not log.unchecked:
        key = "with the key" if log.keyed else "with no key"
        heads = counted(log.heads, "published head") if log.heads else "no published head"
        yield f"The chain of {counted(chained, 'record')} holds, checked {key} and {heads}."
    yield from log.unchecked
    if log.erased:
        yield f"{counted(log.erased, 'record was', 'records were')} erased."
    if log.unchained:
        yield f"{counted(log.unchained, 'record is', 'records are')} in format 1, with no chain."
    for place in log.torn:
        yield f"The last record is cut short in {place}, as a crash leaves an answer never sent."
    for name in log.recovered:
        yield f"{name} was closed by a later start, which vouches for its end only from then on."


def _decision_lines(decision: Decision) -> Iterator[str]:
    record, row = decision.record, decision.row
    yield f"At {record.time}: {describe(record)}{', as a check' if record.check else ''}"
    yield f"Hash: {record.hash}"
    cells = row.items() if isinstance(row, dict) else [("sent", row)]
    yield from aligned([(name, _shown(value)) for name, value in cells])
    yield f"Then: {_shown(_without_reasons(decision.then))}"
    yield f"Now:  {_shown(_without_reasons(decision.now))}"
    if record.reasons and record.explained:
        yield from _reason_lines(record.reasons, record.explained)
    same = "The bits and the reasons" if record.reasons else "The bits"
    yield decision.difference or f"{same} are the same."
    if decision.challenger is not None:
        yield f"The challenger: {_shown(decision.challenger)}"
    yield ""


def _reason_lines(reasons: list[Answer], explained: Answer) -> Iterator[str]:
    def number(reason: Answer, key: str, form: str) -> str:
        return form.format(reason[key]) if isinstance(reason.get(key), float) else ""

    estimates = ", are estimates" if explained.get("estimate") else ""
    yield f"The reasons given, for the {explained.get('score')}{estimates}:"
    yield from aligned(
        [
            (
                number(reason, "contribution", "{:+.4g}") + number(reason, "error", " ± {:.2g}"),
                *(_shown(reason.get(key)) for key in ("column", "value")),
                f"against {_shown(reason.get('reference'))}",
            )
            for reason in reasons
        ]
    )


def _challenge_lines(found: Challenge) -> Iterator[str]:
    name = f"Version {found.version} of {found.model}"
    if found.labelled:
        yield (
            f"{name} changes the label of {found.moves.total():,} of "
            f"{counted(found.labelled, 'decision')}."
        )
    elif found.rows:
        shared = "no label" if found.scored else "no label, and no score of the same name"
        yield f"{name} answered {counted(found.rows, 'row')} too. The versions share {shared}."
    else:
        yield f"{name} was compared on no decision."
    yield from aligned([(f"{a} -> {b}", f"{n:,}") for (a, b), n in found.moves.most_common(20)])
    if found.scored:
        yield (
            f"A score moves by {found.total_change / found.scored:.3g} on average, and by "
            f"{found.largest_change:.3g} at most."
        )
    if found.left_out:
        yield f"Not compared, {found.left_out.total():,}:"
        yield from aligned([(f"{n:,}", why) for why, n in found.left_out.most_common(5)])


def _without_reasons(answer: Answer) -> Answer:
    return {key: value for key, value in answer.items() if key not in (REASONS, EXPLAINED)}


def _shown(value: object) -> str:
    if value is None:
        return "(missing)"
    text = (
        value
        if isinstance(value, str)
        else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    )
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
