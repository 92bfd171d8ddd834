"""A Parquet file, or a folder of them whose subfolders are named `column=value`.

`pyarrow.dataset` would need the same code around it. Left to itself it takes the columns of the
first file only, reads the folder `zip=02860` as 2860, and puts part 10 before part 2.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from batchproof.errors import BatchproofError, first_line
from batchproof.schema.values import Cells
from batchproof.tables.arrow import ArrowCells
from batchproof.tables.chunk import Chunk, Declared

# A cell takes less room in Arrow than as a Python object, so these chunks can be larger.
_CHUNK_CELLS = 1 << 20
_CHUNK_ROWS = 1 << 15
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read_parquet(path: Path) -> Iterator[Chunk]:
    """A column that only some files have is missing in the rows of the others."""
    files = parquet_files(path)
    try:
        schemas = [pq.read_schema(file) for file in files]
        partitions = [_partition(file.relative_to(path)) for file in files]
        types, declared = _column_types(schemas, partitions), _declared_types(schemas)
        index = _index_columns(schemas[0])
        start, rows = 0, min(_CHUNK_ROWS, 1 + _CHUNK_CELLS // max(1, len(types)))
        for file, partition in zip(files, partitions, strict=True):
            with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as reader:
                for batch in reader.iter_batches(rows):
                    columns = {
                        name: _cells(_column(batch, name, partition).cast(kind, safe=False))
                        for name, kind in types.items()
                    }
                    yield Chunk(path.name, columns, start, declared=declared, index=index)
                    start += len(batch)
    except (pa.ArrowException, KeyError) as error:
        raise ValueError(first_line(error)) from error


def parquet_files(path: Path) -> list[Path]:
    """In the order of their rows: part 2 comes before part 10."""
    if not path.is_dir():
        return [path]
    files = [file for file in sorted(path.rglob("*")) if _is_data(file, path)]
    others = [file for file in files if not _is_parquet(file)]
    if others or not files:
        found = f"{others[0].relative_to(path)} is not one" if others else "it has none"
        raise BatchproofError(f"{path} is a folder, so it must hold only Parquet files: {found}.")
    return sorted(files, key=_natural_order)


def _is_data(file: Path, folder: Path) -> bool:
    """Spark and Dask leave marks and checksums beside the data, such as `_SUCCESS` and `.x.crc`."""
    parts = file.relative_to(folder).parts
    return file.is_file() and not any(part[0] in "._" and "=" not in part for part in parts)


def _natural_order(file: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file))


def _is_parquet(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(4) == b"PAR1"


def _partition(file: Path) -> dict[str, str | None]:
    """The columns that a file's folders name, and their values."""
    values = {}
    for folder in file.parent.parts:
        if "=" in folder:
            name, value = map(unquote, folder.split("=", 1))
            values[name] = None if value == _NO_PARTITION else value
    return values


def _column_types(schemas: list[Any], partitions: list[dict[str, str | None]]) -> dict[str, Any]:
    """For each column, a type that holds its cells in every file."""
    stored = [pa.schema((f.name, _cell_type(f.type)) for f in schema) for schema in schemas]
    types = {f.name: f.type for f in pa.unify_schemas(stored, promote_options="permissive")}
    for partition in partitions:
        for name in partition:
            # As text, since a folder declares no type and a code may have leading zeros.
            types.setdefault(name, pa.string())
    return types


def _declared_types(schemas: list[Any]) -> dict[str, Declared]:
    declared = {}
    for schema in schemas:
        for field in schema:
            if kind := _declared(field.type):
                declared[field.name] = kind
    return declared


def _index_columns(schema: Any) -> list[str]:
    """pandas describes a plain range of row numbers with a dict, and stores no column for it."""
    indexes = (schema.pandas_metadata or {}).get("index_columns", ())
    return [index for index in indexes if isinstance(index, str)]


def _column(batch: Any, name: str, partition: dict[str, str | None]) -> Any:
    if name in batch.schema.names:
        return batch[name]
    return pa.repeat(partition.get(name), len(batch))


def _cell_type(kind: Any) -> Any:
    """One type for all the ways to store the same cells."""
    if pa.types.is_dictionary(kind):
        return _cell_type(kind.value_type)
    if kind in _BYTES or pa.types.is_fixed_size_binary(kind):
        return pa.binary()
    return pa.string() if kind in _TEXT else kind


def _cells(array: Any) -> Cells:
    if isinstance(array.type, _LISTS):  # Each cell may be all of one input's row.
        return list(array.to_pylist())
    if array.type == pa.binary():
        with suppress(pa.ArrowInvalid):
            return ArrowCells(array.cast(pa.string()))
        # Bytes that are not UTF-8, such as a hash, stay distinct as escapes.
        texts = [c if c is None else c.decode(errors="backslashreplace") for c in array.to_pylist()]
        array = pa.array(texts, pa.string())
    return ArrowCells(array)


def _declared(kind: Any) -> Declared | None:
    if pa.types.is_dictionary(kind):
        return "category"
    if pa.types.is_boolean(kind):
        return "boolean"
    if pa.types.is_temporal(kind):
        return "timestamp"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    return "text" if _cell_type(kind) in (pa.string(), pa.binary()) else None
