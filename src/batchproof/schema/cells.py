"""A cell of one column as the number that the graph takes for it, and back."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Column
from batchproof.errors import InputError, brief
from batchproof.schema.categories import UNSEEN as UNSEEN
from batchproof.schema.categories import Categories, stand_ins
from batchproof.schema.values import (
    PLAIN,
    Cells,
    Markers,
    Notation,
    check_length,
    convert_each,
    is_missing,
    is_number,
    parse_number,
    to_bit,
    to_category,
    to_integer,
    to_number,
    to_numbers,
)
from batchproof.tensors import Array

Reader = Callable[..., Any]  # (cell, notation=PLAIN)

NO_VALUE = "The value is missing, and the model has no rule for a missing value here."

# What a missing text was called when scikit-learn's imputer or encoder was converted.
_BLANKS = ("", "nan", "None")


def reader(column: Column, dtype: str, *, imported: bool, trimmed: bool = False) -> Reader:
    """`trimmed` is for cells that have lost their leading spaces, as those of a CSV file have."""
    if column.kind == "category":
        return _exact_category_reader(column, trimmed) if imported else Categories(column).index
    if column.kind == "text":
        return _text_reader(column, trimmed)
    if imported:
        return partial(_typed_number, np.dtype(dtype), Markers.of(column.markers))
    return _number_reader(column)


def read_column(
    cells: Cells, column: Column, dtype: str, read: Reader, notation: Notation
) -> Array:
    """A whole column, at numpy's speed where its cells allow."""
    if column.kind in ("number", "code"):
        if np.dtype(dtype).kind == "f":
            with suppress(InputError):  # `read` takes more, and says what is wrong with the rest.
                return to_numbers(cells, notation, dtype, Markers.of(column.markers))
        elif isinstance(cells, np.ndarray) and np.can_cast(cells.dtype, dtype):
            return cells
    return np.array(convert_each(cells, partial(read, notation=notation)), dtype)


def unknown_category(value: object, column: Column) -> str:
    known = ", ".join(map(brief, column.categories[:5]))
    if len(column.categories) > 5:
        known += ", ..."
    return f"{brief(value)} is not a category that the model knows. It takes only {known}."


def _number_reader(column: Column) -> Reader:
    if column.markers is None and not column.binary:
        return to_number
    markers = Markers.of(column.markers)

    def read(value: object, notation: Notation = PLAIN) -> float:
        return to_number(to_bit(value) if column.binary else value, notation, markers=markers)

    return read


def _exact_category_reader(column: Column, trimmed: bool) -> Reader:
    """As pandas matches them: text letter for letter, and numbers by their value."""
    indices = {text: index for index, text in enumerate(column.categories)}
    if trimmed:
        indices = {text.lstrip(" "): index for text, index in indices.items()} | indices
    by_value = _by_value(indices) if all(map(is_number, indices)) else {}
    markers = Markers.of(column.markers)

    def read(value: object, notation: Notation = PLAIN) -> float:
        check_length(value)
        name = to_category(value, notation, markers)  # It refuses what is not a single value.
        if name is None and not isinstance(value, str):
            return math.nan
        index = indices.get(str(value), math.nan if name is None else by_value.get(name, UNSEEN))
        if column.closed and index == UNSEEN:
            raise InputError(unknown_category(value, column))
        return index

    return read


def _by_value(indices: dict[str, int]) -> dict[str | None, int]:
    """A category that was a float32 has two spellings: 0.1, and widened, 0.10000000149011612."""
    own = {to_category(text): index for text, index in indices.items()}
    short = {}
    for name, index in own.items():
        number = parse_number(name or "")
        if number and not number.is_integer() and float(np.float32(number)) == number:
            short[to_category(np.float32(number))] = index
    return short | own


def _text_reader(column: Column, trimmed: bool) -> Reader:
    indices = {text: index for index, text in enumerate(column.categories)}
    markers = Markers.of(column.markers)
    blank = next((indices[text] for text in _BLANKS if text in indices), UNSEEN)
    # Otherwise "None" is a category like any other, and no name for Python's None.
    spells_blanks = column.missing and "" not in indices
    if trimmed:
        indices = {text.lstrip(" "): index for text, index in indices.items()} | indices

    def read(value: object, notation: Notation = PLAIN) -> int:
        if isinstance(value, list | tuple | dict | np.ndarray):
            raise InputError(f"{brief(value)} is not a single value.")
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        if isinstance(value, float) and text not in indices:  # A spreadsheet has no integers.
            text = text.removesuffix(".0")
        is_text = isinstance(value, str | bytes)
        if text in indices and (spells_blanks or is_text or not is_missing(value)):
            return indices[text]
        check_length(text)
        missing = is_missing(text if isinstance(value, bytes) else value, markers)
        if missing and not column.missing:
            raise InputError(NO_VALUE)
        if column.closed and not (missing and blank != UNSEEN):
            raise InputError(NO_VALUE if missing else unknown_category(text, column))
        return blank if missing else UNSEEN

    return read


def _typed_number(
    dtype: np.dtype[Any], markers: Markers, value: object, notation: Notation = PLAIN
) -> float:
    """pandas' dummy columns are True and False, and their models were fitted on 1 and 0."""
    check_length(value)
    value = to_bit(value)
    if dtype.kind == "f":
        return to_number(value, notation, dtype.name, markers)
    if is_missing(value, markers):
        raise InputError(NO_VALUE)
    number = to_integer(value, notation)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= number <= high:
        raise InputError(f"{brief(value)} is outside the range of {dtype}.")
    return number


def cells_of(column: Column, values: Array) -> list[Any]:
    """A column's values as the cells that they were read from."""
    if column.kind in ("category", "text"):
        known = dict(enumerate(column.categories)) | stand_ins(column)
        return [None if math.isnan(v) else known.get(v, known[UNSEEN]) for v in values.tolist()]
    if values.dtype.kind != "f":
        return list(values.tolist())
    # numpy prints the fewest digits that give back a float of its size.
    return [None if math.isnan(value) else float(str(value)) for value in values]
