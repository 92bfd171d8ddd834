"""Writing answers to a file that appears whole or not at all."""

import gzip
import io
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
import pyarrow.parquet as pq

from batchproof.columns.arrow import ArrowCells
from batchproof.columns.values import Cells
from batchproof.errors import BatchproofError
from batchproof.tables.fields import csv_lines

Columns = dict[str, Cells]


def write_table(chunks: Iterable[Columns], path: Path | None, metadata: Mapping[str, str]) -> None:
    """Write in the format that the path's ending names, or CSV to standard output.

    Only Parquet has a place for `metadata`.
    """
    if path is None:
        with tempfile.TemporaryFile() as file:
            _write_text(chunks, file, ".csv")
            file.seek(0)
            with io.TextIOWrapper(file, "utf-8", newline="") as text:
                shutil.copyfileobj(text, sys.stdout)
        return
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in (".csv", ".tsv", ".txt", "", ".jsonl", ".parquet"):
        raise BatchproofError(f"Cannot write {path}: use .csv, .tsv, .jsonl or .parquet.")
    if path.exists() and not path.is_file():
        raise BatchproofError(f"Cannot write {path}: it is not a regular file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(6)}")
    try:
        if suffix == ".parquet":
            _write_parquet(chunks, draft, metadata)
        else:
            opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(draft, "wb") as file:
                _write_text(chunks, file, suffix)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_text(chunks: Iterable[Columns], file: IO[bytes], suffix: str) -> None:
    separator = "\t" if suffix == ".tsv" else ","
    for index, columns in enumerate(chunks):
        if suffix == ".jsonl":
            lists = (c.tolist() if isinstance(c, np.ndarray) else c for c in columns.values())
            rows = [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
            file.write(msgspec.json.Encoder(enc_hook=str).encode_lines(rows))
            continue
        if index == 0:
            file.write(csv_lines([[name] for name in columns], separator))
        file.write(csv_lines(columns.values(), separator))


def _write_parquet(chunks: Iterable[Columns], path: Path, metadata: Mapping[str, str]) -> None:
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
