"""The whole way from an ONNX model to the graph that is served, as a list of passes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import onnx

from batchproof.bundle.manifest import TABLE_KEY, Table
from batchproof.bundle.stats import STATS_KEY, Stats
from batchproof.compiler.analysis.open_length import find_lengths, try_padding
from batchproof.compiler.analysis.row_checks import guard_integers
from batchproof.compiler.analysis.row_mixing import (
    confirm_by_trial,
    refuse_lost_rows,
    refuse_mixing,
)
from batchproof.compiler.analysis.sample_rows import draw_rows, keep_usable_rows
from batchproof.compiler.analysis.shapes import (
    find_layouts,
    free_batch,
    settle_shapes,
    spell_out_padding,
)
from batchproof.compiler.arithmetic import choose_arithmetic
from batchproof.compiler.draft import Draft, Options
from batchproof.compiler.exact.fuse import fuse_layers
from batchproof.compiler.fold.batch_norms import fold_and_measure
from batchproof.compiler.freeze import freeze_norms
from batchproof.compiler.frontend.column_usage import find_table
from batchproof.compiler.frontend.pooling import attach_head
from batchproof.compiler.frontend.tidy import leaked_constant_notes, tidy
from batchproof.compiler.onnx_file import input_specs, read_onnx
from batchproof.errors import BatchproofError
from batchproof.schema.codec import Codec
from batchproof.schema.rules import Rules
from batchproof.schema.statistics import column_stats

PASSES: list[Callable[[Draft], None]] = [
    draw_rows,
    find_lengths,
    attach_head,
    free_batch,
    spell_out_padding,
    freeze_norms,
    find_layouts,
    refuse_mixing,
    settle_shapes,
    refuse_lost_rows,
    keep_usable_rows,
    confirm_by_trial,
    fold_and_measure,
    fuse_layers,
    guard_integers,
    choose_arithmetic,
    try_padding,
]


def convert(file: Path | onnx.ModelProto, **options: Any) -> Draft:
    """Convert and check a model. The options are those of `Options`."""
    draft = start(file, **options)
    for step in PASSES:
        draft.options.progress(step.__name__.replace("_", " "))
        step(draft)
    return draft


def start(file: Path | onnx.ModelProto, **options: Any) -> Draft:
    asked, model = Options(**options), read_onnx(file) if isinstance(file, Path) else file
    specs, baked = input_specs(model, asked.shapes or {}, open_length=asked.max_length is not None)
    filled = [spec for spec in specs if spec.size]
    table, stats = carried(model)
    if not any(-1 in spec.shape for spec in specs):
        table = table or asked.table or find_table(model, filled, baked)
    if table and table.imported and asked.rows:
        features = Rules(Codec(filled, table)).features(asked.rows)
        stats = Stats(columns=column_stats(table, features))
    empty, graph = [spec for spec in specs if not spec.size], tidy(model, specs, table)
    return Draft(asked, file, table, stats, empty, baked, graph, leaked_constant_notes(model))


def carried(model: onnx.ModelProto) -> tuple[Table | None, Stats]:
    """The columns and statistics that a model trained here carries in its metadata."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        table = msgspec.json.decode(metadata.get(TABLE_KEY, "null"), type=Table | None)
        stats = msgspec.json.decode(metadata.get(STATS_KEY, "{}"), type=Stats)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BatchproofError(f"The model's batchproof metadata is damaged: {error}.") from None
    if table and len(table.columns) != len(stats.columns):
        source = "the file that it came from" if table.imported else "the source.onnx beside it"
        raise BatchproofError(
            f"This is a bundle's model.onnx, which is already exported. Export {source}."
        )
    return table, stats
