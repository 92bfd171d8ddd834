"""Finding the target column, and deciding whether it holds classes or values."""

import math
import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Literal

import numpy as np

from batchproof.bundle.manifest import Label
from batchproof.columns.values import (
    Cells,
    Notation,
    convert_each,
    name_key,
    to_category,
    to_numbers,
)
from batchproof.errors import BatchproofError, InputError, brief
from batchproof.tables.chunk import Chunk
from batchproof.tensors import Array
from batchproof_training.data.columns import count_categories, listed, mostly_numbers

Task = Literal["classification", "regression"]

MOST_CLASSES = 1000
_FEW_VALUES = 20


def find_column(chunk: Chunk, wanted: str | int) -> str:
    """A column by its name in any letter case, or by position: 0 is the first, -1 the last."""
    names = list(chunk.columns)
    if isinstance(wanted, str):
        matches = (
            [wanted] if wanted in names else [n for n in names if name_key(n) == name_key(wanted)]
        )
        if matches:
            return matches[0]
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


def find_classes(
    name: str, cells: Cells, notation: Notation, task: Task | None
) -> tuple[Label, ...]:
    """The target's classes in order, or none for a regression."""
    counts = count_categories(cells, notation)
    if not counts:
        raise BatchproofError(f"The target {name!r} is empty in every row.")
    if len(counts) == 1:
        raise BatchproofError(
            f"The target {name!r} has only one value, {brief(next(iter(counts)))}, so there is "
            "nothing to learn. A model needs at least two classes."
        )
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", text) for text in counts)
    classes: list[Label] = (
        [*sorted(map(int, counts))] if whole else [*sorted(counts, key=str.casefold)]
    )
    if task == "regression" or (
        task is None and mostly_numbers(counts) and _is_a_quantity(classes)
    ):
        return ()
    if len(classes) > MOST_CLASSES or len(classes) > max(_FEW_VALUES, counts.total() / 2):
        raise BatchproofError(
            f"The target {name!r} has {len(classes):,} different values in {counts.total():,} "
            f"rows, too many to be classes (the limit is {MOST_CLASSES}, and half the rows)."
        )
    return tuple(classes)


def encode_target(cells: Cells, classes: Sequence[Label], notation: Notation) -> Array:
    """Values, or indices of classes. NaN marks a row with no target."""
    if not classes:
        return to_numbers(cells, notation)
    indices = {str(label).casefold(): index for index, label in enumerate(classes)}

    def index(cell: object) -> float:
        text = to_category(cell, notation)
        if text is None:
            return math.nan
        # Some published test files end each line with a full stop.
        for key in (text.casefold(), text.casefold().removesuffix(".")):
            if key in indices:
                return indices[key]
        raise InputError(f"{brief(cell)} is not one of the classes: {listed(list(classes), 10)}.")

    return np.array(convert_each(cells, index), np.float64)


def _is_a_quantity(values: list[Label]) -> bool:
    """A few whole numbers are class codes, unless they are a stretch of a scale, such as 3 to 9."""
    numbers = [value for value in values if isinstance(value, int)]
    if len(values) == 2:
        return False
    if len(values) > _FEW_VALUES:
        return True
    if not numbers:
        return not all(str(value).isdigit() for value in values)
    return numbers[0] > 1 and numbers[-1] - numbers[0] <= len(numbers) + 1 and numbers[0] < 10
