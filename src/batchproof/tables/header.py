"""Finding the table in a grid of cells: past any title, with or without a header."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

from batchproof.columns.values import (
    is_missing,
    is_number,
    name_key,
    parse_number,
    tidy,
)
from batchproof.errors import BatchproofError
from batchproof.tables.chunk import position_name

Row = Sequence[Any]
Line = tuple[int, Row]

_VOTING_ROWS = 100
TITLE_ROWS = 20


def find_header(rows: list[Row], expect: Collection[str]) -> tuple[int, Row | None]:
    """Where the table starts, and that row if it is a header."""
    top, has_header = _find_top(rows, expect)
    # R's header, being short, may have been taken for a title.
    at = top if has_header or not top else top - 1
    if (has_header or top) and _lacks_row_names(rows[at], rows[at + 1 :]):
        return at, ["", *rows[at]]
    return top, rows[top] if has_header else None


def _lacks_row_names(header: Row, body: list[Row]) -> bool:
    """Whether each row starts with a name of its own, above which the header has nothing."""
    if len(header) < 2 or not all(map(filled, header)) or any(map(is_number, header)):
        return False
    names = {str(row[0]) for row in body if len(row) == len(header) + 1}
    return (
        len(names) == len(body)
        and any(filled(row[-1]) for row in body)
        and all(name.isdigit() or not is_number(name) for name in names)
    )


def _find_top(rows: list[Row], expect: Collection[str]) -> tuple[int, bool]:
    """Where the table starts, and whether that row is a header."""
    counts = [sum(map(filled, row)) for row in rows[:_VOTING_ROWS]]
    usual = Counter(counts).most_common(1)[0][0]
    keys = {name_key(name) for name in expect if parse_number(name) is None}
    for index, row in enumerate(rows[:TITLE_ROWS]):
        named = len(keys.intersection(map(name_key, row)))
        if 2 * named > len(keys) and 2 * counts[index] > usual:
            return index, True
    width = Counter(map(len, rows)).most_common(1)[0][0]
    for index, row in enumerate(rows[:TITLE_ROWS]):
        short = len(row) < width and counts[index] < usual
        sparse = 2 * counts[index] <= usual and not any(map(is_number, row))
        if not (short or sparse):
            return index, _is_header(row, rows[index + 1 : index + _VOTING_ROWS])
    return 0, _is_header(rows[0], rows[1:_VOTING_ROWS])


def _is_header(first: Row, body: list[Row]) -> bool:
    """Each column votes on whether its first cell is unlike the rest."""
    numbers = [parse_number(str(cell)) for cell in first if is_number(cell)]
    # Columns named 0, 1, 2 or 2021, 2022, 2023.
    counting = len(numbers) > 2 and all(b == (a or 0) + 1 for a, b in pairwise(numbers))
    votes = 0
    for index, cell in enumerate(first):
        below = [row[index] for row in body if index < len(row) and not is_missing(row[index])]
        if is_missing(cell):
            continue
        if is_number(cell):
            votes += 1 if counting and cell not in below else -1
        elif below and 2 * sum(map(is_number, below)) > len(below):
            votes += 2
        elif name_key(cell) in map(name_key, below):
            votes -= 1
        elif not below or 2 * len(set(below)) <= len(below):
            votes += 1
    return votes >= 0


def name_columns(source: str, first: Row, has_header: bool, body: list[Row]) -> dict[int, str]:
    """Names by position. Unnamed empty columns are dropped; with no header, only at the edges."""
    used = [
        index
        for index, cell in enumerate(first)
        if filled(cell) or any(index < len(row) and filled(row[index]) for row in body)
    ]
    if not has_header:
        return {index: position_name(index - used[0]) for index in range(used[0], used[-1] + 1)}
    names = {index: tidy(str(first[index])) or position_name(n) for n, index in enumerate(used)}
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    if repeated:
        raise BatchproofError(f"{source} has two columns named {repeated[0]!r}. Rename one.")
    return names


def filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
