"""Rows at the foot of a table that sum up the rest.

A word is no proof, since Total is a company too. A row is left out only if its numbers add up.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from batchproof.errors import InputError
from batchproof.schema.values import Cells, Notation, is_missing, to_number, to_numbers
from batchproof.tables.chunk import Chunk, concatenate
from batchproof.tensors import Array

Read = Callable[[], Iterable[Chunk]]

_LABEL = re.compile(
    r"\W*((grand|sub|overall)[ -]?)?(total\w{0,2}|sum|summe|somme|suma|gesamt\w*|all|overall"
    r"|average|avg|mean|合计|合計|总计|итого)\b.{0,30}",
    re.IGNORECASE,
)
_FOOT_ROWS = 4
_FEWEST_ABOVE = 3
_CHECKED_COLUMNS = 8


def without_totals(read: Read) -> Iterator[Chunk]:
    """The chunks of `read()`. Only a foot that looks like totals costs a second reading."""
    chunks = iter(read())
    if (last := next(chunks, None)) is None:
        return
    for chunk in chunks:
        if len(chunk) <= _FOOT_ROWS:  # The foot stays in one chunk, and never empties it.
            last = concatenate([last, chunk])
        else:
            yield last
            last = chunk
    yield _without_foot(last, read if last.start else lambda: [last])


def _without_foot(last: Chunk, read: Read) -> Chunk:
    size = len(last)
    foot = range(size - 1, max(size - _FOOT_ROWS, _FEWEST_ABOVE - last.start, 1) - 1, -1)
    if not foot:
        return last
    labelled = next((n for n, row in enumerate(foot) if not _is_labelled(last, row)), len(foot))
    top = size - max(labelled, 1)
    notation = last.notation(last.columns)
    if not labelled and not _stands_out(last, notation):
        return last
    for row in range(top, size):
        numbers = _numbers_in(last, row, notation)
        sums, counts = _add_up(read(), list(numbers), last.start + row, notation)
        given = np.array(list(numbers.values()))
        # A sheet may round what it shows. Nothing is proved by a sum of one term, or of zero.
        telling = (counts > 1) & (given != 0)
        summed = telling & np.isclose(given, sums, rtol=1e-4, atol=0)
        averaged = telling & np.isclose(given * counts, sums, rtol=1e-3, atol=0)
        if labelled:
            # In a row with words of its own, one small count could match by chance.
            needed = 1 if _is_unlike_the_rest(last, row) else 2
            proved = int((summed | averaged).sum()) >= needed
        else:
            proved = bool(summed.sum() > 1 and (summed | (given == sums)).all())
        if proved:
            notices = [
                f"Left out {_place(last, at)}: it sums up the rows above."
                for at in range(row, size)
            ]
            return replace(last.rows(0, row), notices=[*last.notices, *notices])
    if labelled and _is_unlike_the_rest(last, top):
        doubt = (
            f"Kept {_place(last, top)}: it is named like a totals row, but its numbers do not add "
            "up. If it is one, delete it."
        )
        return replace(last, notices=[*last.notices, doubt])
    return last


def _labels(chunk: Chunk, row: int) -> dict[str, str]:
    cells = {name: cells[row] for name, cells in chunk.columns.items()}
    return {
        n: cell for n, cell in cells.items() if isinstance(cell, str) and _LABEL.fullmatch(cell)
    }


def _is_labelled(chunk: Chunk, row: int) -> bool:
    """Whether a word such as Total is in this row, and is not a value that others have."""
    return any(word not in chunk.columns[name][:row] for name, word in _labels(chunk, row).items())


def _is_unlike_the_rest(chunk: Chunk, row: int) -> bool:
    """Whether the label is all the text that the row has, where a real row would have more."""
    cells = [cells[row] for cells in chunk.columns.values()]
    words = [c for c in cells if isinstance(c, str) and any(map(str.isalpha, c))]
    return sum(not is_missing(word) for word in words) == 1


def _stands_out(last: Chunk, notation: Notation) -> bool:
    """Whether two numbers of the last row leap past those just above, as no ID or time does."""
    above, leaps = last.rows(max(0, len(last) - 100), len(last) - 1), 0
    for name, number in _numbers_in(last, len(last) - 1, notation).items():
        sizes = np.abs(_numbers(above.columns[name], notation))
        leaps += len(sizes) > 0 and not (1.2 * sizes >= abs(number)).any()
    return leaps > 1


def _numbers_in(chunk: Chunk, row: int, notation: Notation) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name in chunk.columns.keys() - chunk.index_notices(()).keys():
        with suppress(InputError):
            if not np.isnan(number := to_number(chunk.columns[name][row], notation, "float64")):
                numbers[name] = number
    return dict([(n, numbers[n]) for n in chunk.columns if n in numbers][-_CHECKED_COLUMNS:])


def _add_up(
    chunks: Iterable[Chunk], names: list[str], rows: int, notation: Notation
) -> tuple[Array, Array]:
    """The sum and the count of each column's numbers, over the first `rows`."""
    sums, counts = np.zeros(len(names)), np.zeros(len(names))
    for chunk in chunks:
        for place, name in enumerate(names):
            numbers = _numbers(chunk.columns[name][: max(0, rows - chunk.start)], notation)
            sums[place] += np.nansum(numbers)
            counts[place] += np.count_nonzero(~np.isnan(numbers))
    return sums, counts


def _numbers(cells: Cells, notation: Notation) -> Array:
    try:
        return to_numbers(cells, notation)
    except InputError:
        return np.empty(0)


def _place(chunk: Chunk, row: int) -> str:
    where = f"line {chunk.lines[row]}" if chunk.lines else f"row {chunk.start + row + 1}"
    return f"{where} of {chunk.source}"
