"""Deciding what each column is: a number, a category, or nothing that a model should use."""

import datetime
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np

from batchproof.bundle.manifest import Column
from batchproof.errors import InputError, counted
from batchproof.schema.categories import fingerprints, spelling_matters, unnamed_fingerprints
from batchproof.schema.values import TRUTHS, Cells, convert_each, is_missing, is_number, to_bit
from batchproof.tables.chunk import Declared
from batchproof.tensors import Array
from batchproof_training.data.raw_column import RawColumn, listed, lookalikes

Kind = Literal["category", "number"]

MOST_CATEGORIES = 256
# A category in fewer rows may be one person's, so a bundle does not spell it.
FEWEST_TO_NAME = 5
# Those beyond the commonest that are remembered as seen. They take 175 kB of a manifest a column.
MOST_RARE = 2**15
_FEW_ROWS = 20
_AN_ID = "an ID: nearly every value differs"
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

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key)$|^id[\W_]|^unnamed|^index$)|[a-z]I[Dd]$")
# These also end the names of measurements, so the values must agree.
_NUMBERED = re.compile(
    r"(?i:(^|[\W_])(number|no|num|nr|nbr|code|ref|account|acct|index)\.?$|#$)|[a-z](Number|No|Num)$"
)
_PADDED = re.compile(r"0[0-9]+")
_EMAIL = re.compile(r"\S@[\w.-]+\.[^\W\d_]{2}")


@dataclass(frozen=True)
class Reading:
    """How a column was read. `column` is None if it is left out, and `detail` then says why."""

    name: str
    column: Column | None
    detail: str


def read_column(
    raw: RawColumn, asked: Kind | None, declared: Declared | None, *, first: bool
) -> Reading:
    """The user's option comes first, then the type that the file declares, then a guess.

    Raises `InputError` for a column of numbers that has something else in it.
    """
    if asked == "number":
        return _as_number(raw, _bits_or_numbers(raw))
    if asked == "category" or declared == "category":
        return _as_category(raw, raw.counts(verbatim=True), asked=asked is not None)
    cells = raw.cells
    if declared == "timestamp" or (isinstance(cells, np.ndarray) and cells.dtype.kind in "mM"):
        return Reading(raw.name, None, "dates")
    try:
        numbers = raw.numbers()
    except InputError as not_a_number:
        return _guess_from_words(raw, not_a_number, is_text=declared == "text")
    return _guess_from_numbers(raw, numbers, is_text=declared == "text", first=first)


def _guess_from_numbers(raw: RawColumn, numbers: Array, *, is_text: bool, first: bool) -> Reading:
    name, present = raw.name, numbers[~np.isnan(numbers)]
    if not len(present):
        return Reading(name, None, "empty")
    if (present == np.rint(present)).all():
        if len(present) > _FEW_ROWS and _are_days(present):
            return Reading(name, None, "dates")
        if len(present) > _FEW_ROWS and _is_id(name, present, len(numbers), first=first):
            return Reading(name, None, _AN_ID)
        if _are_long_codes(present):
            return _as_codes(raw, "too long to be quantities")
        if have_leading_zeros(raw.cells):
            return _as_codes(raw, "with leading zeros")
    if is_text and _could_be_codes(len(np.unique(present)), len(present)):
        return _as_codes(raw, "stored as text")
    return _as_number(raw, numbers)


def _guess_from_words(raw: RawColumn, not_a_number: InputError, *, is_text: bool) -> Reading:
    name, cells = raw.name, raw.cells
    sample = list(islice((cell for cell in cells if not is_missing(cell)), 1000))
    if sum(map(_is_date, sample)) > _MOSTLY * len(sample):
        return Reading(name, None, "dates")
    if any(isinstance(cell, list | dict | np.ndarray) for cell in sample):
        return Reading(name, None, "nested values")
    counts = raw.counts()
    present, numeric = counts.total(), mostly_numbers(counts)
    keys = set(map(str.casefold, counts))
    if keys & {"0", "1"} and keys <= {*TRUTHS, "0", "1"}:
        return _as_number(raw, _bits_or_numbers(raw))
    if len(counts) > present / 2 and (_has_id_name(name) or (present > _FEW_ROWS and not numeric)):
        return Reading(name, None, "free text" if _is_prose(counts) else _AN_ID)
    if numeric:
        if have_leading_zeros(cells):
            return _as_codes(raw, "with leading zeros")
        if is_text and _could_be_codes(len(counts), present):
            return _as_codes(raw, "stored as text")
        fix = (
            " Correct it, or pass --category if the column holds codes, --missing if this marks a "
            "missing value, or --ignore to leave the column out."
        )
        raise InputError(not_a_number.problem + fix, not_a_number.row, name)
    if _is_prose(counts) and len(counts) > max(5, present / 10):
        return Reading(name, None, "free text")
    if len(counts) == 1 and present == len(cells):
        return Reading(name, None, "the same in every row")
    return _as_category(raw, counts)


def _as_number(raw: RawColumn, numbers: Array) -> Reading:
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return Reading(raw.name, None, "empty")
    low, high = present.min(), present.max()
    binary = bool(np.isin(present, (0, 1)).all())
    column = Column(raw.name, "number", markers=raw.missing, binary=binary)
    detail = f"always {low:g}" if low == high else f"{low:g} to {high:g}"
    return Reading(raw.name, column, detail + _missing_detail(raw, len(present)))


