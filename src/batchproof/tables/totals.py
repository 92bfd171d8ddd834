"""Rows that sum up others: totals at the foot of a table, and subtotals within it.

A word is no proof, since Total is a company too. A row is left out only if its numbers add up.
Numbers alone are no proof either: in a short table, a real row can be the sum of the others.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from batchproof.errors import InputError, counted
from batchproof.schema.values import Cells, Notation, is_missing, to_number, to_numbers
from batchproof.tables.chunk import Chunk, concatenate
from batchproof.tensors import Array

Read = Callable[[], Iterable[Chunk]]

_LABEL = re.compile(
    r"\W*((grand|sub|overall)[ -]?)?(total\w{0,2}|sum|summe|somme|suma|gesamt\w*|all|overall"
    r"|average|avg|mean|合计|合計|总计|итого)\b(?P<more>.{0,30})",
    re.IGNORECASE,
)
# A spreadsheet names a subtotal after its group, as in "East Total".
_SUBTOTAL = re.compile(r"\b(sub)?totals?\b", re.IGNORECASE)
_LABEL_COLUMNS = 3
_FOOT_ROWS = 4
_FEWEST_ABOVE = 3
_CHECKED_COLUMNS = 8


def without_totals(read: Read, *, only_labelled: bool = False) -> Iterator[Chunk]:
    """The chunks of `read()`. Only a foot that looks like totals costs a second reading.

    A row too many would spoil a fit, and a row too few would leave someone with no answer. So
    with `only_labelled`, a last row that is only the sum of the others is kept, with a notice.
    """
    chunks = iter(read())
    if (last := next(chunks, None)) is None:
        return
    for chunk in chunks:
        if len(chunk) <= _FOOT_ROWS:  # The foot stays in one chunk, and never empties it.
            last = concatenate([last, chunk])
        else:
            yield last
            last = chunk
    # A table of one chunk is all in memory, and need not be read again.
    read_again = read if last.start else lambda: [last]
    yield _without_foot(last, read_again, only_labelled)


def without_subtotals(table: Chunk) -> Chunk:
    """A whole table, less each labelled row that sums up its group, or all the rows above."""
    labelled = {
        row
        for cells in islice(table.columns.values(), _LABEL_COLUMNS)
        for row, cell in enumerate(cells)
        if isinstance(cell, str) and _SUBTOTAL.search(cell)
    }
    subtotals = _rows_that_add_up(table, sorted(labelled)) if labelled else []
    if not subtotals:
        return table
    starts, stops = [0, *(row + 1 for row in subtotals)], [*subtotals, len(table)]
    rest = concatenate(table.rows(a, b) for a, b in zip(starts, stops, strict=True) if a < b)
    # The notices of rows that were kept in doubt, and are now left out, no longer hold.
    doubts = tuple(f"Kept {_place(table, row)}:" for row in subtotals[-_FOOT_ROWS:])
    notices = [notice for notice in table.notices if not notice.startswith(doubts)]
    notices.append(
        f"Left out {counted(len(subtotals), 'row')} that sum up those above them. The first is "
        f"{_place(table, subtotals[0])}."
    )
    return replace(rest, notices=notices)


def _rows_that_add_up(table: Chunk, labelled: list[int]) -> list[int]:
    """A few may match by chance, so none counts unless most do."""
    notation = table.notation(table.columns)
    names = list(_numbers_in(table, labelled[0], notation))
    columns = [_numbers(table.columns[name], notation) for name in names]
    columns = [column for column in columns if len(column)]
    if not columns:
        return []
    numbers = np.nan_to_num(np.column_stack(columns))
    found, start, proofs, all_above = [], 0, 0, np.zeros(len(columns))
    for row in labelled:
        group = numbers[start:row].sum(axis=0)
        all_above += group
        given = numbers[row]
        equal = np.isclose(given, [group, all_above], rtol=1e-4, atol=0) & (given != 0)
        if 2 * equal.sum(axis=1).max() >= max(1, np.count_nonzero(given)):
            found.append(row)
            if row - start > 1:  # A group of one row proves nothing.
                proofs += 1
        start = row + 1
    return found if proofs > 1 and 2 * len(found) > len(labelled) else []


def _without_foot(last: Chunk, read: Read, only_labelled: bool) -> Chunk:
    size = len(last)
    # The first row that could be a total.
    earliest = max(size - _FOOT_ROWS, _FEWEST_ABOVE - last.start, 1)
    if earliest >= size:
        return last
    top = size  # of the labelled rows that end the table
    while top > earliest and _is_labelled(last, top - 1):
        top -= 1

    for row in range(top, size):
        if _labelled_row_adds_up(last, row, read):
            return _left_out(last, row)
    if top < size and _has_only_one_text(last, top):
        return _kept(last, top, "it is named like a totals row, but its numbers do not add up")
    if top == size and _is_unlabelled_sum(last, read):
        if only_labelled:
            return _kept(last, size - 1, "it adds up like a totals row, but is not named as one")
        return _left_out(last, size - 1)
    return last


def _left_out(last: Chunk, top: int) -> Chunk:
    notices = [
        f"Left out {_place(last, row)}: it sums up the rows above." for row in range(top, len(last))
    ]
    return replace(last.rows(0, top), notices=[*last.notices, *notices])


def _kept(last: Chunk, row: int, doubt: str) -> Chunk:
    notice = f"Kept {_place(last, row)}: {doubt}. If it is one, delete it."
    return replace(last, notices=[*last.notices, notice])


def _labelled_row_adds_up(last: Chunk, row: int, read: Read) -> bool:
    """In a row with words of its own, as Total Wine has, one small count could match by chance."""
    summed, averaged, _ = _compare_with_above(last, row, read)
    labels = map(_LABEL.fullmatch, _labels(last, row).values())
    has_own_words = not _has_only_one_text(last, row) or any(
        label and any(map(str.isalpha, label["more"])) for label in labels
    )
    matches = int((summed | averaged).sum())
    if matches < (2 if has_own_words else 1):
        return False
    # An ordinary row often has a column's mean, so means count only if most numbers are.
    return bool(summed.any()) or 2 * matches > len(summed)


def _is_unlabelled_sum(last: Chunk, read: Read) -> bool:
    """Whether each number of the last row is its column's sum."""
    if not _stands_out(last, last.notation(last.columns)):
        return False
    summed, _, equal = _compare_with_above(last, len(last) - 1, read)
    return bool(summed.sum() > 1 and (summed | equal).all())


