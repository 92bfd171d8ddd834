"""Reading each file format as a stream of chunks."""

import csv
import gzip
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from batchproof.columns.values import Cells
from batchproof.errors import BatchproofError, first_line
from batchproof.tables.chunk import CHUNK_CELLS, Chunk
from batchproof.tables.header import Line, read_grid, read_plain_grid
from batchproof.tensors import Array

_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 200
_JSON_SAMPLE = 10_000


def read_table(
    path: Path, expect: Collection[str] = (), *, verbatim: bool = False
) -> Iterator[Chunk]:
    """The rows of a file, in order. `expect` holds column names that help to find the header.

    `verbatim` is for texts, about which nothing can be guessed: a `.txt` file has one a line, any
    other grid starts with its header, and no cell is trimmed.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        path.open("rb").close()
        if suffix in (".parquet", ".pq"):
            chunks = _read_parquet(path)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            chunks = _read_json_lines(path)
        elif suffix in (".npz", ".npy"):
            chunks = iter([Chunk(path.name, array_columns(read_arrays(path)))])
        elif suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            lines = _sheet_lines(path)
            chunks = (
                read_plain_grid(path.name, lines)
                if verbatim
                else read_grid(path.name, lines, expect)
            )
        elif verbatim:
            chunks = read_plain_grid(path.name, _verbatim_lines(path, suffix))
        else:
            separator = _find_separator(path)
            lines = _text_lines(path, separator)
            grid = read_grid(path.name, lines, expect, semicolons=separator == ";")
            chunks = (replace(chunk, trimmed=True) for chunk in grid)
        first = next(chunks, None)
        if first is None or not len(first):
            raise BatchproofError(f"{path.name} has no rows.")
        yield first
        yield from chunks
    except UnicodeDecodeError:
        raise BatchproofError(
            f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as xlsx or Parquet."
        ) from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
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


def _open_text(path: Path, newline: str = "") -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    file: IO[str] = opener(path, "rt", encoding="utf-8-sig", newline=newline)
    return file


def _verbatim_lines(path: Path, suffix: str) -> Iterator[Line]:
    with _open_text(path, newline="\n") as file:
        if suffix == ".txt":
            yield 0, ["text"]
            for number, line in enumerate(file, 1):
                yield number, [line.removesuffix("\n").removesuffix("\r")]
            return
        header = file.readline()
    # Texts are full of commas, so only the header can show the separator.
    separator = "\t" if suffix == ".tsv" else max(",\t;|", key=header.count)
    yield from _text_lines(path, separator, trim=False)


def _text_lines(path: Path, separator: str, *, trim: bool = True) -> Iterator[Line]:
    with _open_text(path) as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=trim, strict=True)
        number = 1
        try:
            for row in reader:
                yield number, row
                number = reader.line_num + 1
        except csv.Error as error:
            raise BatchproofError(
                f"In {path.name}, line {number}: {error}. Look for a stray quote."
            ) from None


def _find_separator(path: Path) -> str:
    """The separator that splits the most lines into the same number of cells."""
    with _open_text(path) as file:
        lines = list(islice(file, _SAMPLE_LINES))

    def evenness(separator: str) -> tuple[float, bool]:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0, False
        widths = Counter(len(row) for row in rows if "".join(row).strip())
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        # With decimal commas, commas can split a file as evenly as its true separator does.
        return (round(count / widths.total(), 1), separator != ",") if width > 1 else (0, False)

    best = max(_SEPARATORS, key=evenness)
    if evenness(best)[0] > 0:
        return best
    return " " if evenness(" ")[0] == 1 else ","


def _sheet_lines(path: Path) -> Iterator[Line]:
    """The rows of the first sheet that has any."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(str(path))
        sheets = (book.get_sheet_by_name(name) for name in book.sheet_names)
        if sheet := next((sheet for sheet in sheets if sheet.start is not None), None):
            yield from enumerate(sheet.iter_rows(), start=1)
    except CalamineError as error:
        raise ValueError(f"it is not a whole spreadsheet ({error})") from error


def _read_parquet(path: Path) -> Iterator[Chunk]:
    import pyarrow
    import pyarrow.parquet

    def cells(column: Any) -> Cells:
        numeric = pyarrow.types.is_floating(column.type) or pyarrow.types.is_integer(column.type)
        found: Cells = (
            column.to_numpy() if numeric and not column.null_count else column.to_pylist()
        )
        return found

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names, start = file.schema_arrow.names, 0
            for batch in file.iter_batches(max(1, CHUNK_CELLS // max(1, len(names)))):
                yield Chunk(path.name, {name: cells(batch[name]) for name in names}, start)
                start += len(batch)
    except (pyarrow.ArrowException, KeyError) as error:
        raise ValueError(first_line(error)) from error


def _read_json_lines(path: Path) -> Iterator[Chunk]:
    """The columns are the keys of the first rows. A key that a row lacks is a missing value."""

    def parse(number: int, line: str) -> Mapping[str, Any]:
        try:
            return msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise BatchproofError(
                f"In {path.name}, line {number}: Expected one JSON object a line ({error})."
            ) from None

    with _open_text(path) as file:

        def lines() -> Iterator[tuple[int, str]]:
            file.seek(0)
            return ((number, line) for number, line in enumerate(file, 1) if line.strip())

        names = {key: None for line in islice(lines(), _JSON_SAMPLE) for key in parse(*line)}
        body, start = lines(), 0
        while batch := list(islice(body, max(1, CHUNK_CELLS // max(1, len(names))))):
            columns = record_columns([parse(*line) for line in batch], names)
            yield Chunk(path.name, columns, start, [number for number, _ in batch])
            start += len(batch)
