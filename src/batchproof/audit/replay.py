"""Running recorded rows again: through the model that answered them, or through a challenger."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from batchproof.audit.log import Record, Unreadable, as_tensors
from batchproof.bundle.folder import MANIFEST, TOKENIZER, Bundle, open_bundle, versions
from batchproof.errors import BatchproofError, InputError
from batchproof.runtime.engine import Engine
from batchproof.schema.answers import Answer
from batchproof.scorer import Scorer
from batchproof.tensors import Tensors, changed_rows

_VALUES_HELD = 2**18
_MODELS_HELD = 4
_EXAMPLES = 10


class Models:
    """A folder of models. What a log names is only ever looked up, never joined to a path."""

    def __init__(self, root: Path, device: str) -> None:
        if not root.is_dir():
            raise BatchproofError(f"There is no folder {root}. Give the folder of your models.")
        single = any((path / MANIFEST).exists() for path in versions(root))
        self._folders = {p.name: p for p in ([root.absolute()] if single else root.iterdir())}
        self._by_hash: dict[str, Bundle] = {}
        for path in (path for folder in self._folders.values() for path in versions(folder)):
            try:
                bundle = open_bundle(path)
                self._by_hash.setdefault(bundle.model_hash, bundle)
            except BatchproofError:  # It is reported as missing if a record needs it.
                continue
        self._load = lru_cache(_MODELS_HELD)(lambda path: _load(path, device))

    def recorded(self, record: Record) -> Scorer:
        if (bundle := self._by_hash.get(record.hash)) is None:
            raise BatchproofError(f"No version here has the hash {record.hash}.")
        return _unless_failed(self._load(bundle.path))

    def challenger(self, record: Record, version: str) -> Scorer:
        if record.model not in self._folders:
            raise BatchproofError(f"There is no model named {record.model!r} here.")
        return _unless_failed(self._load(self._folders[record.model] / version))


@dataclass
class Replayed:
    """Records of one model, as they were and as they are now."""

    records: list[Record]
    scorer: Scorer
    inputs: Tensors
    then: Tensors
    now: Tensors

    def answers(self) -> Iterator[tuple[Answer, Answer]]:
        then, now = (self.scorer.answers(self.inputs, outputs) for outputs in (self.then, self.now))
        return zip(then, now, strict=True)


@dataclass
class Tally:
    same: int = 0
    different: int = 0
    examples: list[str] = field(default_factory=list)
    # Why rows could not be replayed, and how many.
    skipped: Counter[str] = field(default_factory=Counter)
    torn: list[str] = field(default_factory=list)

    def count(self, batch: Replayed) -> None:
        changed = changed_rows(batch.then, batch.now)
        self.same += int((~changed).sum())
        self.different += int(changed.sum())
        for index in np.flatnonzero(changed)[: _EXAMPLES - len(self.examples)]:
            self.examples.append(
                f"{describe(batch.records[index])} ({batch.scorer.manifest.arithmetic})"
            )


def describe(record: Record) -> str:
    return f"request {record.request_id}, row {record.row}, {record.model} version {record.version}"


def replay(
    lines: Iterable[Record | Unreadable], models: Models, tally: Tally
) -> Iterator[Replayed]:
    """Whatever cannot be replayed is counted in `tally`, and the rest goes on."""
    for records in _batches(lines, tally):
        for batch in _each_that_works(records, lambda some: _run(some, models), tally.skipped):
            tally.count(batch)
            yield batch


def _batches(lines: Iterable[Record | Unreadable], tally: Tally) -> Iterator[list[Record]]:
    waiting: dict[str, list[Record]] = {}
    held = 0
    for line in lines:
        if isinstance(line, Record):
            waiting.setdefault(line.hash, []).append(line)
            held += 64 + _count([*line.inputs.values(), *line.outputs.values()])
        elif line.torn:
            tally.torn.append(line.place)
        else:
            tally.skipped[f"A line of {line.place.rpartition(',')[0]} is not a record."] += 1
        if held > _VALUES_HELD:
            yield from waiting.values()
            waiting, held = {}, 0
    yield from waiting.values()


def _count(values: list[object]) -> int:
    if not any(isinstance(value, list) for value in values[:1] + values[-1:]):
        return len(values)
    return sum(_count(value) if isinstance(value, list) else 1 for value in values)


def _each_that_works(
    records: list[Record], run: Callable[[list[Record]], Replayed], skipped: Counter[str]
) -> Iterator[Replayed]:
    about = f"{records[0].model} version {records[0].version}"
    try:
        yield run(records)
    except ValueError:
        if half := len(records) // 2:
            yield from _each_that_works(records[:half], run, skipped)
            yield from _each_that_works(records[half:], run, skipped)
        else:
            skipped[f"{about}: A record holds a row that this model does not take."] += 1
    except BatchproofError as error:
        skipped[f"{about}: {error}"] += len(records)


def _run(records: list[Record], models: Models) -> Replayed:
    scorer = models.recorded(records[0])
    inputs = scorer.schema.check(as_tensors([r.inputs for r in records], scorer.manifest.inputs))
    then = as_tensors([r.outputs for r in records], scorer.manifest.outputs)
    return Replayed(records, scorer, inputs, then, scorer.run(inputs))


def _load(path: Path, device: str) -> Scorer | BatchproofError:
    try:
        return Scorer(Engine(open_bundle(path), device=device))
    except BatchproofError as error:
        return error


def _unless_failed(loaded: Scorer | BatchproofError) -> Scorer:
    if isinstance(loaded, BatchproofError):
        raise BatchproofError(str(loaded))
    return loaded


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
    schema, then = batch.scorer.schema, batch.scorer.bundle.manifest.files.get(TOKENIZER)
    if then != other.manifest.files.get(TOKENIZER):
        raise BatchproofError(
            "The challenger has another tokenizer, and the log holds only tokens."
        )
    rows = schema.decode(batch.inputs) if schema.names else [r.inputs for r in batch.records]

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