def _compare_with_above(last: Chunk, row: int, read: Read) -> tuple[Array, Array, Array]:
    """Which of a row's numbers prove to be a sum, which a mean, and which equal the sum exactly."""
    notation = last.notation(last.columns)
    numbers = _numbers_in(last, row, notation)
    sums, counts = _add_up(read(), list(numbers), last.start + row, notation)
    given = np.array(list(numbers.values()))
    # A sheet may round what it shows. Nothing is proved by a sum of one term, or of zero.
    is_evidence = (counts > 1) & (given != 0)
    summed = is_evidence & np.isclose(given, sums, rtol=1e-4, atol=0)
    averaged = is_evidence & np.isclose(given * counts, sums, rtol=1e-3, atol=0)
    return summed, averaged, given == sums


def _labels(chunk: Chunk, row: int) -> dict[str, str]:
    cells = {name: cells[row] for name, cells in chunk.columns.items()}
    return {
        n: cell for n, cell in cells.items() if isinstance(cell, str) and _LABEL.fullmatch(cell)
    }


def _is_labelled(chunk: Chunk, row: int) -> bool:
    """Whether a word such as Total is in this row, and is not a value that others have."""
    return any(word not in chunk.columns[name][:row] for name, word in _labels(chunk, row).items())


def _has_only_one_text(chunk: Chunk, row: int) -> bool:
    """Whether the label is all the text that the row has, where a real row would have more."""
    cells = [cells[row] for cells in chunk.columns.values()]
    words = [c for c in cells if isinstance(c, str) and any(map(str.isalpha, c))]
    return sum(not is_missing(word) for word in words) == 1


def _stands_out(last: Chunk, notation: Notation) -> bool:
    """Whether two numbers of the last row are far larger than those just above. No ID is."""
    above, jumps = last.rows(max(0, len(last) - 100), len(last) - 1), 0
    for name, number in _numbers_in(last, len(last) - 1, notation).items():
        sizes = np.abs(_numbers(above.columns[name], notation))
        if len(sizes) and not (1.2 * sizes >= abs(number)).any():
            jumps += 1
    return jumps > 1


def _numbers_in(chunk: Chunk, row: int, notation: Notation) -> dict[str, float]:
    """The last few numbers of a row, by column. An index is not among them."""
    index, numbers = chunk.index_notices(()), []
    for name, cells in chunk.columns.items():
        if name in index:
            continue
        with suppress(InputError):
            number = to_number(cells[row], notation, "float64")
            if not np.isnan(number):
                numbers.append((name, number))
    return dict(numbers[-_CHECKED_COLUMNS:])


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
    """A column with any word in it has none."""
    try:
        return to_numbers(cells, notation)
    except InputError:
        return np.empty(0)


def _place(chunk: Chunk, row: int) -> str:
    where = f"line {chunk.lines[row]}" if chunk.lines else f"row {chunk.start + row + 1}"
    return f"{where} of {chunk.source}"
