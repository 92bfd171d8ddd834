"""CSV, TSV and other delimited text.

Python's reader defines what a file means. It reads the top, where the table is found, and any block
that is not one plain row a line. Arrow reads the other blocks, and gives the same cells.
"""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, islice
from typing import IO, NamedTuple

from batchproof.errors import BatchproofError
from batchproof.schema.values import is_number, name_key
from batchproof.tables.chunk import Chunk
from batchproof.tables.header import TITLE_ROWS, Grid, Line, read_plain_grid
from batchproof.tables.text_file import TextFile

# Characters in a block. This, not the file's length, sets the memory that reading takes.
BLOCK = 4 << 20
_PIECES = 16

# Characters in any cell, even of a column that is not read. It bounds what an open quote can take.
LONGEST_FIELD = 10_000_000
csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))

# The first of equals wins. Decimal commas can split a file as evenly as its true separator does.
_SEPARATORS = "\t;|, "
_SAMPLE_LINES = 200


def read_delimited(text: TextFile, expect: Collection[str]) -> Iterator[Chunk]:
    source, separator = text.path.name, _find_separator(text, expect)
    with text.open() as file:
        rows = _RowReader(source, separator)
        grid = Grid(source, rows.read(file), expect, semicolons=separator == ";")
        for chunk in grid.checked(chain(grid.first_chunks(), _blocks(file, rows, grid))):
            yield replace(chunk, trimmed=True)


def read_texts(text: TextFile) -> Iterator[Chunk]:
    """A `.txt` file has a text a line. Any other starts with its header. No cell is trimmed."""
    return read_plain_grid(text.path.name, _verbatim_lines(text))


class _RowReader:
    """Python's reader, with a count of lines that runs on from block to block."""

    def __init__(self, source: str, separator: str, *, trim: bool = True) -> None:
        self.source, self.separator, self.trim = source, separator, trim
        self.lines_read = 0

    def read(self, lines: Iterable[str], most: int | None = None) -> Iterator[Line]:
        """Rows until `most` lines are read, and then to the end of a quoted cell."""
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.trim, strict=True
        )
        before = self.lines_read
        try:
            for row in reader:
                number = self.lines_read + 1
                self.lines_read = before + reader.line_num
                if self.lines_read > number and _quote_hides_rows(row, self.separator):
                    raise BatchproofError(
                        f"In {self.source}, line {number}: A quote opens a cell that runs to line "
                        f"{self.lines_read}, yet each of those lines looks like a row. Remove the "
                        "stray quotes, or save the table as Parquet or JSON Lines."
                    )
                yield number, row
                if most is not None and reader.line_num >= most:
                    return
        except csv.Error as error:
            raise BatchproofError(
                f"In {self.source}, line {self.lines_read + 1}: {error}. Look for a stray quote."
            ) from None


def _blocks(file: IO[str], rows: _RowReader, grid: Grid) -> Iterator[Chunk]:
    if find_spec("pyarrow") is None:  # The serving image has none, and `verify` runs there.
        yield from grid.chunks(rows.read(file))
        return
    while block := _next_block(file):
        from batchproof.tables.arrow import plain_columns  # A short file never needs Arrow.

        # Many files end in a blank line, which need not send their last block the slow way.
        end = len(block.rstrip("\r\n"))
        plain = block[: end + (2 if block.startswith("\r\n", end) else 1)]
        short = len(block) <= LONGEST_FIELD
        if short and (columns := plain_columns(plain, rows.separator, grid.width, grid.names)):
            first = rows.lines_read + 1
            rows.lines_read += len(columns[0])
            yield grid.chunk(columns, range(first, rows.lines_read + 1))
            block = block[len(plain) :]
        if lines := io.StringIO(block, newline="").readlines():
            yield from grid.chunks(rows.read(chain(lines, file), len(lines)))


def _next_block(file: IO[str]) -> str:
    """Whole lines. Read in pieces, they are decoded within the processor's cache."""
    pieces = [file.read(BLOCK // _PIECES) for _ in range(_PIECES)]
    return "".join([*pieces, file.readline()])


def _verbatim_lines(text: TextFile) -> Iterator[Line]:
    with text.open(newline="\n") as file:
        if text.suffix == ".txt":
            yield 0, ["text"]
            for number, line in enumerate(file, 1):
                yield number, [line.removesuffix("\n").removesuffix("\r")]
            return
        header = file.readline()
    # Texts are full of commas, so only the header can show the separator.
    separator = "\t" if text.suffix == ".tsv" else max(",\t;|", key=header.count)
    with text.open() as file:
        yield from _RowReader(text.path.name, separator, trim=False).read(file)


def _find_separator(text: TextFile, expect: Collection[str]) -> str:
    """The separator that brings out the expected names, or else splits the lines most evenly."""
    with text.open() as file:
        lines = list(islice(file, _SAMPLE_LINES))
    keys = {name_key(name) for name in expect if not is_number(name)}

    fits = {}
    for separator in _SEPARATORS:
        if fit := _separator_fit(separator, lines, keys):
            fits[separator] = fit
    if len(fits) > 1 and any(f"{other} " in line for other in "\t;|," for line in lines):
        fits.pop(" ", None)  # These spaces only follow the true separator.
    return max(fits, key=lambda separator: fits[separator], default=",")


class _Fit(NamedTuple):
    """How well a separator suits a file. The first field counts most."""

    names_found: int
    evenness: float  # the share of the rows that have the usual width
    # The semicolons of cells such as [1;2;3] split every line evenly but the header.
    splits_first_row: bool


def _separator_fit(separator: str, lines: list[str], keys: set[str]) -> _Fit | None:
    try:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return None
    rows = [row for row in rows if "".join(row).strip()]
    if not rows:
        return None
    width, even_rows = Counter(map(len, rows)).most_common(1)[0]
    if width == 1:
        return None
    if width > 2 and len(rows[0]) == width - 1:  # R's header is one name short.
        even_rows += 1
    evenness = round(even_rows / len(rows), 1)
    if separator == " " and evenness < 1:
        return None
    names_found = max(len(keys.intersection(map(name_key, row))) for row in rows[:TITLE_ROWS])
    return _Fit(names_found, evenness, len(rows[0]) > 1)


def _quote_hides_rows(row: list[str], separator: str) -> bool:
    """Whether the lines of a row with a quoted line break would each be a whole row."""
    lines = [line.split(separator) for line in separator.join(row).splitlines() if line]
    if len(row) == 1 or len(lines) < 2 or any(len(line) != len(row) for line in lines):
        return False
    first, *others = lines
    if separator in "\t|":
        return True
    # Prose has commas too, but with a space after them, and no numbers in the same places.
    numbers = [index for index, cell in enumerate(first) if is_number(cell)]
    return bool(numbers) and all(
        not line[1].startswith(" ") and all(is_number(line[i]) or not line[i] for i in numbers)
        for line in others
    )
