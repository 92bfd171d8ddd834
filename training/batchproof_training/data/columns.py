"""Deciding what each column is: a number, a category, or nothing that a model should use."""

import datetime
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np

from batchproof.bundle.manifest import Column
from batchproof.columns.values import (
    Cells,
    Notation,
    convert_each,
    is_missing,
    is_number,
    to_category,
    to_numbers,
)
from batchproof.errors import InputError, brief
from batchproof.tensors import Array

MOST_CATEGORIES = 256
_FEW_ROWS = 20
# A column with at least this share of numbers is numeric, and a word in it is a mistake.
_MOSTLY = 0.9

_MONTH = r"(jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_TIME = r"\d{1,2}:\d{2}(:\d{2}([.,]\d+)?)? ?([ap]m)? ?(z|utc|[+-]\d{2}:?\d{2})?"
_DAYS = [
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|(19|20)\d{2}[-/]\d{1,2}",
    r"\d{1,2}[-/.]\d{1,2}[-/.](\d{2}|\d{4})",
    rf"(\d{{1,2}}(st|nd|rd|th|\.)?[- ])?{_MONTH},?[- ](\d{{2}}|\d{{4}})",
    rf"{_MONTH} \d{{1,2}}(st|nd|rd|th)?,? \d{{4}}",
]
_DATE = re.compile(rf"([a-z]+,? )?({'|'.join(_DAYS)})(,?[ t]{_TIME})?|{_TIME}", re.IGNORECASE)
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|index|key)$|^id[\W_]|^unnamed)|[a-z]I[Dd]$")


@dataclass(frozen=True)
class Reading:
    """How a column was read. `column` is None if it is left out, and `detail` then says why."""

    name: str
    column: Column | None
    detail: str


def read_column(name: str, cells: Cells, notation: Notation, *, first: bool) -> Reading:
    """Raises `InputError` for a column of numbers that has something else in it."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "mM":
        return Reading(name, None, "dates")
    try:
        return _read_numbers(name, to_numbers(cells, notation), first=first)
    except InputError as error:
        stray = error
    sample = list(islice((cell for cell in cells if not is_missing(cell)), 1000))
    if sum(map(_is_date, sample)) > _MOSTLY * len(sample):
        return Reading(name, None, "dates")
    if any(isinstance(cell, list | dict | np.ndarray) for cell in sample):
        return Reading(name, None, "nested values")
    counts = count_categories(cells, notation)
    present = counts.total()
    if (
        len(counts) > present / 2
        and (present > _FEW_ROWS or _ID_NAME.search(name))
        and (_ID_NAME.search(name) or not mostly_numbers(counts))
    ):
        return Reading(
            name, None, "free text" if _wordy(counts) else "an ID: nearly every value differs"
        )
    if mostly_numbers(counts):
        fix = " Correct it, leave the cell empty, or pass --ignore to leave the column out."
        raise InputError(stray.problem + fix, stray.row, name)
    if _wordy(counts) and len(counts) > max(5, present / 10):
        return Reading(name, None, "free text")
    if len(counts) == 1 and present == len(cells):
        return Reading(name, None, "the same in every row")

    by_key = sorted(counts, key=str.casefold)
    kept = sorted(
        sorted(by_key, key=lambda text: -counts[text])[:MOST_CATEGORIES], key=str.casefold
    )
    detail = f"{len(counts)} values: {listed(kept)}"
    if len(kept) < len(counts):
        detail += f"; all but the commonest {len(kept)} count as unseen"
    return Reading(
        name, Column(name, "category", tuple(kept)), detail + _missing(len(cells) - present)
    )


def count_categories(cells: Cells, notation: Notation) -> Counter[str]:
    """How often each category occurs. Case is ignored, and the commonest spelling is kept."""
    spellings = Counter(convert_each(cells, lambda cell: to_category(cell, notation)))
    del spellings[None]
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for text in sorted(spellings, key=lambda text: (-spellings[text], text)):
        counts[names.setdefault(text.casefold(), text)] += spellings[text]
    return counts


def looks_numeric(text: str) -> bool:
    return is_number(text) or text.casefold().lstrip("+-") in (
        "inf",
        "infinity",
    )


def mostly_numbers(counts: Counter[str]) -> bool:
    """Whether the words among these values are strays. In 0, 1, 2, 3+ the last is a category."""
    numbers = [count for text, count in counts.items() if looks_numeric(text)]
    if len(numbers) == len(counts):
        return True
    words = len(counts) - len(numbers)
    lone = counts.total() - sum(numbers) == 1 and len(numbers) > 1 and counts.total() > 4
    return lone or (len(numbers) > 10 and (sum(numbers) >= _MOSTLY * counts.total() or words <= 3))


def listed(values: list[str] | list[str | int], most: int = 4) -> str:
    return ", ".join(brief(value, 24) for value in values[:most]) + ", ..." * (len(values) > most)


def _read_numbers(name: str, values: Array, *, first: bool) -> Reading:
    present = values[~np.isnan(values)]
    if not len(present):
        return Reading(name, None, "empty")
    low, high = present.min(), present.max()
    named = bool(_ID_NAME.search(name)) and not name.casefold().endswith(" index")
    whole = len(present) > _FEW_ROWS and (present == np.rint(present)).all()
    if whole and (named or first):
        distinct = len(np.unique(present))
        counts_rows = distinct == len(values) and high - low < len(values) * 1.01
        if counts_rows or (named and distinct > len(present) / 2):
            return Reading(name, None, "an ID: nearly every value differs")
    if whole and low >= 19000101 and high <= 21001231 and _are_days(present):
        return Reading(name, None, "dates")
    detail = f"always {low:g}" if low == high else f"{low:g} to {high:g}"
    return Reading(name, Column(name, "number"), detail + _missing(len(values) - len(present)))


def _are_days(numbers: Array) -> bool:
    """Whether whole numbers all read as YYYYMMDD."""
    months, days = numbers // 100 % 100, numbers % 100
    return bool(((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())


def _is_date(cell: object) -> bool:
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return True
    return isinstance(cell, str) and len(cell) < 60 and bool(_DATE.fullmatch(cell.strip()))


def _wordy(counts: Counter[str]) -> bool:
    return sum(text.count(" ") + 1 for text in counts) > 4 * len(counts)


def _missing(count: int) -> str:
    return f"; {count:,} missing" if count else ""
