"""Any file of a table, as a stream of chunks."""

import json
import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchproof.errors import BatchproofError, brief, first_line
from batchproof.schema.values import Cells, name_key
from batchproof.tables.chunk import CHUNK_CELLS, Chunk
from batchproof.tables.delimited import read_delimited, read_texts
from batchproof.tables.header import TITLE_ROWS, Grid, is_filled, read_plain_grid
from batchproof.tables.text_file import TextFile
from batchproof.tables.totals import without_totals
from batchproof.tensors import Array

_ARRAYS = (".npy", ".npz")
_PARQUET = (".parquet", ".pq")
_SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")

_DAMAGED = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

# Each key is a column of every row, so keys that keep coming would take quadratic memory.
_MOST_LATE_KEYS = 10_000
_DECODER = msgspec.json.Decoder(dict[str, Any])


def read_table(
    path: Path,
    expect: Collection[str] = (),
    *,
    verbatim: bool = False,
    encoding: str | None = None,
    to_score: bool = False,
) -> Iterator[Chunk]:
    """The rows of a file, in order. `expect` holds names that help to find the sheet and header.

    `verbatim` is for texts, about which nothing can be guessed: a `.txt` file has one a line, any
    other grid starts with its header, and no cell is trimmed. A text file is UTF-8 unless
    `encoding` names another. `to_score` keeps any row that is not labelled as a total. The last
    chunk has all the notices.
    """
    read = partial(_read, path, expect, verbatim, encoding)
    try:
        if verbatim or holds_arrays(path):
            chunks = read()
        else:
            chunks = without_totals(read, only_labelled=to_score)
        first = next(chunks, None)
        if first is None or not len(first):
            raise BatchproofError(f"{path.name} has no rows.")
        yield first
        yield from chunks
    except _DAMAGED as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise BatchproofError(f"Cannot read {path}: {reason}.") from error


def check_encoding_is_used(encoding: str | None, *sources: object) -> None:
    """Refuse an `encoding` if none of a command's `sources` is the path of a text file."""
    paths = [Path(source) for source in sources if isinstance(source, str | PathLike)]
    not_text = (*_ARRAYS, *_PARQUET, *_SHEETS)
    if encoding and all(path.is_dir() or path.suffix.lower() in not_text for path in paths):
        raise BatchproofError("--encoding is for a text file, such as a CSV, and this is not one.")


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in _ARRAYS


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
    has_scalar = any(array.ndim == 0 for array in arrays.values())
    if has_scalar or len({len(array) for array in arrays.values()}) > 1:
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
    if path.is_dir() or path.suffix.lower() in _PARQUET:
        from batchproof.tables.parquet import read_parquet

        return read_parquet(path)
    if holds_arrays(path):
        return iter([Chunk(path.name, array_columns(read_arrays(path)))])
    if path.suffix.lower() in _SHEETS:
        return _read_sheet(path, expect, verbatim=verbatim)
    text = TextFile(path, encoding)
    if text.suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json_lines(text)
    return read_texts(text) if verbatim else read_delimited(text, expect)


def _read_json_lines(text: TextFile) -> Iterator[Chunk]:
    """The columns are the keys of all rows. A key that a row lacks is a missing value."""
    names: dict[str, Any] = {}
    for number, record in _records(text):
        names |= record
        if len(names) > len(record) + _MOST_LATE_KEYS:
            raise BatchproofError(
                f"By line {number}, {text.path.name} has {len(names):,} different keys. "
                "Each row of a table should have much the same ones."
            )
    records, start = _records(text), 0
    rows_per_chunk = max(1, CHUNK_CELLS // max(1, len(names)))
    while batch := list(islice(records, rows_per_chunk)):
        columns = record_columns([record for _, record in batch], names)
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


def _read_sheet(path: Path, expect: Collection[str], *, verbatim: bool) -> Iterator[Chunk]:
    """The sheet that has the most of the `expect`ed names, and among equals the first."""
    sheets = _open_sheets(path)
    keys = set(map(name_key, expect))
    matches = {name: _match_header(sheet, keys) for name, sheet in sheets.items()}
    name = max(sheets, key=lambda name: matches[name])
    names_found, _ = matches[name]
    source, notices = path.name, []
    if others := ", ".join(brief(other) for other in sheets if other != name):
        notices.append(f"Read the sheet {name!r} of {source}, and not {others}.")
        if not keys or names_found < len(keys):  # An error may follow, with no notice before it.
            source += f" (sheet {name!r}; it also has {others})"
    lines = enumerate(sheets[name].iter_rows(), start=1)
    if verbatim:
        chunks = read_plain_grid(source, lines)
    else:
        grid = Grid(source, lines, expect)
        # A sheet is in memory anyway, and its notices are complete only at its end.
        chunks = iter(list(grid.checked(chain(grid.first_chunks(), grid.chunks(lines)))))
    for chunk in chunks:
        yield replace(chunk, notices=[*notices, *chunk.notices])


def _open_sheets(path: Path) -> dict[str, Any]:
    """The sheets that have any cells, by name."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(str(path))
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except CalamineError as error:
        raise ValueError(f"it is not a whole spreadsheet ({error})") from error
    if used := {name: sheet for name, sheet in sheets.items() if sheet.start is not None}:
        return used
    raise BatchproofError(f"{path.name} is empty.")


def _match_header(sheet: Any, keys: set[str]) -> tuple[int, bool]:
    """The most names in one of its first rows, and whether the very first has any.

    A sheet that describes the columns names the target too, but further down.
    """
    rows = islice((row for row in sheet.iter_rows() if any(map(is_filled, row))), TITLE_ROWS)
    counts = [len(keys.intersection(map(name_key, row))) for row in rows] or [0]
    return max(counts), counts[0] > 0
