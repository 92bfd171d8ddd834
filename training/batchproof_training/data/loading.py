"""The things that `train` accepts as a table."""

import hashlib
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from batchproof.errors import BatchproofError
from batchproof.tables.chunk import Chunk, concatenate
from batchproof.tables.frames import read_frame
from batchproof.tables.readers import array_columns, read_table, record_columns
from batchproof.tables.totals import without_subtotals, without_totals


def as_chunk(
    data: Any, expect: Collection[str], *, encoding: str | None = None, source: str = "the data"
) -> Chunk:
    """A path, a DataFrame, a dict of columns, a list of dicts, or a pair of arrays `(x, y)`.

    `source` is what messages call a table in memory.
    """
    if isinstance(data, str | os.PathLike):
        return without_subtotals(concatenate(read_table(Path(data), expect, encoding=encoding)))
    chunk = _from_memory(data, source)
    if not len(chunk):
        raise BatchproofError(f"{source.capitalize()} has no rows.")
    if not hasattr(data, "columns"):
        return chunk
    return without_subtotals(next(without_totals(lambda: [chunk])))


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


def _from_memory(data: Any, source: str) -> Chunk:
    if hasattr(data, "columns"):
        return read_frame(data, source)
    if isinstance(data, tuple) and len(data) == 2:
        return _from_pair(data[0], data[1], source)
    if isinstance(data, Mapping):
        columns = array_columns({str(name): _array(cells) for name, cells in data.items()})
    elif isinstance(data, np.ndarray):
        columns = array_columns({"x": data})
    elif isinstance(data, list) and all(isinstance(row, Mapping) for row in data):
        columns = record_columns(data, {name: None for row in data for name in row})
    else:
        raise BatchproofError(
            f"Expected a path, a DataFrame or a pair of arrays (x, y), not {type(data).__name__}."
        )
    return Chunk(source, columns)


def _from_pair(x: Any, y: Any, source: str) -> Chunk:
    chunk = _from_memory(x if hasattr(x, "columns") else _array(x), source)
    if "y" in chunk.columns:
        raise BatchproofError("The pair's target is named 'y', and so is one of its columns.")
    arrays = {name: np.asarray(cells) for name, cells in chunk.columns.items()}
    return replace(chunk, columns=array_columns({**arrays, "y": _array(y)}))


def _array(cells: Any) -> np.ndarray[Any, Any]:
    # Left to itself, numpy would turn a list's numbers into text if one value is text.
    return np.array(cells, object) if isinstance(cells, list | tuple) else np.asarray(cells)
