"""Naming an imported model's columns, and reading the rows that calibrate it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from batchproof.bundle.manifest import Table, TensorSpec, open_axes
from batchproof.compiler.frontend.column_usage import find_table
from batchproof.errors import BatchproofError, InputError, brief
from batchproof.schema import (
    Schema,
    schema_for,
)
from batchproof.schema.names import match_names
from batchproof.schema.tensor_input import SequenceInput
from batchproof.tables.chunk import Chunk
from batchproof.tables.inputs import holds_arrays, read_first_inputs
from batchproof.tables.readers import read_table
from batchproof.tensors import Tensors, pad, row_lengths

_CALIBRATION_VALUES = 2**26
# Rows of an open length are all padded to the longest of them, and attention costs its square.
_CALIBRATION_PLACES = 2**14
# With no names, rows wider than this are taken for signals, whose single values mean little.
_MOST_UNNAMED = 1024


def name_columns(
    model: onnx.ModelProto,
    specs: Sequence[TensorSpec],
    fixed_batch: int | None,
    names: Sequence[str],
    data: Path | None,
    ignore: Sequence[str],
) -> Table | None:
    """The names are those given, or else the graph's own, or else those in the header of `data`."""
    width = sum(spec.size for spec in specs)
    flat = all(len(spec.shape) < 2 for spec in specs) and width <= _MOST_UNNAMED
    measured = bool(data) and flat and any(np.dtype(spec.dtype).kind == "f" for spec in specs)
    table = find_table(model, specs, fixed_batch, always=measured)
    header = _header(data, schema_for(specs, table), names, ignore) if data else []
    if not names and header and not (table and table.named):
        names = _without(header, ignore)
        if data and len(names) != width:
            raise BatchproofError(_wrong_width(data, names, width))
    if not names:
        return table and replace(table, layout=tuple(header))
    if len(names) != width:
        inputs = ", ".join(f"{spec.size} in {spec.name!r}" for spec in specs[:8])
        raise BatchproofError(
            f"--columns has {len(names)} names, and the model takes {width} values a row: {inputs}."
        )
    if len(set(names)) < width or not all(names):
        raise BatchproofError("Each name in --columns must be there once, and none may be empty.")
    table = table or find_table(model, specs, fixed_batch, always=True)
    assert table
    columns = tuple(replace(c, name=name) for c, name in zip(table.columns, names, strict=True))
    return replace(table, columns=columns, layout=tuple(header), named=True)


def calibration_rows(data: Path, schema: Schema, ignore: Sequence[str] = ()) -> Tensors:
    """The first rows of a file. Those of an open length are padded with zeros."""
    length = schema.length if isinstance(schema, SequenceInput) else None
    count = _CALIBRATION_PLACES // length.longest if length else _CALIBRATION_VALUES // schema.width
    rows = read_first_inputs(data, schema, max(2, count), ignore if length else ())
    try:
        schema.check(rows)
    except InputError as error:
        raise Chunk(data.name, {}).locate(error) from None
    axes = open_axes(schema.inputs)
    return pad(rows, axes, int(row_lengths(rows, axes).max())) if axes else rows


def _header(data: Path, schema: Schema, names: Sequence[str], ignore: Sequence[str]) -> list[str]:
    """The names of a file's columns, unless it has none or holds whole inputs."""
    if holds_arrays(data):
        return []
    chunk = next(read_table(data, names or schema.names or ignore))
    flat = schema.names or schema.reads_by_position(chunk.columns)
    return list(chunk.columns) if chunk.has_header and flat else []


def _without(header: list[str], ignore: Sequence[str]) -> list[str]:
    try:
        ignored = match_names(ignore, header)
    except InputError as error:
        raise BatchproofError(
            f"Cannot ignore {error.column!r}: the data has no such column."
        ) from None
    return [name for name in header if name not in ignored]


def _wrong_width(data: Path, names: Sequence[str], width: int) -> str:
    message = (
        f"{data.name} has {len(names)} columns, from {brief(names[0] if names else '')} to "
        f"{brief(names[-1] if names else '')}, and the model takes {width} values a row."
    )
    if len(names) < width:
        return message
    return (
        f"{message} Leave out a target or an ID with --ignore COLUMN, or list the model's columns "
        "in its own order with --columns a,b,c."
    )
