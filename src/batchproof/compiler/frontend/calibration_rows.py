"""Naming an imported model's columns, and reading the rows that calibrate it."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from batchproof.bundle.manifest import Table, TensorSpec, open_axes
from batchproof.compiler.frontend.column_usage import find_table
from batchproof.compiler.frontend.imported import RawColumns
from batchproof.errors import BatchproofError, InputError, brief
from batchproof.schema import (
    Schema,
    TableInput,
    schema_for,
)
from batchproof.schema.cells import cells_of
from batchproof.schema.image_input import IMAGE, ImageInput, image_rows
from batchproof.schema.names import match_names
from batchproof.schema.tensor_input import SequenceInput
from batchproof.schema.text_input import TextInput
from batchproof.schema.values import Cells, Notation, to_numbers
from batchproof.tables.chunk import Chunk, concatenate
from batchproof.tables.image_files import image_files
from batchproof.tables.inputs import read_inputs
from batchproof.tables.readers import holds_arrays, read_table, record_columns
from batchproof.tensors import Array, Tensors, count_rows, join, pad, row_lengths, take

LOST_CATEGORIES = (
    "An ONNX file keeps only the codes of its categories. Export the model's own file, such as "
    "LightGBM's .txt or XGBoost's .json, which has their real values."
)

_CALIBRATION_VALUES = 2**26
# Rows of an open length are all padded to the longest of them, and attention costs its square.
_CALIBRATION_PLACES = 2**14
# Each is run in the model's own library too.
_CALIBRATION_IMAGES = 64
# With no names, rows wider than this are taken for signals, whose single values mean little.
_MOST_UNNAMED = 1024


def without_columns(data: Any, names: Sequence[str]) -> Any:
    """A DataFrame without those that the user set aside. Any other data is left as it is."""
    if not (names and hasattr(data, "columns")):
        return data
    return data[_without(list(data.columns), names)]


def name_columns(
    model: onnx.ModelProto,
    specs: Sequence[TensorSpec],
    fixed_batch: int | None,
    names: Sequence[str],
    data: Any,
    ignore: Sequence[str],
    known: Table | None = None,
) -> Table | None:
    """The names are those given, or the model's own, or else those in the header of `data`."""
    width = sum(spec.size for spec in specs)
    flat = all(len(spec.shape) < 2 for spec in specs) and width <= _MOST_UNNAMED
    measured = data is not None and flat and any(np.dtype(spec.dtype).kind == "f" for spec in specs)
    table = known or find_table(model, specs, fixed_batch, always=measured)
    header = _header(data, schema_for(specs, table), names, ignore) if data is not None else []
    kept = header and _without(header, ignore)
    if not names and header and not (table and table.named):
        names = kept
        if len(names) != width:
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


@dataclass(frozen=True)
class Calibration:
    """The first of the user's rows."""

    inputs: Tensors  # checked; ragged if their length is open
    raw: RawColumns  # the model's columns, as its own library would be given them
    expected: RawColumns

    def rectangular(self, specs: Sequence[TensorSpec]) -> Tensors:
        axes = open_axes(specs)
        return (
            pad(self.inputs, axes, int(row_lengths(self.inputs, axes).max()))
            if axes
            else self.inputs
        )


def read_calibration(
    data: Any, schema: Schema, ignore: Sequence[str], expected: Sequence[str]
) -> Calibration:
    """`data` is a path, or whatever `Model.predict` takes."""
    if isinstance(schema, ImageInput):
        return _from_images(data, schema)
    length = schema.length if isinstance(schema, SequenceInput) else None
    count = _CALIBRATION_PLACES // length.longest if length else _CALIBRATION_VALUES // schema.width
    aside = [*(ignore if length or not isinstance(data, Path) else ()), *expected]
    if isinstance(data, Path):
        chunk, inputs = _from_file(
            data, schema, max(2, count), aside, whole=bool(length or expected)
        )
        given: dict[Any, Any] = chunk.columns
    else:
        chunk, given = Chunk("the rows to calibrate with", {}), _as_columns(data)
        given = {name: cells[: max(2, count)] for name, cells in given.items()}
    try:
        kept = match_names(aside, given)
        own = {name: cells for name, cells in given.items() if name not in kept}
        if not isinstance(data, Path):
            rows = (
                own or (np.asarray(data) if hasattr(data, "shape") else list(data))[: max(2, count)]
            )
            with warnings.catch_warnings(action="ignore"):  # Export says so itself.
                inputs = schema.encode(rows)
            own = own or _texts_by_column(rows)
        inputs = schema.check(inputs)
        answers = {
            name: _numbers_or_labels(given[name]) for name in kept[len(kept) - len(expected) :]
        }
    except InputError as error:
        raise chunk.locate(error) from None
    if not count_rows(inputs):
        raise BatchproofError("There are no rows to calibrate with.")
    return Calibration(
        inputs, _raw(schema, inputs, {} if isinstance(data, Path) and not length else own), answers
    )


