"""Columns as lines of CSV, spelled as Python's `csv` module spells them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchproof.columns.arrow import ArrowCells
from batchproof.columns.values import Cells
from batchproof.tensors import Array

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?[\d.,]*\d[\d.,]{0,40}([eE][+-]?\d+)?", re.ASCII)
# Any text that might need an apostrophe or quotes.
_SPECIAL = r'^ *[=+\-@]|[,"\t\r\n]'


def csv_lines(columns: Iterable[Cells], separator: str) -> memoryview:
    """In UTF-8. Arrow's own writer would quote every text, and write 1.0 as 1."""
    fields = [_fields(cells, separator) for cells in columns]
    if len(fields) == 1:  # A blank line would not be read as a row.
        fields = [pc.if_else(pc.equal(fields[0], ""), '""', fields[0])]
    lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*fields, separator), "\r\n", "")
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")
    return memoryview(whole[0].as_buffer())


def as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS):
        return cell if len(cell) < 50 and _NUMBER.fullmatch(cell.strip()) else f"'{cell}"
    return cell


def _fields(cells: Cells, separator: str) -> Any:
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind == "f":
        return _float_fields(cells.astype(np.float64))
    if isinstance(cells, ArrowCells):
        array = cells.array
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        if array.type == pa.string() or pa.types.is_integer(array.type):
            texts = array.cast(pa.string()).fill_null("")
            special = pc.match_substring_regex(texts, _SPECIAL)
            spelled = _each_field(texts.filter(special).to_pylist(), separator)
            return pc.replace_with_mask(texts, special, spelled)
    return _each_field(cells.tolist() if isinstance(cells, np.ndarray) else cells, separator)


def _each_field(cells: Iterable[Any], separator: str) -> Any:
    needs_quotes = re.compile(f'[{separator}"\r\n]').search
    texts = ("" if cell is None else str(as_text(cell)) for cell in cells)
    fields = ['"' + text.replace('"', '""') + '"' if needs_quotes(text) else text for text in texts]
    return pa.array(fields, pa.string())


def _float_fields(numbers: Array) -> Any:
    """Arrow finds the same shortest digits as `repr`, and mostly lays them out the same way."""
    size = np.abs(numbers)
    alike = (size < 1e-9) | ((size >= 1e-4) & (size < 1e9))
    differs = ~alike | (numbers == np.rint(numbers))
    texts = pa.array(numbers).cast(pa.string())
    spelled = pa.array(map(repr, numbers[differs].tolist()), pa.string())
    return pc.replace_with_mask(texts, pa.array(differs), spelled)
