"""Writing answers to a file that appears whole or not at all."""

import gzip
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchproof.errors import BatchproofError
from batchproof.schema.values import Cells
from batchproof.tables.arrow import ArrowCells
from batchproof.tensors import Array

CellsByName = dict[str, Cells]

_TEXT_ENDINGS = (".csv", ".tsv", ".txt", "", ".jsonl")  # Each may be followed by .gz.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?[\d.,]*\d[\d.,]{0,40}([eE][+-]?\d+)?", re.ASCII)
# Any text that might need an apostrophe or quotes.
_SPECIAL = r'^ *[=+\-@]|[,"\t\r\n]'


def write_table(
    chunks: Iterable[CellsByName], path: Path | None, metadata: Mapping[str, str]
) -> None:
    """Write in the format that the path's ending names, or CSV to standard output.

    Only Parquet has a place for `metadata`.
    """
    if path is None:
        _print_csv(chunks)
        return
    compressed = path.suffix.lower() == ".gz"
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_parquet = suffix == ".parquet" and not compressed
    if not (is_parquet or suffix in _TEXT_ENDINGS):
        raise BatchproofError(f"Cannot write {path}: use .csv, .tsv, .jsonl or .parquet.")
    if path.exists() and not path.is_file():
        raise BatchproofError(f"Cannot write {path}: it is not a regular file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(6)}")
    try:
        if is_parquet:
            _write_parquet(chunks, draft, metadata)
        else:
            opener: Any = gzip.open if compressed else open
            with opener(draft, "wb") as file:
                if suffix == ".jsonl":
                    _write_json_lines(chunks, file)
                else:
                    _write_csv(chunks, file, "\t" if suffix == ".tsv" else ",")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _print_csv(chunks: Iterable[CellsByName]) -> None:
    """Nothing is printed until every row has its answer."""
    with tempfile.TemporaryFile() as file:
        _write_csv(chunks, file, ",")
        file.seek(0)
        if hasattr(sys.stdout, "buffer"):  # Data is UTF-8, whatever the terminal's encoding.
            sys.stdout.flush()
            shutil.copyfileobj(file, sys.stdout.buffer)
            sys.stdout.flush()
        else:
            sys.stdout.write(file.read().decode())


def _write_csv(chunks: Iterable[CellsByName], file: IO[bytes], separator: str) -> None:
    for index, columns in enumerate(chunks):
        if index == 0:
            file.write(csv_lines([[name] for name in columns], separator))
        file.write(csv_lines(columns.values(), separator))


def _write_json_lines(chunks: Iterable[CellsByName], file: IO[bytes]) -> None:
    encoder = msgspec.json.Encoder(enc_hook=str)
    for columns in chunks:
        lists = (c.tolist() if isinstance(c, np.ndarray) else c for c in columns.values())
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
        file.write(encoder.encode_lines(rows))


def _write_parquet(chunks: Iterable[CellsByName], path: Path, metadata: Mapping[str, str]) -> None:
    tables = (pa.table({name: _array(c) for name, c in columns.items()}) for columns in chunks)
    try:
        first = next(tables)
        fields = [f.with_type(pa.string()) if f.type == "null" else f for f in first.schema]
        schema = pa.schema(fields, dict(metadata))
        # Scores seldom repeat, so a dictionary of them would be built only to be dropped.
        coded = [f.name for f in fields if not pa.types.is_floating(f.type)]
        with pq.ParquetWriter(path, schema, use_dictionary=coded) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(schema))
    except (pa.ArrowException, OverflowError) as error:
        raise BatchproofError(
            f"A kept column mixes types, which Parquet cannot hold ({error}). Write CSV instead."
        ) from error


def _array(cells: Cells) -> Any:
    if isinstance(cells, ArrowCells):
        return cells.array
    return cells.tolist() if isinstance(cells, np.ndarray) and cells.ndim > 1 else cells


def csv_lines(columns: Iterable[Cells], separator: str) -> memoryview:
    """In UTF-8. Arrow's own writer would quote every text, and write 1.0 as 1."""
    fields = [_fields(cells, separator) for cells in columns]
    if len(fields) == 1:  # A blank line would not be read as a row.
        fields = [pc.if_else(pc.equal(fields[0], ""), '""', fields[0])]
    # Arrow's joins take the separator last.
    lines = pc.binary_join_element_wise(*fields, separator)
    lines = pc.binary_join_element_wise(lines, "\r\n", "")
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")
    return memoryview(whole[0].as_buffer())


def escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS):
        return cell if len(cell) < 50 and _NUMBER.fullmatch(cell.strip()) else f"'{cell}"
    return cell


def _fields(cells: Cells, separator: str) -> Any:
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind == "f":
        return _float_fields(cells.astype(np.float64))
    if isinstance(cells, ArrowCells):
        array = cells.array
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        if array.type == pa.string() or pa.types.is_integer(array.type):
            texts = array.cast(pa.string()).fill_null("")
            special = pc.match_substring_regex(texts, _SPECIAL)
            spelled = _each_field(texts.filter(special).to_pylist(), separator)
            return pc.replace_with_mask(texts, special, spelled)
    return _each_field(cells.tolist() if isinstance(cells, np.ndarray) else cells, separator)


def _each_field(cells: Iterable[Any], separator: str) -> Any:
    needs_quotes = re.compile(f'[{separator}"\r\n]').search
    texts = ("" if cell is None else str(escape_formula(cell)) for cell in cells)
    fields = ['"' + text.replace('"', '""') + '"' if needs_quotes(text) else text for text in texts]
    return pa.array(fields, pa.string())


def _float_fields(numbers: Array) -> Any:
    """Arrow finds the same shortest digits as `repr`, and mostly lays them out the same way."""
    size = np.abs(numbers)
    alike = (size < 1e-9) | ((size >= 1e-4) & (size < 1e9))
    differs = ~alike | (numbers == np.rint(numbers))
    texts = pa.array(numbers).cast(pa.string())
    spelled = pa.array(map(repr, numbers[differs].tolist()), pa.string())
    return pc.replace_with_mask(texts, pa.array(differs), spelled)
