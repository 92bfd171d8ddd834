"""Which of a trained model's categories a cell names."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from batchproof.bundle.manifest import Column
from batchproof.schema.values import (
    PLAIN,
    TRUTHS,
    USUAL,
    Markers,
    Notation,
    check_length,
    tidy,
    to_category,
)

# The index of a category that training never saw, and of one that it saw too seldom to keep.
UNSEEN = -1
RARE = -2
# The categories that are kept without their names have the indices from here downward.
_FIRST_UNNAMED = -3

_BYTES = re.compile(r"b'([^'\\]*)'")


class Categories:
    def __init__(self, column: Column) -> None:
        self._verbatim, self._markers = column.verbatim, Markers.of(column.markers)
        keys = [name.casefold() for name in column.categories]
        self._indices = {key: index for index, key in enumerate(keys)}
        self._as_written = {name: self._indices[name.casefold()] for name in column.categories}
        self._aliases = _aliases(keys, verbatim=column.verbatim)
        self._rare = frozenset(np.frombuffer(column.rare, "<u4").tolist())
        unnamed = np.frombuffer(column.unnamed, "<u4").tolist()
        self._unnamed = {checksum: _FIRST_UNNAMED - at for at, checksum in enumerate(unnamed)}
        if column.rare:
            self._as_written[stand_ins(column)[RARE]] = RARE

    def index(self, cell: object, notation: Notation = PLAIN) -> float:
        """NaN if the cell is missing."""
        if type(cell) is str and notation == PLAIN and cell in self._as_written:
            return self._as_written[cell]
        check_length(cell)
        name = category_name(cell, notation, self._markers, verbatim=self._verbatim)
        if name is None:
            return math.nan
        key = name.casefold()
        if key in self._indices:
            return self._indices[key]
        checksum = _fingerprint(key)
        if checksum in self._rare:
            return RARE
        if checksum in self._unnamed:
            return self._unnamed[checksum]
        alias = _by_value(key, notation) if self._verbatim else key
        return self._aliases.get(alias, self._unnamed.get(_fingerprint(alias), UNSEEN))


def category_name(
    cell: object, notation: Notation, markers: Markers = USUAL, *, verbatim: bool
) -> str | None:
    """As codes, 250.1 and 250.10 differ. `verbatim` keeps them apart."""
    name = to_category(cell, notation, markers)
    return tidy(cell) if verbatim and name is not None and isinstance(cell, str) else name


def spelling_matters(names: Iterable[str]) -> bool:
    """Whether some name would be written otherwise if it were a number."""
    return any(_by_value(name) != name for name in names)


def fingerprints(names: Iterable[str]) -> bytes:
    """Four bytes a name. Among n of them, a new name passes for one with a chance of n / 2^32."""
    return np.array(sorted({_fingerprint(name.casefold()) for name in names}), "<u4").tobytes()


def unnamed_fingerprints(unnamed: Iterable[str], names: Iterable[str]) -> bytes:
    """The code 02860 is stored as 2860, so that both find it, unless another of `names` could."""
    claims = Counter(map(_by_value, names))
    return fingerprints(_by_value(x) if claims[_by_value(x)] == 1 else x for x in unnamed)


def stand_ins(column: Column) -> dict[int, str]:
    """A word for each index whose spelling the model does not keep."""
    unseen, rare = _unused("(unseen)", column), _unused("(rare)", column)
    words = {_FIRST_UNNAMED - at: rare for at in range(len(column.unnamed) // 4)}
    return words | {UNSEEN: unseen, RARE: rare if column.rare else unseen}


def _unused(word: str, column: Column) -> str:
    while word in map(str.casefold, column.categories):
        word = f"({word})"
    return word


def _fingerprint(key: str) -> int:
    return zlib.crc32(key.encode(errors="surrogatepass"))


def _by_value(name: str, notation: Notation = PLAIN) -> str:
    """What is left of a code that a spreadsheet or pandas has taken for a number."""
    name = to_category(name, notation) or name
    if name.isdigit():
        return name.lstrip("0") or "0"
    return name


def _aliases(keys: Sequence[str], *, verbatim: bool) -> dict[str, int]:
    """Other names for categories. One that two categories could claim names neither."""
    if set(keys) <= TRUTHS.keys():
        return {str(TRUTHS[key]): index for index, key in enumerate(keys)}
    if set(keys) <= {"0", "1"}:
        return {word: keys.index(str(bit)) for word, bit in TRUTHS.items() if str(bit) in keys}
    if verbatim:
        values = list(map(_by_value, keys))
        claims = Counter(values)
        return {value: index for index, value in enumerate(values) if claims[value] == 1}
    # A stored bundle may have learned text that was held as bytes under Python's name for it.
    return {found[1]: index for index, key in enumerate(keys) if (found := _BYTES.fullmatch(key))}
