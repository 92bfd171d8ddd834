"""A file's rows as a model's input tensors."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from batchproof.bundle.manifest import Table
from batchproof.errors import BatchproofError
from batchproof.schema import (
    ImageInput,
    ImportedTableInput,
    Schema,
    SequenceInput,
    TableInput,
    TensorInput,
)
from batchproof.schema.names import BY_POSITION, match_names
from batchproof.schema.text_input import Tokens
from batchproof.schema.values import name_key
from batchproof.tables.chunk import Chunk
from batchproof.tables.image_files import read_images
from batchproof.tables.readers import holds_arrays, read_arrays, read_table
from batchproof.tensors import Tensors, count_rows, join, take

# Rows of an open length in a chunk. Each may have an answer of thousands of values.
_OPEN_ROWS = 256


def read_inputs(
    path: Path, schema: Schema, keep: Collection[str] = (), *, encoding: str | None = None
) -> Iterator[tuple[Chunk, Tensors]]:
    """Each chunk of a file with its tensors. A model with no names does not read `keep`."""
    if isinstance(schema, ImageInput):
        yield from read_images(path, schema)
        return
    if isinstance(schema, SequenceInput):
        yield from _read_sequences(path, schema, keep, encoding)
        return
    if isinstance(schema, TensorInput | ImportedTableInput) and holds_arrays(path) and not keep:
        whole = _read_tensors(path, schema)
        if whole:
            yield whole
            return
    table = schema.as_table if isinstance(schema, TensorInput) else schema
    assert isinstance(table, TableInput)
    yield from _read_columns(path, table, keep, encoding)


def _read_columns(
    path: Path, schema: TableInput, keep: Collection[str], encoding: str | None
) -> Iterator[tuple[Chunk, Tensors]]:
    """A flat file. The model finds its columns by name or, if it has no names, by position."""
    names = schema.names
    for chunk in read_table(path, names or keep, encoding=encoding, to_score=True):
        if names and (not chunk.has_header or path.suffix.lower() == ".npy"):
            chunk = name_by_position(chunk, schema.table)
        # By name an index is never read. By position it would pass for a value.
        if not names and len(chunk.columns) - len(keep) != schema.width:
            chunk = _without_index(chunk, keep)
        with chunk.locating_errors():
            kept = match_names(list(keep), chunk.columns)
            if names:
                columns = chunk.columns
                notation = chunk.notation(c.name for c in schema.table.columns if c.kind != "text")
            else:
                columns = {name: cells for name, cells in chunk.columns.items() if name not in kept}
                notation = chunk.notation(columns)
            inputs = schema.encode_columns(columns, notation, trimmed=chunk.trimmed)
        if chunk.has_header and not holds_arrays(path) and schema.reads_by_position(columns):
            own_names = dict(zip(schema.columns.names, columns, strict=True))
            chunk = replace(chunk, notices=[*chunk.notices, BY_POSITION], own_names=own_names)
        yield chunk, inputs


def read_first_inputs(
    path: Path, schema: Schema, limit: int, keep: Collection[str] = ()
) -> Tensors:
    """Up to `limit` rows from the top of a file."""
    parts = []
    for chunk, inputs in read_inputs(path, schema, keep):
        parts.append(inputs)
        if chunk.start + count_rows(inputs) >= limit:
            break
    return take(join(parts), slice(limit))


def name_by_position(chunk: Chunk, table: Table) -> Chunk:
    """Name the columns of a file with no header, by the layout that has as many."""
    own = [column.name for column in table.columns]
    if table.imported:  # Its own order is the one that it had before it was given names.
        layouts = [own, list(table.layout)]
        expected = f"takes {len(own)}"
    else:
        layouts = [list(table.layout), [n for n in table.layout if n != table.target], own]
        expected = f"was trained on a file of {len(table.layout)}, target included"
    for names in layouts:
        if len(names) == len(chunk.columns):
            return replace(chunk, columns=dict(zip(names, chunk.columns.values(), strict=True)))
    raise BatchproofError(
        f"{chunk.source} has no header and {len(chunk.columns)} columns, while the model "
        f"{expected}. Add a header."
    )


def _read_sequences(
    path: Path, schema: Schema, keep: Collection[str], encoding: str | None
) -> Iterator[tuple[Chunk, Tensors]]:
    """A file with a text, or all of one input's row, in each cell."""
    if holds_arrays(path):
        arrays = read_arrays(path)
        _check_counts(path, arrays)
        chunks = iter([Chunk(path.name, dict(arrays))])
    else:
        chunks = read_table(path, verbatim=True, encoding=encoding)
    for chunk in (part for whole in chunks for part in whole.split(_OPEN_ROWS)):
        if len(chunk.columns) > 1:
            chunk = _without_index(chunk, keep)
        with chunk.locating_errors():
            kept = match_names(list(keep), chunk.columns)
            # A file's only column, or one named after an input, is read even if it is kept.
            unread = set(kept) - {spec.name for spec in schema.inputs}
            if len(chunk.columns) == 1:
                unread = set()
            columns = {name: cells for name, cells in chunk.columns.items() if name not in unread}
            inputs = schema.encode_columns(columns)
        # An ID that was not kept would pass for half of a pair, so say what was read.
        if isinstance(inputs, Tokens) and len(chunk.columns) > 1:
            kind = "pairs of texts" if len(columns) > 1 else "texts"
            read = f"Read {kind} from {' and '.join(map(repr, columns))}."
            chunk = replace(chunk, notices=[*chunk.notices, read])
        yield chunk, inputs


def _without_index(chunk: Chunk, keep: Collection[str]) -> Chunk:
    index = chunk.index_notices(keep)
    columns = {name: cells for name, cells in chunk.columns.items() if name not in index}
    return replace(chunk, columns=columns, notices=[*chunk.notices, *index.values()])


def _check_counts(path: Path, arrays: Tensors) -> None:
    counts = {len(array) if array.ndim else 0 for array in arrays.values()}
    if len(counts) != 1 or 0 in counts:
        raise BatchproofError(
            f"The arrays in {path} must have the same number of rows, at least 1."
        )


def _read_tensors(path: Path, schema: Schema) -> tuple[Chunk, Tensors] | None:
    """A file that has an array for each input. Any other is a table."""
    arrays, chunk, specs = read_arrays(path), Chunk(path.name, {}), schema.inputs
    if len(arrays) == len(specs) == 1:
        arrays = {specs[0].name: next(iter(arrays.values()))}
    # Vectors, where an input needs more than one value a row, may be the columns of a table.
    wide = {name_key(name) for name, array in arrays.items() if array.ndim != 1}
    lacks_an_input = any(spec.shape and name_key(spec.name) not in wide for spec in specs)
    one_array_for_several = len(arrays) == 1 and len(specs) > 1
    if lacks_an_input and (one_array_for_several or schema.names):
        return None
    with chunk.locating_errors():
        keys = match_names([spec.name for spec in specs], arrays)
        inputs = {
            spec.name: schema.encode_tensor(arrays[key], spec)
            for spec, key in zip(specs, keys, strict=True)
        }
    _check_counts(path, inputs)
    return chunk, inputs
