"""Telling whole numbers that name things from those that measure them."""

import re

import numpy as np

from batchproof.schema.values import Cells, is_number
from batchproof.tensors import Array

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key)$|^id[\W_]|^unnamed|^index$)|[a-z]I[Dd]$")
# These also end the names of measurements, so the values must agree.
_NUMBERED = re.compile(
    r"(?i:(^|[\W_])(number|no|num|nr|nbr|code|ref|account|acct|index)\.?$|#$)|[a-z](Number|No|Num)$"
)
_PADDED = re.compile(r"0[0-9]+")


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def is_id(name: str, numbers: Array, rows: int, *, first: bool) -> bool:
    """Whether whole numbers, from a column of this many rows, only tell the rows apart."""
    distinct, low, high = len(np.unique(numbers)), numbers.min(), numbers.max()
    named, numbered = has_id_name(name), bool(_NUMBERED.search(name))
    if distinct == rows and high - low < rows * 1.01:  # They count the rows.
        return first or named or numbered
    if named:
        return distinct > len(numbers) / 2
    if distinct < len(numbers) * 0.99 or low < 0 or name.casefold().endswith("index"):
        return False
    if numbered:
        return bool(np.median(numbers) >= 10_000)
    # Amounts of eight digits or more seldom all have the same count of them.
    return bool(low >= 1e7 and high < 1e20 and len(str(int(low))) == len(str(int(high))))


def are_long_codes(numbers: Array) -> bool:
    """Whether whole numbers have 15 to 20 digits, or float32 would merge a tenth of them."""
    if numbers.max() < 2**24 or numbers.max() >= 1e20:
        return False
    distinct = np.unique(numbers)
    return bool(distinct[0] >= 1e14) or len(np.unique(distinct.astype("f4"))) < len(distinct) * 0.9


def have_leading_zeros(cells: Cells) -> bool:
    """Whether some cell is written as 02860 is, and no number has a sign or a fraction."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind not in "OU":
        return False
    texts = {cell.strip() for cell in cells if isinstance(cell, str)}
    return any(map(_PADDED.fullmatch, texts)) and all(
        text.isdigit() or not is_number(text) for text in texts
    )
