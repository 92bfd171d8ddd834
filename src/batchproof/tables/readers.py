"""Any file of a table, as a stream of chunks."""

import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from batchproof.columns.values import Cells
from batchproof.errors import BatchproofError, first_line
from batchproof.tables.chunk import Chunk
from batchproof.tables.delimited import read_delimited, read_texts
from batchproof.tables.records import read_json_lines
from batchproof.tables.sheets import read_sheet
from batchproof.tables.text import TextFile
from batchproof.tables.totals import without_totals
from batchproof.tensors import Array

ARRAYS = (".npy", ".npz")

_DAMAGED = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def read_table(
    path: Path, expect: Collection[str] = (), *, verbatim: bool = False, encoding: str | None = None
) -> Iterator[Chunk]:
    """The rows of a file, in order. `expect` holds names that help to find the sheet and header.

    `verbatim` is for texts, about which nothing can be guessed: a `.txt` file has one a line, any
    other grid starts with its header, and no cell is trimmed. A text file is UTF-8 unless
    `encoding` names another. The last chunk has all the notices.
    """
    read = partial(_read, path, expect, verbatim, encoding)
    try:
        chunks = read() if verbatim or path.suffix.lower() in ARRAYS else without_totals(read)
        first = next(chunks, None)
        if first is None or not len(first):
            raise BatchproofError(f"{path.name} has no rows.")
        yield first
        yield from chunks
    except _DAMAGED as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise BatchproofError(f"Cannot read {path}: {reason}.") from error


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an `.npz` file by name, or that of an `.npy` file as `x`."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BatchproofError(
            f"{path} is damaged, or is not a NumPy file of numbers or text. Pickled objects are "
            "never loaded."
        ) from error
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error


def array_columns(arrays: Mapping[str, Array]) -> dict[str, Cells]:
    """A vector is a column. A wider array `x` gives the columns `x0`, `x1` and so on."""
    if len({array.shape[:1] for array in arrays.values()} | {()}) > 2 or not all(
        array.ndim for array in arrays.values()
    ):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise BatchproofError(f"The arrays must have the same number of rows: {shapes}.")
    columns: dict[str, Cells] = {}
    for name, array in arrays.items():
        flat = array.reshape(len(array), int(np.prod(array.shape[1:])))
        if flat.dtype.kind == "S":
            flat = flat.astype(str)
        wide = flat.shape[1] > 1
        columns |= {f"{name}{i}" if wide else name: cells for i, cells in enumerate(flat.T)}
    return columns


def record_columns(records: list[Mapping[str, Any]], names: Iterable[str]) -> dict[str, Cells]:
    return {name: [record.get(name) for record in records] for name in names}


def _read(
    path: Path, expect: Collection[str], verbatim: bool, encoding: str | None
) -> Iterator[Chunk]:
    if not path.is_dir():
        path.open("rb").close()  # Each library has its own words for a file that is not there.
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        from batchproof.tables.parquet import read_parquet

        return read_parquet(path)
    if path.suffix.lower() in ARRAYS:
        return iter([Chunk(path.name, array_columns(read_arrays(path)))])
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        return read_sheet(path, expect, verbatim=verbatim)
    text = TextFile(path, encoding)
    if text.suffix in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(text)
    return read_texts(text) if verbatim else read_delimited(text, expect)
