"""JSON Lines. A cell keeps its own JSON type, so these columns are Python's and not Arrow's."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from batchproof.columns.values import Cells
from batchproof.errors import BatchproofError
from batchproof.tables.chunk import CHUNK_CELLS, Chunk
from batchproof.tables.text import TextFile

# Each key is a column of every row, so keys that keep coming would take quadratic memory.
_MOST_LATE_KEYS = 10_000
_DECODER = msgspec.json.Decoder(dict[str, Any])


def read_json_lines(text: TextFile) -> Iterator[Chunk]:
    """The columns are the keys of all rows. A key that a row lacks is a missing value."""
    names: dict[str, Any] = {}
    for number, record in _records(text):
        names |= record
        if len(names) > len(record) + _MOST_LATE_KEYS:
            raise BatchproofError(
                f"By line {number}, {text.path.name} has {len(names):,} different keys. "
                "Each row of a table should have much the same ones."
            )
    body, start = _records(text), 0
    while batch := list(islice(body, max(1, CHUNK_CELLS // max(1, len(names))))):
        columns: dict[str, Cells] = {n: [record.get(n) for _, record in batch] for n in names}
        yield Chunk(text.path.name, columns, start, [number for number, _ in batch])
        start += len(batch)


def _records(text: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    with text.open() as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, _decode(line)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise BatchproofError(
                    f"In {text.path.name}, line {number}: Expected one JSON object a line "
                    f"({error})."
                ) from None


def _decode(line: str) -> dict[str, Any]:
    try:
        return _DECODER.decode(line)
    except msgspec.DecodeError:
        if "NaN" not in line:
            raise
    # Python writes a missing number as a bare NaN, which JSON lacks.
    return _DECODER.decode(msgspec.json.encode(json.loads(line)))
