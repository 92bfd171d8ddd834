"""What is settled before a model is compiled: its options, its columns or tokenizer, its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import onnx

from batchproof.bundle import folder
from batchproof.bundle.decision import Decision
from batchproof.bundle.manifest import Length, Table, TensorSpec, Text
from batchproof.bundle.stats import Input, Origin
from batchproof.compiler.frontend.calibration_rows import (
    Calibration,
    name_columns,
    read_calibration,
)
from batchproof.compiler.frontend.classes import classes_in, decide
from batchproof.compiler.frontend.column_checks import check_markers, check_order, landmarks_in
from batchproof.compiler.frontend.imported import Imported, Library
from batchproof.compiler.onnx_file import input_specs, read_onnx
from batchproof.compiler.origin import file_input, record_origin, source_inputs
from batchproof.compiler.pipeline import carried
from batchproof.compiler.reason_basis import Reference, read_reference
from batchproof.errors import BatchproofError, InputError
from batchproof.options.exporting import ExportOptions
from batchproof.schema import (
    Schema,
    TableInput,
    schema_for,
)
from batchproof.schema.text_input import TextInput
from batchproof.tensors import Tensors, count_rows

# The positions that BERT and most of its descendants have.
_TEXT_LENGTH = 512
_FOR_TENSORS = (
    "shapes",
    "max_length",
    "tokenizer",
    "pooling",
    "normalize",
    "prompts",
    "dimensions",
)


@dataclass(frozen=True)
class Intake:
    """What is known of a model before it is compiled."""

    options: dict[str, Any]  # for `compile_model`
    schema: Schema
    calibration: Calibration | None
    reference: Reference | None
    decision: Decision
    library: Library | None  # to compare with
    files: dict[str, bytes]  # that go into the bundle as they are
    origin: Origin
    notes: list[str]


def take_in(imported: Imported, options: ExportOptions) -> Intake:
    file = imported.file
    model = read_onnx(file) if isinstance(file, Path) else file
    inputs = [*imported.inputs] or source_inputs(Path(str(file)))
    trained, earlier_stats = carried(model)
    files, notes = {}, [*imported.notes]
    if trained:
        _refuse_for_trained(trained, options)
        files[folder.SOURCE] = model.SerializeToString()
    elif imported.table:
        _refuse_for_table(imported, options)

    tokenizer = imported.tokenizer
    if options.tokenizer:
        tokenizer = _read(Path(options.tokenizer))
        inputs.append(file_input("tokenizer", Path(options.tokenizer)))
    if tokenizer is not None:
        files[folder.TOKENIZER] = tokenizer
    if not tokenizer and (options.prompts or options.dimensions):
        raise BatchproofError("--prompt and --dimensions are for a model with a --tokenizer.")
    if imported.classes or imported.text.pairs:
        options.refuse(["dimensions"], "the model gives scores, and no embedding")
    longest = options.max_length or imported.options.get("max_length")
    if tokenizer and not longest:
        longest = _TEXT_LENGTH
    schema = _schema(model, imported, options, trained, tokenizer, longest)

    real = rows = reference = None
    if options.calibrate is not None:
        real = read_calibration(options.calibrate, schema, options.ignore, options.expected)
        if isinstance(schema, TableInput) and not trained:
            _check_rows(schema, real, model, imported, options)
        rows = real.rectangular(schema.inputs)
        inputs.append(_calibration_input(options.calibrate, rows, are_images=bool(imported.image)))
    if options.reference is not None:
        reference = read_reference(options.reference, schema)
        inputs.append(reference.source)
        notes += reference.notes
    if trained:
        decision = Decision.of_trained(trained)
    else:
        decision = decide(imported.classes or classes_in(model), imported.cutoff, options)

    recorded = options.recorded() | {"max_length": longest}
    origin = record_origin("export", inputs, recorded, earlier_stats.origin)
    if imported.image:
        origin.libraries["pillow"] = version("pillow")
    for_compiler = {
        "arithmetic": options.arithmetic,
        "precision": options.precision,
        "shapes": options.shapes,
        "run_rows": options.run_rows,
        **imported.options,
        **options.head(),
        "max_length": longest,
        "rows": rows,
        "table": schema.table if isinstance(schema, TableInput) else None,
        "without_labels": options.cutoff is not None,
    }
    library = _comparable_library(imported, options)
    return Intake(for_compiler, schema, real, reference, decision, library, files, origin, notes)


def _schema(
    model: onnx.ModelProto,
    imported: Imported,
    options: ExportOptions,
    trained: Table | None,
    tokenizer: bytes | None,
    longest: int | None,
) -> Schema:
    specs, fixed_batch = input_specs(model, options.shapes or {}, open_length=bool(longest))
    specs = [spec for spec in specs if spec.size]
    if imported.image:
        return schema_for(specs, image=imported.image)
    if longest and (tokenizer or any(spec.is_open for spec in specs)):
        options.refuse(["columns", "missing"], "a model with an open length has no columns")
        length = Length(1, longest, False, (), longest)  # All that is known before the trials.
        schema = schema_for(specs, None, length, tokenizer, text=_text(imported, options))
        if isinstance(schema, TextInput):
            _check_tokenizer(schema, model, longest)
        return schema
    options.refuse(["max_length"], "no input has an open size")
    return schema_for(specs, trained or _table(model, specs, fixed_batch, imported, options))


def _calibration_input(given: object, rows: Tensors, *, are_images: bool) -> Input:
    """A file is recorded by its own hash, and other rows by that of their tensors."""
    if isinstance(given, Path) and not are_images:
        return file_input("calibration", given, count_rows(rows))
    digest = folder.sha256(b"".join(x.tobytes() for x in rows.values()))
    name = "the pixels of some images" if are_images else None
    return Input("calibration", name, digest, count_rows(rows))


def _comparable_library(imported: Imported, options: ExportOptions) -> Library | None:
    """None if the user asked for another model than the library's."""
    other_head = any(imported.options.get(key) != x for key, x in options.head().items())
    if imported.library is None or options.tokenizer or other_head:
        return None
    if options.threshold is not None:  # Its scores still hold, but it decides otherwise.
        return replace(imported.library, labels=None)
    return imported.library


