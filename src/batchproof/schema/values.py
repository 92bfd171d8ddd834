"""What a cell means. Training, file scoring and the HTTP routes all read values here."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from batchproof.errors import InputError, brief
from batchproof.tensors import Array

Cells = Sequence[Any] | Array
DecimalMark = Literal[".", ","] | None

Convert = Callable[[Cells], Array]


class Notation(NamedTuple):
    """The decimal mark by which to read 1.234, and that for 1,234. With None it is refused."""

    with_point: DecimalMark
    with_comma: DecimalMark


PLAIN = Notation(".", None)

MISSING = frozenset({"", "?", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
TRUTHS = {"true": 1, "false": 0}


class Markers(NamedTuple):
    """What stands for a missing value. A marker that is a number counts however it is written."""

    words: frozenset[str]
    numbers: tuple[float, ...] = ()  # in float32, as a model's input holds them

    @staticmethod
    def of(given: Sequence[str] | None) -> "Markers":
        if given is None:
            return USUAL
        parsed = map(parse_number, given)
        numbers = [n for n in parsed if n is not None and abs(n) < FLOAT32_LIMIT]
        words = {"", *(tidy(word).casefold() for word in given), *map(_as_category, numbers)}
        return Markers(frozenset(words), tuple(np.array(numbers, np.float32).tolist()))

    def among(self, numbers: Array) -> Array:
        return np.isin(numbers.astype(np.float32), self.numbers)


USUAL = Markers(MISSING)

# The smallest magnitude that rounds to infinity in float32.
FLOAT32_LIMIT = 2.0**128 - 2.0**103
_LIMITS = {"float16": 2.0**16 - 2.0**4, "float32": FLOAT32_LIMIT, "float64": math.inf}

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"\s*[+-]?\d{1,20}\s*", re.ASCII)
_WRITTEN = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,' ]\d{3})+(\.\d+)?", re.ASCII),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}([.' ]\d{3})+(,\d+)?|\d*,\d+([eE][+-]?\d+)?)", re.ASCII),
}
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_CURRENCY = re.compile(r"[$€£¥] ?| ?[$€£¥]")
_NOT_PLAIN = re.compile(r"[^0-9eE+\-. ]")
_LONGEST_NUMBER = 400
# Every combining mark is among these characters. No language puts 32 of them in a row.
_RUN_OF_MARKS = re.compile(r"([^\w\x00-\x7f]{32})")

# In characters, for the columns that a model reads. Texts for a tokenizer have their own limit.
LONGEST_CELL = 10_000


def tidy(text: str) -> str:
    """Text with single spaces, and one spelling for each accented letter."""
    if not text.isascii():
        # Normalising sorts each run of marks in quadratic time, so a long run goes in parts.
        text = "".join(unicodedata.normalize("NFC", part) for part in _RUN_OF_MARKS.split(text))
    return " ".join(text.split())


def check_length(cell: object) -> None:
    if isinstance(cell, str) and len(cell) > LONGEST_CELL:
        raise InputError(
            f"The cell has {len(cell):,} characters, over the limit of {LONGEST_CELL:,}."
        )


def name_key(name: object) -> str:
    """Column names that share this key are the same column."""
    return tidy(str(name).replace("_", " ")).casefold()


def is_missing(value: object, markers: Markers = USUAL) -> bool:
    """Markers are for text. NaN, NaT and pandas' NA are missing whatever they are."""
    words = markers.words if isinstance(value, str) else MISSING
    return value is None or str(value).strip().casefold() in words


def to_bit(value: object) -> object:
    """True and false, as values or as words, are 1 and 0. Any other cell is left as it is."""
    if isinstance(value, bool | np.bool_ | str):
        return TRUTHS.get(str(value).strip().casefold(), value)
    return value


def to_number(
    value: object, notation: Notation = PLAIN, dtype: str = "float32", markers: Markers = USUAL
) -> float:
    """A cell as a number that fits `dtype`, or NaN if it is missing."""
    check_length(value)
    if isinstance(value, float | int | Real) and not isinstance(value, bool):
        number = float(value) if not isinstance(value, int) or abs(value) < 2**1023 else math.inf
    elif is_missing(value, markers):
        return math.nan
    elif (parsed := parse_number(str(value), notation)) is not None:
        number = parsed
    elif _AMBIGUOUS.fullmatch(str(value).strip()):
        raise InputError(
            f"{brief(value)} could have a decimal mark or a thousands separator. "
            "Write it with no separator, or with one more zero after the decimal mark."
        )
    else:
        raise InputError(f"{brief(value)} is not a number.")
    if abs(number) >= _LIMITS[dtype]:
        raise InputError(f"{brief(value)} is outside the range of {dtype}.")
    return math.nan if markers.numbers and float(np.float32(number)) in markers.numbers else number