def _as_codes(raw: RawColumn, why: str) -> Reading:
    counts = raw.counts(verbatim=True)
    if counts.total() > _FEW_ROWS and len(counts) > counts.total() / 2:
        return Reading(raw.name, None, _AN_ID)
    reading = _as_category(raw, counts)
    return replace(reading, detail=f"{reading.detail}; codes {why} (or pass --number)")


def _as_category(raw: RawColumn, counts: Counter[str], *, asked: bool = False) -> Reading:
    """The commonest categories get an input each. The bundle spells none that may be a person's."""
    if not counts:
        return Reading(raw.name, None, "empty")
    addresses = set() if asked else set(filter(_EMAIL.search, counts))
    if len(addresses) > len(counts) / 2:
        return Reading(raw.name, None, "an ID: e-mail addresses")
    ranked = sorted(counts, key=lambda text: (-counts[text], text.casefold()))
    kept, pooled = ranked[:MOST_CATEGORIES], ranked[MOST_CATEGORIES:]
    private = addresses | _seldom_seen(counts)
    named = sorted((text for text in kept if text not in private), key=str.casefold)
    column = Column(
        raw.name,
        "category",
        tuple(named),
        markers=raw.missing,
        verbatim=spelling_matters(ranked),
        rare=fingerprints(pooled[:MOST_RARE]),
        unnamed=unnamed_fingerprints(private.intersection(kept), ranked),
    )

    detail = counted(len(counts), "value") + (f": {listed(named)}" if named else "")
    if rare := len(counts) - len(named):
        detail += f"; {rare:,} rare, kept only by checksum"
    if pooled:
        detail += f"; all but the commonest {len(kept)} count as one"
    if len(pooled) > MOST_RARE:
        detail += f", and the rarest {len(pooled) - MOST_RARE:,} as unseen"
    if pair := lookalikes(kept):
        which = "two of them" if private.intersection(pair) else listed(pair)
        detail += f"; {which} differ only by an invisible character"
    return Reading(raw.name, column, detail + _missing_detail(raw, counts.total()))


def _seldom_seen(counts: Counter[str]) -> set[str]:
    """True and false are nobody's secret, and need their names to be matched with 1 and 0."""
    if all(text.casefold() in (*TRUTHS, "0", "1") for text in counts):
        return set()
    return {text for text, count in counts.items() if count < FEWEST_TO_NAME}


def _bits_or_numbers(raw: RawColumn) -> Array:
    """A column's numbers. True and false count among them if the rest are 0 and 1."""
    try:
        return raw.numbers()
    except InputError as not_a_number:
        bits = replace(raw, cells=convert_each(raw.cells, to_bit)).numbers()
        if not np.isin(bits[~np.isnan(bits)], (0, 1)).all():
            raise not_a_number from None
        return bits


def _could_be_codes(distinct: int, rows: int) -> bool:
    """Amounts are often stored as text too, but they do not keep to a few values."""
    return distinct <= min(MOST_CATEGORIES, rows / 2)


def _looks_numeric(text: str) -> bool:
    return is_number(text) or text.casefold().lstrip("+-") in ("inf", "infinity")


def mostly_numbers(counts: Counter[str]) -> bool:
    """Whether the words among these values are mistakes. In 0, 1, 2, 3+ the last is a category."""
    numbers = [count for text, count in counts.items() if _looks_numeric(text)]
    if len(numbers) == len(counts):
        return True
    rows, numeric_rows = counts.total(), sum(numbers)
    if rows - numeric_rows == 1 and len(numbers) > 1 and rows > 4:  # A single cell is a word.
        return True
    distinct_words = len(counts) - len(numbers)
    return len(numbers) > 10 and (numeric_rows >= _MOSTLY * rows or distinct_words <= 3)


def _are_days(numbers: Array) -> bool:
    """Whether whole numbers all read as YYYYMMDD."""
    if numbers.min() < 19000101 or numbers.max() > 21001231:
        return False
    months, days = numbers // 100 % 100, numbers % 100
    return bool(((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())


def _is_date(cell: object) -> bool:
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return True
    return isinstance(cell, str) and len(cell) < 60 and bool(_DATE.fullmatch(cell.strip()))


def _is_prose(counts: Counter[str]) -> bool:
    return sum(text.count(" ") + 1 for text in counts) > 4 * len(counts)


def _missing_detail(raw: RawColumn, present: int) -> str:
    if not (count := len(raw.cells) - present):
        return ""
    markers = raw.guessed_markers()
    return f"; {count:,} missing ({markers})" if markers else f"; {count:,} missing"


def _has_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def _is_id(name: str, numbers: Array, rows: int, *, first: bool) -> bool:
    """Whether whole numbers, from a column of this many rows, only tell the rows apart."""
    distinct, low, high = len(np.unique(numbers)), numbers.min(), numbers.max()
    named, numbered = _has_id_name(name), bool(_NUMBERED.search(name))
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


def _are_long_codes(numbers: Array) -> bool:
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
