"""A Parquet file, or a folder of them whose subfolders are named `column=value`."""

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
_CHUNK_CELLS, _CHUNK_ROWS = 1 << 20, 1 << 15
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
        stored = [pa.schema((f.name, _cell_type(f.type)) for f in schema) for schema in schemas]
        schema = pa.unify_schemas(stored, promote_options="permissive")
        # As text, since a folder declares no type and a code may have leading zeros.
        types = {name: pa.string() for partition in partitions for name in partition}
        types = {f.name: f.type for f in schema} | {
            name: kind for name, kind in types.items() if name not in schema.names
        }
        declared = {f.name: kind for s in schemas for f in s if (kind := _declared(f.type))}
        index = [name for name in _index_columns(schemas[0]) if isinstance(name, str)]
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
    # Spark and Dask leave marks and checksums beside the data, under such names.
    files = [
        file
        for file in path.rglob("*")
        if file.is_file()
        and not any(re.fullmatch(r"[._][^=]*", part) for part in file.relative_to(path).parts)
    ]
    other = next((file for file in sorted(files) if not _is_parquet(file)), None)
    if other or not files:
        found = f"{other.relative_to(path)} is not one" if other else "it has none"
        raise BatchproofError(f"{path} is a folder, so it must hold only Parquet files: {found}.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def _is_parquet(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(4) == b"PAR1"


def _partition(file: Path) -> dict[str, str | None]:
    pairs = (map(unquote, part.split("=", 1)) for part in file.parent.parts if "=" in part)
    return {name: None if value == _NO_PARTITION else value for name, value in pairs}


def _index_columns(schema: Any) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", ()))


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
