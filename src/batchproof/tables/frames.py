"""A DataFrame as a chunk. pandas is not imported: a frame is anything with `columns`."""

from typing import Any

import numpy as np

from batchproof.errors import BatchproofError
from batchproof.schema.values import Cells
from batchproof.tables.chunk import Chunk, Declared

# By a type's `kind`, which pandas' own types have too. That of text is any object's.
_KINDS: dict[str, Declared] = {
    "b": "boolean",
    **dict.fromkeys("mM", "timestamp"),
    **dict.fromkeys("iuf", "number"),
    **dict.fromkeys("SU", "text"),
}
# By the start of a type's name, in pandas or polars.
_NAMES: dict[tuple[str, ...], Declared] = {
    ("categor", "dictionary", "enum"): "category",
    ("period", "date", "time", "duration"): "timestamp",
    ("str", "large_string"): "text",
}


def read_frame(frame: Any, source: str) -> Chunk:
    if len(set(map(str, frame.columns))) < len(frame.columns):
        raise BatchproofError("The DataFrame has two columns of the same name. Rename one.")
    columns = {str(name): frame[name] for name in frame.columns}
    return Chunk(
        source,
        {name: _cells(column) for name, column in columns.items()},
        notices=_index_notices(frame, source),
        declared={name: kind for name, column in columns.items() if (kind := _declared(column))},
    )


def _cells(column: Any) -> Cells:
    cells = np.asarray(column)
    if cells.dtype.kind not in "OS" or not any(isinstance(cell, bytes) for cell in cells[:1000]):
        return cells
    texts = (c.decode(errors="backslashreplace") if isinstance(c, bytes) else c for c in cells)
    return np.fromiter(texts, object, len(cells))


def _declared(column: Any) -> Declared | None:
    dtype = getattr(column, "dtype", None)
    for prefixes, declared in _NAMES.items():
        if str(dtype).lower().startswith(prefixes):
            return declared
    return _KINDS.get(getattr(dtype, "kind", ""))


def _index_notices(frame: Any, source: str) -> list[str]:
    """An index that only counts the rows holds nothing to miss."""
    index = getattr(frame, "index", None)
    names = [name for name in getattr(index, "names", ()) if name is not None]
    if not names and (not hasattr(index, "names") or type(index).__name__ == "RangeIndex"):
        return []
    called = f" ({', '.join(map(repr, names))})" if names else ""
    return [f"Left out the index of {source}{called}. To use it, call reset_index() first."]