def _refuse_for_trained(table: Table, options: ExportOptions) -> None:
    if options.cutoff is not None or (table.threshold and options.threshold):
        options.refuse(["threshold"], "a trained model's cutoff is set by `train --threshold`")
    options.refuse(
        ["columns", "ignore", "missing", "classes", "positive", *_FOR_TENSORS],
        "a model that was trained here already has its columns and classes",
    )


def _refuse_for_table(imported: Imported, options: ExportOptions) -> None:
    assert imported.table
    options.refuse(_FOR_TENSORS, "the model takes a table")
    if imported.table.named and options.columns != [c.name for c in imported.table.columns]:
        options.refuse(["columns"], "the model already has its columns' names")


def _table(
    model: onnx.ModelProto,
    specs: Sequence[TensorSpec],
    fixed_batch: int | None,
    imported: Imported,
    options: ExportOptions,
) -> Table | None:
    names, aside = options.columns, [*options.ignore, *options.expected]
    table = name_columns(model, specs, fixed_batch, names, options.calibrate, aside, imported.table)
    if options.missing is None:
        return table
    if table is None:
        raise BatchproofError("--missing is for columns. Name them with --columns or --calibrate.")
    markers = tuple(options.missing)
    columns = tuple(msgspec.structs.replace(c, markers=markers) for c in table.columns)
    return msgspec.structs.replace(table, columns=columns, missing=markers)


def _check_rows(
    schema: TableInput,
    real: Calibration,
    model: onnx.ModelProto,
    imported: Imported,
    options: ExportOptions,
) -> None:
    table, features = schema.table, schema.columns.features(real.inputs)
    if imported.forgets_missing and options.missing is None:
        check_markers(table, features)
    has_own_names = imported.table.named if imported.table else len(schema.inputs) > 1
    if table.named and not (has_own_names or options.columns):
        check_order(table, features, imported.landmarks or landmarks_in(model, schema.width))


def _text(imported: Imported, options: ExportOptions) -> Text:
    own = imported.text
    cut = imported.options.get("keep_dimensions")
    return msgspec.structs.replace(
        own,
        prompts={**own.prompts, **options.prompts},
        dimensions=tuple(sorted(options.dimensions or own.dimensions)),
        normalized=bool(options.normalize or imported.options.get("normalize")) and not cut,
    )


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error


def _check_tokenizer(tokenizer: TextInput, model: onnx.ModelProto, longest: int) -> None:
    ids = tokenizer.roles["ids"].name
    copies = 2 if tokenizer.text.pairs else 1
    texts = [["A text: \N{SNOWMAN}"] * copies, [""] * copies]
    try:
        tokens, bare = tokenizer.encode_rows(texts)[ids]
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
