"""Writing answers to a file that appears whole or not at all."""

import csv
import gzip
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from batchproof.errors import BatchproofError

Columns = dict[str, list[Any]]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?[\d.,]*\d[\d.,]{0,40}([eE][+-]?\d+)?", re.ASCII)


def write_table(chunks: Iterable[Columns], path: Path | None, metadata: Mapping[str, str]) -> None:
    """Write in the format that the path's ending names, or CSV to standard output.

    Only Parquet has a place for `metadata`.
    """
    if path is None:
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as file:
            _write_text(chunks, file, ".csv")
            file.seek(0)
            shutil.copyfileobj(file, sys.stdout)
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
            with opener(draft, "wt", encoding="utf-8", newline="") as file:
                _write_text(chunks, file, suffix)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS):
        return cell if len(cell) < 50 and _NUMBER.fullmatch(cell.strip()) else f"'{cell}"
    return cell


def _write_text(chunks: Iterable[Columns], file: IO[str], suffix: str) -> None:
    # The writer quotes a cell only for the line ending that it uses, so that has both characters.
    writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\r\n")
    for index, columns in enumerate(chunks):
        if suffix == ".jsonl":
            rows = [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
            file.write(msgspec.json.Encoder(enc_hook=str).encode_lines(rows).decode())
            continue
        if index == 0:
            writer.writerow(map(as_text, columns))
        writer.writerows(zip(*(map(as_text, cells) for cells in columns.values()), strict=True))


def _write_parquet(chunks: Iterable[Columns], path: Path, metadata: Mapping[str, str]) -> None:
    import pyarrow
    import pyarrow.parquet

    parts = iter(chunks)
    try:
        first = pyarrow.table(next(parts))
        text = pyarrow.string()
        fields = [f.with_type(text) if f.type == "null" else f for f in first.schema]
        schema = pyarrow.schema(fields, dict(metadata))
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            writer.write_table(first.cast(schema))
            for columns in parts:
                writer.write_table(pyarrow.table(columns).cast(schema))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise BatchproofError(
            f"A kept column mixes types, which Parquet cannot hold ({error}). Write CSV instead."
        ) from error
