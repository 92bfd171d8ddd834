"""Spreadsheets: which sheet holds the table."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from batchproof.columns.values import name_key
from batchproof.errors import BatchproofError, brief
from batchproof.tables.chunk import Chunk
from batchproof.tables.grid import Grid, read_plain_grid
from batchproof.tables.header import TITLE_ROWS, filled


def read_sheet(path: Path, expect: Collection[str], *, verbatim: bool) -> Iterator[Chunk]:
    """The sheet that has the most of the `expect`ed names, and among equals the first."""
    sheets = _open_sheets(path)
    keys = set(map(name_key, expect))
    found = {name: _match(sheet, keys) for name, sheet in sheets.items()}
    name = max(found, key=found.__getitem__)
    source, notices = path.name, []
    if others := ", ".join(brief(other) for other in sheets if other != name):
        notices.append(f"Read the sheet {name!r} of {source}, and not {others}.")
        if not keys or found[name][0] < len(keys):  # An error may follow, with no notice before it.
            source += f" (sheet {name!r}; it also has {others})"
    lines = enumerate(sheets[name].iter_rows(), start=1)
    if verbatim:
        chunks = read_plain_grid(source, lines)
    else:
        grid = Grid(source, lines, expect)
        # A sheet is in memory anyway, and its notices are complete only at its end.
        chunks = iter(list(grid.checked(chain(grid.top(), grid.chunks(lines)))))
    for chunk in chunks:
        yield replace(chunk, notices=[*notices, *chunk.notices])


def _open_sheets(path: Path) -> dict[str, Any]:
    """Those that have any cells."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(str(path))
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except CalamineError as error:
        raise ValueError(f"it is not a whole spreadsheet ({error})") from error
    if used := {name: sheet for name, sheet in sheets.items() if sheet.start is not None}:
        return used
    raise BatchproofError(f"{path.name} is empty.")


def _match(sheet: Any, keys: set[str]) -> tuple[int, bool]:
    """The most names in one of its first rows, and whether the very first has any.

    A sheet that describes the columns names the target too, but further down.
    """
    rows = islice((row for row in sheet.iter_rows() if any(map(filled, row))), TITLE_ROWS)
    counts = [len(keys.intersection(map(name_key, row))) for row in rows] or [0]
    return max(counts), counts[0] > 0