def to_category(value: object, notation: Notation = PLAIN, markers: Markers = USUAL) -> str | None:
    """A cell as a category, or None if it is missing. 3, 3.0 and " 3" are all "3"."""
    if isinstance(value, list | tuple | dict | np.ndarray):
        raise InputError(f"{brief(value)} is not a single value.")
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if is_missing(value, markers):
        return None
    text = tidy(str(value))
    # A code keeps its leading zeros and every digit.
    if not text.isdigit() and text[-1].isdigit() and text[0] not in "$€£¥":
        number = parse_number(text, notation)
        text = text if number is None or abs(number) >= 2**53 else _as_category(number)
    return None if text.casefold() in markers.words else text


def parse_number(text: str, notation: Notation = PLAIN) -> float | None:
    """A number as people write it. `notation` settles 1,234 and 1.234, and nothing else."""
    text = tidy(text).replace("\N{MINUS SIGN}", "-")
    if len(text) > _LONGEST_NUMBER:
        return None
    percent = text.endswith("%")
    text = text[:-1].rstrip() if percent else _CURRENCY.sub("", text, count=1)
    if _AMBIGUOUS.fullmatch(text):
        mark = notation.with_point if "." in text else notation.with_comma
    else:
        mark = _decimal_mark(text)
    if mark is None:
        return None
    plain = re.sub(r"[,' ]" if mark == "." else r"[.' ]", "", text).replace(",", ".")
    if percent:  # Moving the point in the text makes 7.1% the very float that 0.071 is.
        return float(f"{plain}e-2") if "e" not in plain.lower() else None
    return float(plain)


def is_number(cell: object) -> bool:
    """Whether a cell is a number in some notation."""
    return parse_number(str(cell), Notation(".", ".")) is not None


def decimal_marks(cells: Iterable[object]) -> set[DecimalMark]:
    """The marks that a column's unambiguous numbers show. A column with words shows none."""
    marks = set()
    for cell in {cell for cell in cells if isinstance(cell, str) and not is_missing(cell)}:
        if not is_number(cell):
            return set()
        text = _CURRENCY.sub("", tidy(cell).removesuffix("%").rstrip(), count=1)
        if ("." in text or "," in text) and not _AMBIGUOUS.fullmatch(text):
            marks.add(_decimal_mark(text))
    return marks - {None}


def to_numbers(
    cells: Cells, notation: Notation = PLAIN, dtype: str = "float32", markers: Markers = USUAL
) -> Array:
    """`to_number` for a whole column, as float64."""
    numbers = _plain_numbers(cells, notation)
    if numbers is None or (np.abs(numbers) >= _LIMITS[dtype]).any():
        return np.array(
            convert_each(cells, lambda cell: to_number(cell, notation, dtype, markers)), float
        )
    return np.where(markers.among(numbers), np.nan, numbers) if markers.numbers else numbers


def to_integer(cell: Any, notation: Notation = PLAIN) -> int:
    """A cell as Python's integer, since float64 holds only those up to 2^53."""
    if isinstance(cell, Integral) or (isinstance(cell, str) and _WHOLE.fullmatch(cell)):
        return int(cell)
    if not (number := to_number(cell, notation)).is_integer():
        raise InputError(f"{brief(cell)} is not a whole number.")
    if abs(number) >= 2**53:
        raise InputError(f"{brief(cell)} may have lost digits. Write it as digits alone.")
    return int(number)


def convert_each(cells: Cells, convert: Callable[[Any], Any]) -> list[Any]:
    """Convert every cell, working out each distinct text once. An error names its row."""
    known: dict[str, Any] = {}
    results: list[Any] = []
    try:
        for cell in cells:
            if not isinstance(cell, str):
                results.append(convert(cell))
            elif cell in known:
                results.append(known[cell])
            else:
                results.append(known.setdefault(cell, convert(cell)))
    except InputError as error:
        raise InputError(error.problem, len(results)) from None
    return results


def _as_category(number: float) -> str:
    return str(int(number)) if number.is_integer() else repr(number)


def _decimal_mark(text: str) -> DecimalMark:
    if _PLAIN.fullmatch(text) or _WRITTEN["."].fullmatch(text):
        return "."
    return "," if _WRITTEN[","].fullmatch(text) else None


def _plain_numbers(cells: Cells, notation: Notation) -> Array | None:
    """The column at numpy's speed, if every cell is one that numpy reads as we do."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiu":
        return cells.astype(np.float64)
    types = set(map(type, cells))
    plain_text = (
        types == {str}
        and notation.with_point == "."
        and max(map(len, cells)) <= _LONGEST_NUMBER
        and not _NOT_PLAIN.search("".join(cells))
    )
    try:
        return np.array(cells, np.float64) if plain_text or types <= {int, float} else None
    except (ValueError, OverflowError):
        return None


@runtime_checkable
class ColumnarCells(Protocol):
    """A column that converts faster whole than cell by cell, as Arrow's do.

    The service has no Arrow, so its code knows only this much.
    """

    def join(self, pieces: Iterable[Cells]) -> Cells: ...

    def each_distinct(self, convert: Convert) -> Array: ...

    def numbers(
        self, convert: Convert, notation: Notation, dtype: str, markers: Sequence[float] = ()
    ) -> Array: ...
