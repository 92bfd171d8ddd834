"""From an ONNX file, and the files that go with it, to a bundle."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import onnx

from batchproof.bundle import folder
from batchproof.bundle.manifest import Arithmetic, Length
from batchproof.compiler.frontend.calibration import calibration_rows, name_columns
from batchproof.compiler.onnx_file import Shapes, input_specs, read_onnx
from batchproof.compiler.origin import file_input, record_origin, source_inputs
from batchproof.compiler.pipeline import carried, convert
from batchproof.compiler.publish import pack, publish
from batchproof.errors import BatchproofError, InputError
from batchproof.memory import release_memory
from batchproof.schema.codec import Codec
from batchproof.schema.texts import Tokenizer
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
    specs, baked = input_specs(model, shapes or {}, open_length=bool(max_length))
    specs = [spec for spec in specs if spec.size]
    extra = {folder.SOURCE: model.SerializeToString()} if trained else {}
    if max_length and (tokenizer or any(spec.is_open for spec in specs)):
        if columns:
            raise BatchproofError("A model with an open length has no columns for --columns.")
        table, texts = None, None
        if tokenizer:
            extra[folder.TOKENIZER] = _read(tokenizer)
            texts = Tokenizer(extra[folder.TOKENIZER], specs, max_length)
            _check_tokenizer(texts, model, max_length)
            inputs.append(file_input("tokenizer", tokenizer))
        # All that is known of the length before the trials.
        codec = Codec(specs, None, Length(1, max_length, False, (), max_length), texts)
    else:
        table = trained or name_columns(model, specs, baked, columns, calibrate, ignore)
        codec = Codec(specs, table)
    rows = calibration_rows(calibrate, codec, ignore) if calibrate else None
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
    draft = convert(path, rows=rows, table=table, progress=progress, **options)
    named = {"columns": columns, "ignore": ignore}
    origin = record_origin("export", inputs, options | named, before.origin)
    draft.stats = msgspec.structs.replace(draft.stats, origin=origin)
    if rows and table and not trained:
        # Only now, since these rows are behind the columns' statistics and not the norms'.
        draft.stats = msgspec.structs.replace(draft.stats, rows=count_rows(rows))
    progress("Writing")
    large = sum(x.nbytes for x in draft.served.weights.values()) > _WORTH_RELEASING
    if large:
        release_memory()
    packed, notes = pack(draft, extra), draft.notes
    del draft
    if large:
        release_memory()
    return publish(packed, out), notes


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error


def _check_tokenizer(tokenizer: Tokenizer, model: onnx.ModelProto, longest: int) -> None:
    ids = tokenizer.inputs["ids"].name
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
