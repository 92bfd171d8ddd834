"""Finding the table in the rows of a text file or a sheet: past any title, header or none."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

from batchproof.errors import BatchproofError
from batchproof.schema.values import (
    Cells,
    decimal_marks,
    is_missing,
    is_number,
    name_key,
    parse_number,
    tidy,
)
from batchproof.tables.chunk import CHUNK_CELLS, Chunk, position_name

Row = Sequence[Any]
Line = tuple[int, Row]  # with its number in the file

TITLE_ROWS = 20  # The header is looked for among this many.
_VOTING_ROWS = 100  # These show what an ordinary row looks like.
_SAMPLE_ROWS = 1000  # These show which columns are empty, and the decimal marks.
_LISTED_LINES = 5
_ONES = str.maketrans("23456789", "11111111")


def _find_header(rows: list[Row], expect: Collection[str]) -> tuple[int, Row | None]:
    """Where the table starts, and that row if it is a header."""
    top, has_header = _find_top(rows, expect)
    if has_header and _is_r_header(rows[top], rows[top + 1 :]):
        return top, ["", *rows[top]]
    # R's header, being short, may have been taken for a title.
    if not has_header and top > 0 and _is_r_header(rows[top - 1], rows[top:]):
        return top - 1, ["", *rows[top - 1]]
    return top, rows[top] if has_header else None


def _is_r_header(header: Row, body: list[Row]) -> bool:
    """Whether each row starts with a name of its own, which has no cell in the header."""
    if len(header) < 2 or not all(map(is_filled, header)) or any(map(is_number, header)):
        return False
    names = {str(row[0]) for row in body if len(row) == len(header) + 1}
    return (
        len(names) == len(body)
        and any(is_filled(row[-1]) for row in body)
        and all(name.isdigit() or not is_number(name) for name in names)
    )


def _find_top(rows: list[Row], expect: Collection[str]) -> tuple[int, bool]:
    """Where the table starts, and whether that row is a header."""
    counts = [sum(map(is_filled, row)) for row in rows[:_VOTING_ROWS]]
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


def _name_columns(source: str, first: Row, has_header: bool, body: list[Row]) -> dict[int, str]:
    """Names by position. Unnamed empty columns are dropped; with no header, only at the edges."""
    used = [
        index
        for index, cell in enumerate(first)
        if is_filled(cell) or any(index < len(row) and is_filled(row[index]) for row in body)
    ]
    if not has_header:
        return {index: position_name(index - used[0]) for index in range(used[0], used[-1] + 1)}
    names = {index: tidy(str(first[index])) or position_name(n) for n, index in enumerate(used)}
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    if repeated:
        raise BatchproofError(f"{source} has two columns named {repeated[0]!r}. Rename one.")
    return names


def is_filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


class Grid:
    """A table whose shape is learned from its first rows, which are taken from `lines`.

    A row that has the `expect`ed names is known to be the header.
    """

    def __init__(
        self,
        source: str,
        lines: Iterator[Line],
        expect: Collection[str],
        *,
        semicolons: bool = False,
    ) -> None:
        self._source, self._semicolons = source, semicolons
        self._rows_read = 0
        self._empty_lines: list[int] = []
        self._notices: list[str] = []
        blank_lines: list[Line] = []
        sample: list[Line] = []
        for number, row in lines:
            if any(map(is_filled, row)):
                sample.append((number, row))
            else:
                blank_lines.append((number, row))
            if len(sample) == _SAMPLE_ROWS:
                break
        if not sample:
            raise BatchproofError(f"{source} is empty.")

        top, header = _find_header([row for _, row in sample], expect)
        self._notices += [f"Skipped line {n} of {source} as a title." for n, _ in sample[:top]]
        self._has_header = header is not None
        top_number, top_row = sample[top]
        sample = sample[top + 1 :] if self._has_header else sample[top:]
        body = [row for _, row in sample]
        self.names = _name_columns(source, header or top_row, self._has_header, body)
        self.width = max(self.names) + 1
        self._decimal_marks = [decimal_marks(_digit_patterns(body, i)) for i in self.names]
        blank_lines = [(number, row) for number, row in blank_lines if number > top_number]
        self._first_lines = sorted(sample + blank_lines, key=lambda line: line[0])
        # pandas writes its index first and with no name, as R does its row names.
        first_named = next((i for i, cell in enumerate(header or ()) if is_filled(cell)), 0)
        self._index = [name for place, name in self.names.items() if place < first_named]

    def first_chunks(self) -> Iterator[Chunk]:
        """The rows that were read to find the table."""
        return self.chunks(self._first_lines)

    def chunks(self, lines: Iterable[Line]) -> Iterator[Chunk]:
        unnamed = [index for index in range(self.width) if index not in self.names]
        body = filter(self._has_value, lines)
        while batch := list(islice(body, max(1, CHUNK_CELLS // self.width))):
            for count, (number, row) in enumerate(batch, self._rows_read + 1):
                if len(row) != self.width or unnamed:
                    place = f"{self._source}, row {count} (line {number})"
                    _check_width(place, row, self.width, unnamed)
            cells = list(zip(*(row for _, row in batch), strict=False))
            yield self.chunk([cells[i] for i in self.names], [number for number, _ in batch])

    def chunk(self, columns: Sequence[Cells], lines: Sequence[int]) -> Chunk:
        """The next rows, given as a column for each of `names`."""
        start, self._rows_read = self._rows_read, self._rows_read + len(lines)
        return Chunk(
            self._source,
            dict(zip(self.names.values(), columns, strict=True)),
            start,
            lines,
            has_header=self._has_header,
            decimal_marks=self._decimal_marks,
            semicolons=self._semicolons,
            notices=self._notices,
            index=self._index,
        )

    def checked(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """All the table's chunks, and then an account of what was not in them."""
        yield from chunks
        if not self._rows_read:
            raise BatchproofError(f"{self._source} has a header and no rows.")
        count = len(self._empty_lines)
        lines = ", ".join(map(str, self._empty_lines[:_LISTED_LINES]))
        if count == 1:
            self._notices.append(f"Skipped line {lines} of {self._source}: every cell is empty.")
        elif count > 1:
            self._notices.append(
                f"Skipped {count:,} lines of {self._source} in which every cell is empty: "
                f"{lines}{', ...' if count > _LISTED_LINES else '.'}"
            )

    def _has_value(self, line: Line) -> bool:
        number, row = line
        if any(map(is_filled, row)):
            return True
        if len(row) > 1 or self.width == 1:  # Otherwise it is a blank line, and never was a row.
            self._empty_lines.append(number)
        return False


