"""Arrow's CSV reader, for blocks of lines that Python's would read no differently."""

import re
from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchproof.columns.arrow import ArrowCells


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
