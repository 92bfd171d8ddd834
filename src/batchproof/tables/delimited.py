"""CSV and its kin.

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
from typing import IO

from batchproof.errors import BatchproofError
from batchproof.tables.chunk import Chunk
from batchproof.tables.header import Grid, Line, read_plain_grid
from batchproof.tables.text_file import TextFile

# Characters in a block. This, not the file's length, sets the memory that reading takes.
BLOCK = 4 << 20

_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 200


def read_delimited(text: TextFile, expect: Collection[str]) -> Iterator[Chunk]:
    source, separator = text.path.name, _find_separator(text)
    with text.open() as file:
        rows = _Rows(source, separator)
        grid = Grid(source, rows.read(file), expect, semicolons=separator == ";")
        for chunk in grid.checked(chain(grid.top(), _blocks(file, rows, grid))):
            yield replace(chunk, trimmed=True)


def read_texts(text: TextFile) -> Iterator[Chunk]:
    """A `.txt` file has a text a line. Any other starts with its header. No cell is trimmed."""
    return read_plain_grid(text.path.name, _verbatim_lines(text))


class _Rows:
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
                number, self.lines_read = self.lines_read + 1, before + reader.line_num
                yield number, row
                if most is not None and reader.line_num >= most:
                    return
        except csv.Error as error:
            raise BatchproofError(
                f"In {self.source}, line {self.lines_read + 1}: {error}. Look for a stray quote."
            ) from None


def _blocks(file: IO[str], rows: _Rows, grid: Grid) -> Iterator[Chunk]:
    if find_spec("pyarrow") is None:  # The serving image has none, and `verify` runs there.
        yield from grid.chunks(rows.read(file))
    while block := file.read(BLOCK) + file.readline():
        from batchproof.tables.arrow import plain_columns

        if columns := plain_columns(block, rows.separator, grid.width, grid.names):
            first = rows.lines_read + 1
            rows.lines_read += len(columns[0])
            yield grid.chunk(columns, range(first, rows.lines_read + 1))
        else:
            lines = io.StringIO(block, newline="").readlines()
            yield from grid.chunks(rows.read(chain(lines, file), len(lines)))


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
        yield from _Rows(text.path.name, separator, trim=False).read(file)


def _find_separator(text: TextFile) -> str:
    """The separator that splits the most lines into the same number of cells."""
    with text.open() as file:
        lines = list(islice(file, _SAMPLE_LINES))

    def evenness(separator: str) -> tuple[float, bool]:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0, False
        widths = Counter(len(row) for row in rows if "".join(row).strip())
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        count += width > 2 and len(rows[0]) == width - 1  # R's header is one name short.
        # With decimal commas, commas can split a file as evenly as its true separator does.
        return (round(count / widths.total(), 1), separator != ",") if width > 1 else (0, False)

    best = max(_SEPARATORS, key=evenness)
    if evenness(best)[0] > 0:
        return best
    return " " if evenness(" ")[0] == 1 else ","
