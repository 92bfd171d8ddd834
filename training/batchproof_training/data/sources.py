"""The things that `train` accepts as a table."""

import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchproof.columns.values import Cells
from batchproof.errors import BatchproofError
from batchproof.tables.chunk import Chunk, concatenate
from batchproof.tables.readers import array_columns, read_table, record_columns


def as_chunk(data: Any, expect: Collection[str]) -> Chunk:
    """A path, a DataFrame, a dict of columns, a list of dicts, or a pair of arrays `(x, y)`."""
    if isinstance(data, str | os.PathLike):
        return concatenate(read_table(Path(data), expect))
    columns: dict[str, Cells]
    if hasattr(data, "columns"):
        columns = _frame_columns(data)
    elif isinstance(data, Mapping):
        columns = array_columns({str(name): _array(cells) for name, cells in data.items()})
    elif isinstance(data, tuple) and len(data) == 2:
        x, y = data
        columns = _frame_columns(x) if hasattr(x, "columns") else array_columns({"x": _array(x)})
        if "y" in columns:
            raise BatchproofError("The pair's target is named 'y', and so is one of its columns.")
        columns = array_columns({**{n: np.asarray(c) for n, c in columns.items()}, "y": _array(y)})
    elif isinstance(data, np.ndarray):
        columns = array_columns({"x": data})
    elif isinstance(data, list) and all(isinstance(row, Mapping) for row in data):
        columns = record_columns(data, {name: None for row in data for name in row})
    else:
        raise BatchproofError(
            f"Expected a path, a DataFrame or a pair of arrays (x, y), not {type(data).__name__}."
        )
    chunk = Chunk("the data", columns)
    if not len(chunk):
        raise BatchproofError("The data has no rows.")
    return chunk


def content_hash(chunk: Chunk) -> str:
    """The SHA-256 of a table in memory: each column's name, type and cells, in order."""
    digest = hashlib.sha256()
    for name, cells in chunk.columns.items():
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biufmM":
            kind, content = cells.dtype.str, cells.tobytes()
        else:
            kind, content = "cells", ascii(list(cells)).encode()
        digest.update(ascii((name, kind, len(content))).encode() + content)
    return digest.hexdigest()


def _frame_columns(frame: Any) -> dict[str, Cells]:
    if len(set(map(str, frame.columns))) < len(frame.columns):
        raise BatchproofError("The DataFrame has two columns of the same name. Rename one.")
    return {str(name): np.asarray(frame[name]) for name in frame.columns}


def _array(cells: Any) -> np.ndarray[Any, Any]:
    # Left to itself, numpy would turn a list's numbers into text if one value is text.
    return np.array(cells, object) if isinstance(cells, list | tuple) else np.asarray(cells)
