"""Finding the table in a grid of cells: past any title, with or without a header."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Any

from batchproof.columns.values import (
    decimal_marks,
    is_missing,
    is_number,
    name_key,
    parse_number,
    tidy,
)
from batchproof.errors import BatchproofError
from batchproof.tables.chunk import CHUNK_CELLS, Chunk, position_name

Row = Sequence[Any]
Line = tuple[int, Row]

_SAMPLE_ROWS = 1000
_VOTING_ROWS = 100
_TITLE_ROWS = 20


def read_grid(
    source: str, lines: Iterator[Line], expect: Collection[str], *, semicolons: bool = False
) -> Iterator[Chunk]:
    """Chunks from numbered rows. A row that has the `expect`ed names is known to be the header."""
    lines = (line for line in lines if any(map(_filled, line[1])))
    sample = list(islice(lines, _SAMPLE_ROWS))
    if not sample:
        raise BatchproofError(f"{source} is empty.")
    top, has_header = _find_top([row for _, row in sample], expect)
    notices = [f"Skipped line {number} of {source} as a title." for number, _ in sample[:top]]
    first = sample[top][1]
    sample = sample[top + has_header :]
    names = _name_columns(source, first, has_header, [row for _, row in sample])
    marks = [decimal_marks(row[i] for _, row in sample if i < len(row)) for i in names]

    width, start = max(names) + 1, 0
    unnamed = [index for index in range(width) if index not in names]
    body = chain(sample, lines)
    while batch := list(islice(body, max(1, CHUNK_CELLS // width))):
        for offset, (number, row) in enumerate(batch):
            if len(row) != width or unnamed:
                _check_width(
                    f"{source}, row {start + offset + 1} (line {number})", row, width, unnamed
                )
        cells = list(zip(*(row for _, row in batch), strict=False))
        columns = {name: cells[index] for index, name in names.items()}
        numbers = [number for number, _ in batch]
        yield Chunk(source, dict(columns), start, numbers, has_header, marks, semicolons, notices)
        start += len(batch)
    if start == 0:
        raise BatchproofError(f"{source} has a header and no rows.")


def read_plain_grid(source: str, lines: Iterator[Line]) -> Iterator[Chunk]:
    """Chunks from a header and the rows below it, with no guess about either."""
    _, header = next(lines, (0, ()))
    if not any(map(_filled, header)):
        raise BatchproofError(f"{source} is empty, or its first line is not a header.")
    names = _name_columns(source, header, True, [["-"] * len(header)])
    # With one column, a blank line is an empty text.
    body = ((number, row or [""]) for number, row in lines if row or len(names) == 1)
    start = 0
    while batch := list(islice(body, _SAMPLE_ROWS)):
        for count, (number, row) in enumerate(batch, start + 1):
            _check_width(f"{source}, row {count} (line {number})", row, len(names), [])
        columns = {name: [row[index] for _, row in batch] for index, name in names.items()}
        yield Chunk(source, dict(columns), start, [number for number, _ in batch])
        start += len(batch)


def _check_width(place: str, row: Row, width: int, unnamed: list[int]) -> None:
    if len(row) < width or any(map(_filled, row[width:])):
        raise BatchproofError(
            f"In {place}: Expected {width} values, found {len(row)}. "
            "Look for a stray separator or quote, or a note below the table."
        )
    if any(_filled(row[index]) for index in unnamed):
        raise BatchproofError(f"In {place}: There is a value in a column that has no name.")


def _find_top(rows: list[Row], expect: Collection[str]) -> tuple[int, bool]:
    """Where the table starts, and whether that row is a header."""
    counts = [sum(map(_filled, row)) for row in rows[:_VOTING_ROWS]]
    usual = Counter(counts).most_common(1)[0][0]
    keys = {name_key(name) for name in expect if parse_number(name) is None}
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        named = len(keys.intersection(map(name_key, row)))
        if 2 * named > len(keys) and 2 * counts[index] > usual:
            return index, True
    width = Counter(map(len, rows)).most_common(1)[0][0]
    for index, row in enumerate(rows[:_TITLE_ROWS]):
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


def _name_columns(source: str, first: Row, has_header: bool, body: list[Row]) -> dict[int, str]:
    """Names by position. Unnamed empty columns are dropped; with no header, only at the edges."""
    used = [
        index
        for index, cell in enumerate(first)
        if _filled(cell) or any(index < len(row) and _filled(row[index]) for row in body)
    ]
    if not has_header:
        return {index: position_name(index - used[0]) for index in range(used[0], used[-1] + 1)}
    names = {index: tidy(str(first[index])) or position_name(n) for n, index in enumerate(used)}
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    if repeated:
        raise BatchproofError(f"{source} has two columns named {repeated[0]!r}. Rename one.")
    return names


def _filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
