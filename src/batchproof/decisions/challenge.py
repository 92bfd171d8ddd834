"""What another version would have made of recorded rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from batchproof.bundle.folder import TOKENIZER
from batchproof.columns.answers import Answer
from batchproof.columns.words import in_words
from batchproof.decisions.replay import Replayed
from batchproof.errors import BatchproofError, InputError
from batchproof.scoring.scorer import Scorer


@dataclass
class Challenge:
    """What another version makes of the same rows."""

    rows: int = 0
    moves: Counter[tuple[str, str]] = field(default_factory=Counter)  # from one label to another
    total_change: float = 0.0
    largest_change: float = 0.0
    refused: Counter[str] = field(default_factory=Counter)

    def count(self, batch: Replayed, others: list[Answer | InputError]) -> None:
        for (then, _), other in zip(batch.answers(), others, strict=True):
            if isinstance(other, InputError):
                self.refused[f"column {other.column!r}" if other.column else other.problem] += 1
            else:
                self._compare(then, other)

    def _compare(self, then: Answer, other: Answer) -> None:
        self.rows += 1
        before, after = then["prediction"], other["prediction"]
        if isinstance(before, str | int) and before != after:
            self.moves[str(before), str(after)] += 1
        ours, theirs = dict(_scores(then)), dict(_scores(other))
        change = max((abs(theirs[key] - ours[key]) for key in ours.keys() & theirs), default=0.0)
        self.total_change += change
        self.largest_change = max(self.largest_change, change)


def challenge(batch: Replayed, other: Scorer) -> list[Answer | InputError]:
    """The challenger's answers. Columns go by name, since its own may differ in order or coding."""
    codec, then = batch.scorer.codec, batch.scorer.bundle.manifest.files.get(TOKENIZER)
    if then != other.manifest.files.get(TOKENIZER):
        raise BatchproofError(
            "The challenger has another tokenizer, and the log holds only tokens."
        )
    rows = in_words(codec, batch.inputs) if codec.named else [r.inputs for r in batch.records]

    def answers(some: list[dict[str, object]]) -> list[Answer | InputError]:
        try:
            inputs = other.encode(some)
            return [*other.answers(inputs, other.run(inputs))]
        except InputError as error:
            half = len(some) // 2
            return answers(some[:half]) + answers(some[half:]) if half else [error]

    return answers(rows)


def _scores(value: object, place: tuple[object, ...] = ()) -> Iterator[tuple[object, float]]:
    if isinstance(value, float):
        yield place, value
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _scores(part, (*place, key))