def _from_images(data: Any, schema: ImageInput) -> Calibration:
    """Some images from all through a folder or a list, since either may be sorted by class."""
    rows = image_files(data)[0] if isinstance(data, Path) else image_rows(data)
    if not rows:
        raise BatchproofError("There are no images to calibrate with.")
    rows = rows[:: math.ceil(len(rows) / _CALIBRATION_IMAGES)]
    return Calibration(schema.encode_rows(rows), {IMAGE: rows}, {})


def _from_file(
    data: Path, schema: Schema, count: int, aside: Sequence[str], *, whole: bool
) -> tuple[Chunk, Tensors]:
    """With `whole`, the chunk has the cells of all the rows."""
    chunks, parts = [], []
    try:
        for chunk, inputs in read_inputs(data, schema, aside):
            chunks.append(chunk if whole else dataclasses.replace(chunk, columns={}))
            parts.append(inputs)
            if chunk.start + count_rows(inputs) >= count:
                break
    except BatchproofError as error:
        columns = schema.table.columns if isinstance(schema, TableInput) else ()
        if any(column.whole and repr(column.name) in str(error) for column in columns):
            raise BatchproofError(f"{error} {LOST_CATEGORIES}") from None
        raise
    return concatenate(chunks).rows(0, count), take(join(parts), slice(count))


def _as_columns(data: Any) -> dict[Any, Any]:
    """Rows in memory by column, if they have names."""
    if hasattr(data, "columns"):
        return {name: np.asarray(data[name]) for name in data.columns}
    if isinstance(data, Mapping):
        return {name: np.asarray(x) if hasattr(x, "shape") else x for name, x in data.items()}
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        return record_columns(data, data[0])
    if not hasattr(data, "__iter__"):
        raise BatchproofError(f"Expected a path or rows to calibrate with, not {brief(data)}.")
    return {}


def _texts_by_column(rows: Any) -> dict[Any, Any]:
    parts = (
        [[row] if isinstance(row, str) else row for row in rows] if isinstance(rows, list) else []
    )
    return (
        dict(enumerate(zip(*parts, strict=False))) if parts and isinstance(parts[0][0], str) else {}
    )


def _raw(schema: Schema, inputs: Tensors, own: Mapping[Any, Any]) -> RawColumns:
    """The user's own cells where they are in hand, so that our reading of them is judged too."""
    if isinstance(schema, TextInput):
        return own
    if not isinstance(schema, TableInput):
        return inputs
    marked = schema.table.missing is not None  # The library may not know the user's markers.
    whole_inputs = schema.has_every_input(own) and len(schema.inputs) < schema.width
    if schema.names and own and not (marked or whole_inputs):
        return dict(
            zip(schema.names, (own[key] for key in match_names(schema.names, own)), strict=True)
        )
    values = (schema.columns.values(inputs, index) for index in range(schema.width))
    raw: dict[str, Any] = {}
    for column, x in zip(schema.table.columns, values, strict=True):
        if column.kind == "text":
            raw[column.name] = [text or None for text in cells_of(column, x)]
        else:
            raw[column.name] = cells_of(column, x) if column.kind == "category" else x
    return raw


def _numbers_or_labels(cells: Cells) -> Array:
    try:
        return to_numbers(cells, Notation(".", ","), "float64")
    except InputError:
        return np.array([str(cell) for cell in cells], object)


def _header(data: Any, schema: Schema, names: Sequence[str], ignore: Sequence[str]) -> list[str]:
    """The names of the data's columns, unless it has none or holds whole inputs."""
    if not isinstance(data, Path):
        columns = _as_columns(data)
        named = all(isinstance(name, str) for name in columns)
    elif holds_arrays(data):
        return []
    else:
        chunk = next(read_table(data, names or schema.names or ignore))
        columns, named = chunk.columns, chunk.has_header
    return list(columns) if named and (schema.names or schema.reads_by_position(columns)) else []


def _without(header: list[str], ignore: Sequence[str]) -> list[str]:
    try:
        ignored = match_names(ignore, header)
    except InputError as error:
        raise BatchproofError(
            f"Cannot ignore {error.column!r}: the data has no such column."
        ) from None
    return [name for name in header if name not in ignored]


def _wrong_width(data: Any, names: Sequence[str], width: int) -> str:
    source = data.name if isinstance(data, Path) else "The data"
    message = (
        f"{source} has {len(names)} columns, from {brief(names[0] if names else '')} to "
        f"{brief(names[-1] if names else '')}, and the model takes {width} values a row."
    )
    if len(names) < width:
        return message
    return (
        f"{message} Leave out a target or an ID with --ignore COLUMN, or list the model's columns "
        "in its own order with --columns a,b,c."
    )