def read_plain_grid(source: str, lines: Iterator[Line]) -> Iterator[Chunk]:
    """Chunks from a header and the rows below it, with no guess about either."""
    _, header = next(lines, (0, ()))
    if not any(map(is_filled, header)):
        raise BatchproofError(f"{source} is empty, or its first line is not a header.")
    full_row = ["-"] * len(header)  # With this as the body, no column is dropped as empty.
    names = _name_columns(source, header, True, [full_row])
    # With one column, a blank line is an empty text.
    body = ((number, row or [""]) for number, row in lines if row or len(names) == 1)
    start = 0
    while batch := list(islice(body, _SAMPLE_ROWS)):
        for count, (number, row) in enumerate(batch, start + 1):
            _check_width(f"{source}, row {count} (line {number})", row, len(names), [])
        columns = {name: [row[index] for _, row in batch] for index, name in names.items()}
        yield Chunk(source, dict(columns), start, [number for number, _ in batch])
        start += len(batch)


def _digit_patterns(rows: list[Row], index: int) -> set[str]:
    """A column's texts with 1 for each digit but 0. They are few, and show the same marks."""
    cells = (row[index] for row in rows if index < len(row))
    return {cell.translate(_ONES) for cell in cells if isinstance(cell, str)}


def _check_width(place: str, row: Row, width: int, unnamed: list[int]) -> None:
    if len(row) < width or any(map(is_filled, row[width:])):
        raise BatchproofError(
            f"In {place}: Expected {width} values, found {len(row)}. "
            "Look for a stray separator or quote, or a note below the table."
        )
    if any(is_filled(row[index]) for index in unnamed):
        raise BatchproofError(f"In {place}: There is a value in a column that has no name.")
