"""A replay's findings, in lines for people."""

from collections.abc import Iterator, Sequence

import msgspec

from batchproof.audit.replay import Challenge, Replayed, Tally, describe
from batchproof.errors import InputError
from batchproof.schema.answers import Answer
from batchproof.tensors import changed_rows
from batchproof.terminal import aligned

_LONGEST = 400


def decision_lines(batch: Replayed, others: Sequence[Answer | InputError] = ()) -> Iterator[str]:
    """Each decision: the row, the answer then and now, and any challenger's."""
    schema, changed = batch.scorer.schema, changed_rows(batch.then, batch.now)
    rows = schema.decode(batch.inputs)
    for index, (then, now) in enumerate(batch.answers()):
        record = batch.records[index]
        yield f"At {record.time}: {describe(record)}"
        yield f"Hash: {record.hash}"
        yield from aligned([(name, _shown(value)) for name, value in rows[index].items()])
        yield f"Then: {_shown(then)}"
        yield f"Now:  {_shown(now)}"
        yield "The bits differ." if changed[index] else "The bits are the same."
        yield from (f"The challenger: {_shown(other)}" for other in others[index : index + 1])
        yield ""


def tally_lines(tally: Tally) -> Iterator[str]:
    yield (
        f"Replayed {tally.same + tally.different:,} decisions: {tally.same:,} have the same bits, "
        f"and {tally.different:,} differ."
    )
    yield from (f"  Differs: {example}" for example in tally.examples)
    yield from (f"Not replayed, {count:,}: {why}" for why, count in tally.skipped.items())
    for place in tally.torn:
        yield f"The last record is cut short in {place}. Its answer was never sent."


def challenge_lines(name: str, version: str, found: Challenge) -> Iterator[str]:
    yield (
        f"Version {version} of {name} changes the label of {found.moves.total():,} of "
        f"{found.rows:,} decisions. A score moves by {found.total_change / max(1, found.rows):.3g} "
        f"on average, and by {found.largest_change:.3g} at most."
    )
    yield from aligned([(f"{a} -> {b}", f"{n:,}") for (a, b), n in found.moves.most_common(20)])
    yield from (f"It refuses {count:,}: {why}" for why, count in found.refused.most_common(5))


def _shown(value: object) -> str:
    if value is None:
        return "(missing)"
    text = (
        str(value)
        if isinstance(value, str | Exception)
        else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    )
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
