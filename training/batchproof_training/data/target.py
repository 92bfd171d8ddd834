"""Finding the target column, and deciding whether it holds classes or values."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import compress

import numpy as np
from msgspec.structs import replace

from batchproof.bundle.manifest import Column, Label, Table
from batchproof.errors import BatchproofError, InputError, brief, counted
from batchproof.options.training import Task
from batchproof.schema.answers import class_index
from batchproof.schema.categories import UNSEEN, Categories, spelling_matters
from batchproof.schema.values import convert_each, name_key, tidy
from batchproof.tables.chunk import Chunk
from batchproof.tensors import Array
from batchproof_training.data.guesses import FEWEST_TO_NAME, have_leading_zeros, mostly_numbers
from batchproof_training.data.raw_column import RawColumn, listed, lookalikes

MOST_CLASSES = 1000
_FEW_VALUES = 20
_CLEARLY_RARER = 0.45  # Above this share, the next month's rows may have the other class rarer.


def find_column(chunk: Chunk, wanted: str | int) -> str:
    """A column by its name in any letter case, or by position: 0 is the first, -1 the last."""
    names = list(chunk.columns)
    if isinstance(wanted, str):
        if wanted in names:
            return wanted
        for name in names:
            if name_key(name) == name_key(wanted):
                return name
    if re.fullmatch(r"-?[0-9]{1,9}", str(wanted)):
        if -len(names) <= int(wanted) < len(names):
            return names[int(wanted)]
        raise BatchproofError(f"There is no column {wanted}: {chunk.source} has {len(names)}.")
    keys = {name_key(name): name for name in names}
    close = [keys[key] for key in get_close_matches(name_key(wanted), keys)]
    if not chunk.has_header:
        hint = "It has no header, so give a position: 0 is the first column and -1 the last."
    else:
        hint = f"Close names: {listed(close)}." if close else f"It has {listed(names, 30)}."
    raise BatchproofError(f"There is no column {wanted!r} in {chunk.source}. {hint}")


def find_classes(target: RawColumn, task: Task | None, *, codes: bool) -> tuple[Label, ...]:
    """The target's classes in order, or none for a regression.

    `codes` says that its numbers are known to be codes, and not quantities.
    """
    name, codes = target.name, codes or have_leading_zeros(target.cells)
    counts = target.counts(verbatim=codes)
    markers = target.guessed_markers() if len(counts) < 2 else ""
    hint = f" It has {markers}." if markers else ""
    if not counts:
        raise BatchproofError(f"The target {name!r} is empty in every row.{hint}")
    if len(counts) == 1:
        raise BatchproofError(
            f"The target {name!r} has only one value, {brief(next(iter(counts)))}, so there is "
            f"nothing to learn. A model needs at least two classes.{hint}"
        )
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", text) for text in counts)
    classes: Sequence[Label] = (
        sorted(map(int, counts)) if whole else sorted(counts, key=str.casefold)
    )
    if task == "regression":
        return ()
    if task is None and not codes and mostly_numbers(counts) and _is_a_quantity(classes):
        return ()
    if len(classes) > MOST_CLASSES or len(classes) > max(_FEW_VALUES, counts.total() / 2):
        hint = " If they are quantities, pass --task regression." if mostly_numbers(counts) else ""
        raise BatchproofError(
            f"The target {name!r} has {len(classes):,} different values in {counts.total():,} "
            f"rows, too many to be classes (the limit is {MOST_CLASSES}, and half the rows).{hint}"
        )
    if pair := lookalikes(counts):
        rows = (row for row, cell in enumerate(target.cells) if tidy(str(cell)) == pair[0])
        raise InputError(
            f"{brief(pair[0])} differs from the class {brief(pair[1])} only by an invisible "
            "character. Remove it.",
            next(rows, None),
        )
    return tuple(classes)


def with_decision(
    table: Table, target: Array, positive: Label | None, threshold: float | None
) -> Table:
    """Record which of two classes is to be found, and from which probability on it is predicted."""
    has = f"{table.target!r} has {len(table.classes) or 'no'} classes"
    if positive is not None:
        if len(table.classes) != 2:
            raise BatchproofError(f"--positive is for a target with two classes, and {has}.")
        table = replace(table, positive=class_index(table.classes, positive))
    if threshold is None:
        return table
    if len(table.classes) != 2 or not 0 < threshold < 1:
        raise BatchproofError(
            "A threshold is a probability between 0 and 1, for a target with two classes. "
            f"This is {threshold}, and {has}."
        )
    if table.positive is not None:
        return replace(table, threshold=(table.positive, threshold))
    shares = np.bincount(target.astype(int)) / len(target)
    if shares.min() > _CLEARLY_RARER:
        first, second = (shlex.quote(str(label)) for label in table.classes)
        raise BatchproofError(
            f"The classes of {table.target!r} are about equally common, at {shares[0]:.1%} and "
            f"{shares[1]:.1%} of the rows. Say whose probability the threshold is for: "
            f"--positive {first} or --positive {second}."
        )
    return replace(table, threshold=(int(shares.argmin()), threshold))


def encode_target(target: RawColumn, classes: Sequence[Label]) -> Array:
    """Values, or indices of classes. NaN marks a row with no target, and -1 a new label."""
    if not classes:
        return target.numbers()
    names = tuple(map(str, classes))
    known = Categories(
        Column(
            target.name, "category", names, markers=target.missing, verbatim=spelling_matters(names)
        )
    )

    def index(cell: object) -> float:
        found = known.index(cell, target.notation)
        # Some published test files end each line with a full stop.
        if found == UNSEEN and isinstance(cell, str):
            return known.index(cell.rstrip().removesuffix(".") or cell, target.notation)
        return found

    return np.array(convert_each(target.cells, index), np.float64)


def target_notices(
    target: RawColumn, encoded: Array, classes: Sequence[Label], source: str
) -> list[str]:
    """What to say of the rows with no label or a new one. Raises if there are no others."""
    name, absent, notices = target.name, np.isnan(encoded), []
    markers = target.guessed_markers() if absent.any() else ""
    hint = f" It has {markers}." if markers else ""
    if absent.all():
        raise BatchproofError(f"No row of {source} has a value for the target {name!r}.{hint}")
    if absent.any():
        notices.append(
            f"Left out {_rows(absent)} of {source} with no value for the target {name!r}.{hint}"
        )
    if classes and (new := encoded == UNSEEN).any():
        counts = Counter(str(cell).strip() for cell in compress(target.cells, new))
        if (new | absent).all():
            raise BatchproofError(
                f"The target {name!r} of {source} has {listed(sorted(counts))}, and none of the "
                f"model's classes: {listed(classes, 10)}."
            )
        # The report repeats this notice, so it spells no label that may be one person's.
        common = sorted(label for label, count in counts.items() if count >= FEWEST_TO_NAME)
        labels = f": {listed(common)}" if common else ""
        notices.append(
            f"Counted as wrong {_rows(new)} of {source} whose {name!r} is new{labels}. "
            f"The first is row {new.argmax() + 1:,}."
        )
    return notices


def _rows(mask: Array) -> str:
    return counted(int(mask.sum()), "row")


def _is_a_quantity(values: Sequence[Label]) -> bool:
    """A few whole numbers are class codes, unless they are part of a scale, such as 3 to 9."""
    numbers = [value for value in values if isinstance(value, int)]
    if len(values) == 2:
        return False
    if len(values) > _FEW_VALUES:
        return True
    if not numbers:
        return not all(str(value).isdigit() for value in values)
    lowest, highest = numbers[0], numbers[-1]
    return 1 < lowest < 10 and highest - lowest <= len(numbers) + 1
