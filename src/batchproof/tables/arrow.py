"""Columns that stay in Arrow's memory.

Nothing here decides what a cell means. Arrow reads the numbers that can be read only one way, and
every other cell goes to the caller's rules, once for each distinct value.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchproof.errors import InputError
from batchproof.schema.values import Cells, Convert, Notation
from batchproof.tensors import Array

_CELLS_AT_ONCE = 1 << 14  # that are turned into Python objects
_LONGEST_PLAIN = 80  # characters of a number; the rules may refuse a longer one
_MICROSECONDS: dict[type, Callable[[Any], Any]] = {
    pa.TimestampType: lambda kind: pa.timestamp("us", kind.tz),
    pa.Time64Type: lambda kind: pa.time64("us"),
    pa.DurationType: lambda kind: pa.duration("us"),
}


class ArrowCells(Sequence[Any]):
    """An Arrow array that is also a sequence of Python values."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ArrowCells(self.array[index])
        position = range(len(self))[index]  # It may be negative, or raise IndexError.
        return _to_list(self.array.slice(position, 1))[0]

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _CELLS_AT_ONCE):
            yield from _to_list(self.array.slice(start, _CELLS_AT_ONCE))

    def join(self, pieces: Iterable[Cells]) -> Cells:
        """Pieces of a column of this one's type, end to end."""
        arrays = [
            piece.array if isinstance(piece, ArrowCells) else pa.array(piece, self.array.type)
            for piece in pieces
        ]
        whole = pa.chunked_array(arrays)
        if _is_numeric(whole.type) and not whole.null_count:
            return np.asarray(whole.to_numpy())
        return ArrowCells(whole)

    def each_distinct(self, convert: Convert) -> Array:
        """`convert(self)`, but converting each distinct cell only once."""
        array = self.array
        if isinstance(array, pa.ChunkedArray):
            array = array.cast(pa.large_string()) if array.type == pa.string() else array
            array = array.combine_chunks()
        try:
            coded = array.dictionary_encode(null_encoding="encode")
        except pa.ArrowNotImplementedError:
            return convert(list(self))
        distinct, indices = coded.dictionary, coded.indices.to_numpy()
        # As a Python float, a float32 would be spelled with digits that it never had.
        narrow = distinct.type == pa.float32() and not distinct.null_count
        cells = distinct.to_numpy() if narrow else _to_list(distinct)
        try:
            return convert(cells)[indices]  # type: ignore[no-any-return]
        except InputError as error:
            # Values are numbered as they first appear, so this is the first bad row.
            raise InputError(error.problem, int((indices == error.row).argmax())) from None

    def numbers(
        self, convert: Convert, notation: Notation, dtype: str, markers: Sequence[float] = ()
    ) -> Array:
        """`convert(self)` for a float `dtype`. `markers` are numbers that may mean "missing"."""
        numbers = _plain_numbers(self.array, notation)
        plain = np.abs(numbers) <= float(np.finfo(dtype).max)
        if markers:
            is_marker = np.isin(numbers[plain].astype(dtype), markers)
            plain[plain] = ~is_marker
        if plain.all():
            return numbers
        numbers, rows = numbers.copy(), np.flatnonzero(~plain)
        try:
            numbers[rows] = ArrowCells(self.array.filter(~plain)).each_distinct(convert)
        except InputError as error:
            raise InputError(error.problem, int(rows[error.row or 0])) from None
        return numbers


def _plain_numbers(array: Any, notation: Notation) -> Array:
    """As float64, and not finite wherever the rules must decide."""
    if array.type == pa.string():
        array = _parse(array, notation)
    elif not _is_numeric(array.type):
        return np.full(len(array), np.nan)
    return np.asarray(array.to_numpy(zero_copy_only=False), np.float64)


def _parse(texts: Any, notation: Notation) -> Any:
    """Arrow and Python both round a decimal correctly, so they give it the same bits."""
    # A cast that fails takes longer than the pattern does, so it is tried on a few cells first.
    if notation.with_point == ".":
        lengths = pc.binary_length(texts).to_numpy(zero_copy_only=False)
        usual = (lengths > 0) & (lengths <= _LONGEST_PLAIN)
        given = texts if usual.all() else pc.if_else(usual, texts, None)
        try:
            given[:256].cast(pa.float64())
            return given.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    # Three digits after a mark may be thousands, unless the notation says that it is decimal.
    decimal = [mark for mark, meant in zip(".,", notation, strict=True) if mark == meant]
    fractions = [r"[.,]\d{1,2}", r"[.,]\d{4,40}", *(rf"[{mark}]\d{{3}}" for mark in decimal)]
    plain = pc.match_substring_regex(texts, rf"^-?\d{{1,40}}({'|'.join(fractions)})?$")
    return pc.replace_substring(pc.if_else(plain, texts, None), ",", ".").cast(pa.float64())


def _to_list(array: Any) -> list[Any]:
    """A time that Python cannot hold, such as one with nanoseconds, is given as text."""
    if not pa.types.is_temporal(array.type):
        return list(array.to_pylist())
    coarser = _MICROSECONDS.get(type(array.type))
    try:
        return list((array.cast(coarser(array.type)) if coarser else array).to_pylist())
    except (ValueError, OverflowError):
        return list(array.cast(pa.string()).to_pylist())


def _is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def plain_columns(
    block: str, separator: str, width: int, named: Collection[int]
) -> list[ArrowCells] | None:
    """The `named` columns as text, or None unless each line is one whole row with a value in it."""
    # Arrow would keep runs of separating spaces apart, and drop a byte-order mark.
    if separator == " " or block.startswith("\ufeff"):
        return None
    data = block.encode()
    if '"' in block and not _plainly_quoted(data, separator):
        return None
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    if " " in block:
        columns = [pc.ascii_ltrim(column, " ") for column in columns]
    unnamed = (column for index, column in enumerate(columns) if index not in named)
    if _has_empty_row(columns) or any(_filled(column).true_count for column in unnamed):
        return None
    return [ArrowCells(columns[index]) for index in named]


def _plainly_quoted(data: bytes, separator: str) -> bool:
    """Whether quotes only enclose whole cells, with no line break or leading space inside."""
    mark = re.escape(separator)
    cell = rf'("(([^" \r\n]|"")([^"\r\n]|"")*)?"|[^"{mark}\r\n]*)'
    whole = rf"\A{cell}([{mark}\r\n]{cell})*\z"
    return bool(pc.match_substring_regex(pa.scalar(data), whole).as_py())


def _has_empty_row(columns: list[Any]) -> bool:
    filled = False
    for column in columns:
        filled = pc.or_(filled, _filled(column))
        if pc.all(filled).as_py():
            return False
    return True


def _filled(column: Any) -> Any:
    return pc.binary_length(pc.utf8_ltrim_whitespace(column)).cast(pa.bool_())
