"""Consecutive rows of a table, held by column."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

import numpy as np

from batchproof.errors import BatchproofError, InputError
from batchproof.schema.values import Cells, ColumnarCells, DecimalMark, Notation, name_key

# Cells in one chunk. This, not the file's length, sets the memory that reading takes.
CHUNK_CELLS = 200_000

# What pandas calls an index that it has written, or has read back as a column.
_INDEX_NAME = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)*")

Declared = Literal["category", "boolean", "timestamp", "text", "number"]


@dataclass(frozen=True)
class Chunk:
    source: str
    columns: dict[str, Cells]
    start: int = 0  # rows before this chunk
    lines: Sequence[int] = ()  # where each row is in the file, if it has lines
    has_header: bool = True
    decimal_marks: Sequence[set[DecimalMark]] = ()  # of each column, in the file's first rows
    semicolons: bool = False  # whether they separate the cells
    notices: list[str] = field(default_factory=list)
    trimmed: bool = False  # whether the cells have lost their leading spaces
    # What the file calls the columns of a model that reads it by position.
    own_names: dict[str, str] = field(default_factory=dict)
    # The types that a Parquet file or a DataFrame gives its columns. A text file gives none.
    declared: dict[str, Declared] = field(default_factory=dict)
    index: Sequence[str] = ()  # the columns that the file marks as labels of its rows

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def split(self, size: int) -> Iterator["Chunk"]:
        for start in range(0, len(self), size):
            yield self.rows(start, start + size)

    def rows(self, start: int, stop: int) -> "Chunk":
        columns = {name: cells[start:stop] for name, cells in self.columns.items()}
        return replace(
            self, columns=columns, start=self.start + start, lines=self.lines[start:stop]
        )

    def index_notices(self, used: Iterable[str]) -> dict[str, str]:
        """What to say of each column of row labels that is not among the `used`."""
        keys = set(map(name_key, used))
        return {
            name: f"Left out {name!r} of {self.source}: it is an index, as pandas or R writes one. "
            "To use it, save it as a column with a name of its own."
            for name in self.columns
            if (name in self.index or _INDEX_NAME.fullmatch(name)) and name_key(name) not in keys
        }

    def notation(self, used: Iterable[str]) -> Notation:
        """How to read 1.234 and 1,234 in the `used` columns.

        A row must not change its meaning when it is scored without the rows that show the file's
        decimal mark. So 1.234 is a thousand only between semicolons, where it is never guessed.
        """
        keys = set(map(name_key, used))
        marks: set[DecimalMark] = set()
        for name, shown in zip(self.columns, self.decimal_marks, strict=False):
            if self.semicolons or name_key(name) in keys:
                marks |= shown
        mark = marks.pop() if len(marks) == 1 else None
        if self.semicolons:
            return Notation(mark, mark)
        return Notation(None if mark == "," else ".", mark)

    def locate(self, error: InputError) -> BatchproofError:
        """The error with its place as a person would find it: rows count from 1."""
        place = [self.source]
        if error.row is not None:
            line = f" (line {self.lines[error.row]})" if self.lines else ""
            place.append(f"row {self.start + error.row + 1}{line}")
        if error.column is not None:
            place.append(f"column {self.own_names.get(error.column, error.column)!r}")
        return BatchproofError(f"In {', '.join(place)}: {error.problem}")

    @contextmanager
    def locating_errors(self, column: str | None = None) -> Iterator[None]:
        """Give an `InputError` its place in the file, and `column` if the block reads only one."""
        try:
            yield
        except InputError as error:
            error.column = column or error.column
            raise self.locate(error) from None


def position_name(index: int) -> str:
    """The name of a column that has none."""
    return f"column{index + 1}"


def concatenate(chunks: Iterable[Chunk]) -> Chunk:
    """A whole table as one chunk."""
    parts = list(chunks)
    first = parts[0]
    columns: dict[str, Cells] = {}
    for name in first.columns:
        pieces = [part.columns[name] for part in parts]
        columnar = [piece for piece in pieces if isinstance(piece, ColumnarCells) and len(piece)]
        if all(isinstance(piece, np.ndarray) for piece in pieces):
            columns[name] = np.concatenate(pieces)
        elif columnar:
            columns[name] = columnar[0].join(pieces)
        else:
            columns[name] = list(chain.from_iterable(pieces))
    lines = [line for part in parts for line in part.lines]
    return replace(first, columns=columns, lines=lines, notices=parts[-1].notices)
