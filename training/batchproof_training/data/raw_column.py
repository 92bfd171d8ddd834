"""A column of a table before it is known what it holds: it can be read either way."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from batchproof.errors import brief
from batchproof.schema.categories import category_name
from batchproof.schema.values import (
    Cells,
    ColumnarCells,
    Markers,
    Notation,
    convert_each,
    is_missing,
    to_numbers,
)
from batchproof.tensors import Array


@dataclass(frozen=True)
class RawColumn:
    """A column as the table holds it, and how its cells are written."""

    name: str
    cells: Cells
    notation: Notation
    missing: tuple[str, ...] | None = None

    @property
    def markers(self) -> Markers:
        return Markers.of(self.missing)

    def counts(self, *, verbatim: bool = False) -> Counter[str]:
        """How often each category occurs. Case is ignored, and the commonest spelling is kept."""
        name = partial(
            category_name, notation=self.notation, markers=self.markers, verbatim=verbatim
        )
        spellings = Counter(convert_each(self.cells, name))
        del spellings[None]
        commonest: dict[str, str] = {}
        counts: Counter[str] = Counter()
        for text in sorted(spellings, key=lambda text: (-spellings[text], text)):
            spelling = commonest.setdefault(text.casefold(), text)
            counts[spelling] += spellings[text]
        return counts

    def numbers(self) -> Array:
        convert = partial(to_numbers, notation=self.notation, markers=self.markers)
        if isinstance(self.cells, ColumnarCells):
            return self.cells.numbers(convert, self.notation, "float32", self.markers.numbers)
        return convert(self.cells)

    def guessed_markers(self) -> str:
        """Which of the usual words for a missing value the column has, and how to keep them."""
        if self.missing is not None:
            return ""
        texts = {cell.strip() for cell in self.cells if isinstance(cell, str)}
        words = sorted(text for text in texts if text and is_missing(text))
        return f"{listed(words)} read as missing; --missing replaces the markers" if words else ""


def listed(values: Sequence[str | int], most: int = 4) -> str:
    shown = ", ".join(brief(value, 24) for value in values[:most])
    return f"{shown}, ..." if len(values) > most else shown


def lookalikes(names: Collection[str]) -> tuple[str, str] | None:
    """A name with a NUL or another invisible character, and the name that it passes for."""
    visible = {name.casefold(): name for name in names if name.isprintable()}
    for name in names:
        if name.isprintable():
            continue
        key = "".join(filter(str.isprintable, name)).strip().casefold()
        if key in visible:
            return name, visible[key]
        visible[key] = name
    return None
