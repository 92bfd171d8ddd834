"""A file's rows as a model's input tensors."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.columns.table_codec import TableCodec, match_names
from batchproof.columns.tensor_codec import TensorCodec, to_tensor
from batchproof.errors import BatchproofError, InputError
from batchproof.tables.chunk import Chunk
from batchproof.tables.readers import read_arrays, read_table
from batchproof.tensors import Tensors, count_rows, join, take


def read_inputs(
    path: Path, table: Table | None, specs: Sequence[TensorSpec], keep: Collection[str] = ()
) -> Iterator[tuple[Chunk, Tensors]]:
    """Each chunk of a file with its tensors. An imported model does not read `keep`'s columns."""
    if table is None and path.suffix.lower() in (".npy", ".npz") and not keep:
        yield _read_tensors(path, specs)
        return
    codec = TableCodec(table) if table else TensorCodec(specs)
    names = [column.name for column in table.columns] if table else []
    for chunk in read_table(path, names or keep):
        if table and (not chunk.has_header or path.suffix.lower() == ".npy"):
            chunk = name_by_position(chunk, table)
        try:
            kept = match_names(list(keep), chunk.columns)
            columns = {n: cells for n, cells in chunk.columns.items() if table or n not in kept}
            inputs = codec.encode_columns(columns, chunk.notation(names or columns))
        except InputError as error:
            raise chunk.locate(error) from None
        yield chunk, inputs


def read_first_inputs(
    path: Path, table: Table | None, specs: Sequence[TensorSpec], limit: int
) -> Tensors:
    """Up to `limit` rows from the top of a file."""
    parts = []
    for chunk, inputs in read_inputs(path, table, specs):
        parts.append(inputs)
        if chunk.start + count_rows(inputs) >= limit:
            break
    return take(join(parts), slice(limit))


def name_by_position(chunk: Chunk, table: Table) -> Chunk:
    """Name the columns of a file with no header, by the layout that has as many."""
    layouts = [
        table.layout,
        [name for name in table.layout if name != table.target],
        [column.name for column in table.columns],
    ]
    for names in layouts:
        if len(names) == len(chunk.columns):
            return replace(chunk, columns=dict(zip(names, chunk.columns.values(), strict=True)))
    raise BatchproofError(
        f"{chunk.source} has no header and {len(chunk.columns)} columns, while the model was "
        f"trained on a file of {len(table.layout)}, target included. Add a header."
    )


def _read_tensors(path: Path, specs: Sequence[TensorSpec]) -> tuple[Chunk, Tensors]:
    arrays, chunk = read_arrays(path), Chunk(path.name, {})
    if len(arrays) == len(specs) == 1:
        arrays = {specs[0].name: next(iter(arrays.values()))}
    try:
        keys = match_names([spec.name for spec in specs], arrays)
        inputs = {s.name: to_tensor(arrays[key], s) for s, key in zip(specs, keys, strict=True)}
    except InputError as error:
        raise chunk.locate(error) from None
    if {len(array) for array in inputs.values()} != {count_rows(inputs) or None}:
        raise BatchproofError(
            f"The arrays in {path} must have the same number of rows, at least 1."
        )
    return chunk, inputs
