"""From an ONNX file, and the files that go with it, to a bundle."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec
import onnx

from batchproof.bundle import folder
from batchproof.bundle.manifest import Arithmetic, Length
from batchproof.compiler.frontend.calibration import calibration_rows, name_columns
from batchproof.compiler.onnx_file import Shapes, input_specs, read_onnx
from batchproof.compiler.origin import file_input, record_origin, source_inputs
from batchproof.compiler.pipeline import carried, compile_model
from batchproof.compiler.publish import pack, publish
from batchproof.errors import BatchproofError, InputError
from batchproof.memory import release_memory
from batchproof.schema import (
    schema_for,
)
from batchproof.schema.text_input import TextInput
from batchproof.tensors import count_rows

# The positions that BERT and most of its descendants have.
_TEXT_LENGTH = 512
_WORTH_RELEASING = 2**26


def export_file(
    path: Path,
    out: Path,
    *,
    arithmetic: Arithmetic | None = None,
    calibrate: Path | None = None,
    columns: Sequence[str] = (),
    ignore: Sequence[str] = (),
    shapes: Shapes | None = None,
    run_rows: int | None = None,
    max_length: int | None = None,
    tokenizer: Path | None = None,
    pooling: Literal["mean", "cls"] | None = None,
    normalize: bool = False,
    progress: Callable[[str], object] = str,
) -> tuple[folder.Bundle, list[str]]:
    """Export an ONNX file as the next version under `out`. Also returns notes for the user."""
    folder.check_destination(out)
    progress("Reading")
    model = read_onnx(path)
    inputs = source_inputs(path)
    trained, before = carried(model)
    if trained and (columns or ignore):
        raise BatchproofError("A model that was trained here already has its columns' names.")
    if ignore and not calibrate:
        raise BatchproofError("--ignore names a column of the file that --calibrate gives.")
    max_length = max_length or (_TEXT_LENGTH if tokenizer else None)
    specs, fixed_batch = input_specs(model, shapes or {}, open_length=bool(max_length))
    specs = [spec for spec in specs if spec.size]
    extra = {folder.SOURCE: model.SerializeToString()} if trained else {}
    if max_length and (tokenizer or any(spec.is_open for spec in specs)):
        if columns:
            raise BatchproofError("A model with an open length has no columns for --columns.")
        table = None
        if tokenizer:
            extra[folder.TOKENIZER] = _read(tokenizer)
            inputs.append(file_input("tokenizer", tokenizer))
        length = Length(
            1, max_length, False, (), max_length
        )  # All that is known before the trials.
        schema = schema_for(specs, None, length, extra.get(folder.TOKENIZER))
        if isinstance(schema, TextInput):
            _check_tokenizer(schema, model, max_length)
    else:
        table = trained or name_columns(model, specs, fixed_batch, columns, calibrate, ignore)
        schema = schema_for(specs, table)
    rows = calibration_rows(calibrate, schema, ignore) if calibrate else None
    if calibrate and rows:
        inputs.append(file_input("calibration", calibrate, count_rows(rows)))
    options = {
        "arithmetic": arithmetic,
        "shapes": shapes,
        "run_rows": run_rows,
        "max_length": max_length,
        "pooling": pooling,
        "normalize": normalize,
    }
    del model  # Its weights would be one copy more.
    compiled = compile_model(path, rows=rows, table=table, progress=progress, **options)
    named = {"columns": columns, "ignore": ignore}
    origin = record_origin("export", inputs, options | named, before.origin)
    # Only now, since calibration's rows are behind the columns' statistics and not the norms'.
    count = count_rows(rows) if rows and table and not trained else compiled.stats.rows
    stats = msgspec.structs.replace(compiled.stats, origin=origin, rows=count)
    progress("Writing")
    large = sum(x.nbytes for x in compiled.lowered.graph.weights.values()) > _WORTH_RELEASING
    if large:
        release_memory()
    packed, notes = pack(replace(compiled, stats=stats), extra), compiled.notes
    del compiled
    if large:
        release_memory()
    return publish(packed, out), notes


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error


def _check_tokenizer(tokenizer: TextInput, model: onnx.ModelProto, longest: int) -> None:
    ids = tokenizer.roles["ids"].name
    try:
        (tokens,) = tokenizer.encode_rows(["A text, to try: \N{SNOWMAN}"])[ids]
        (bare,) = tokenizer.encode_rows([""])[ids]
    except InputError as error:
        raise BatchproofError(f"Cannot use the tokenizer. {error.problem}") from None
    if len(tokens) > longest or len(bare) >= longest:
        raise BatchproofError(f"--max-length {longest} leaves no room beside the special tokens.")
    tables = {n.input[0] for n in model.graph.node if n.op_type == "Gather" and ids in n.input[1:]}
    for table in model.graph.initializer:
        if table.name in tables and len(table.dims) == 2 and table.dims[0] <= tokenizer.largest_id:
            raise BatchproofError(
                f"The tokenizer has ids up to {tokenizer.largest_id}, and the model knows "
                f"{table.dims[0]} tokens. Give the tokenizer.json that came with the model."
            )
