"""The whole way from an ONNX model to the graph that is served, as a list of passes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import onnx

from batchproof.bundle.manifest import TABLE_KEY, Table
from batchproof.bundle.stats import STATS_KEY, Stats
from batchproof.columns.codec import Codec
from batchproof.columns.rules import Rules
from batchproof.columns.statistics import column_stats
from batchproof.errors import BatchproofError
from batchproof.graphs.columns import find_table
from batchproof.graphs.reading import input_specs, read_onnx
from batchproof_training.export.arithmetic import choose_arithmetic
from batchproof_training.export.draft import Draft, Options
from batchproof_training.export.exact.calibrate import freeze_norms
from batchproof_training.export.fold.record import fold_and_measure
from batchproof_training.export.prepare.check_rows import draw_rows, keep_usable_rows
from batchproof_training.export.prepare.fuse import fuse_layers
from batchproof_training.export.prepare.guards import guard_integers
from batchproof_training.export.prepare.head import attach_head
from batchproof_training.export.prepare.independence import (
    confirm_by_trial,
    refuse_lost_rows,
    refuse_mixing,
)
from batchproof_training.export.prepare.lengths import find_lengths, try_padding
from batchproof_training.export.prepare.odd_inputs import leaked_constant_notes
from batchproof_training.export.prepare.shapes import (
    find_layouts,
    free_batch,
    settle_shapes,
    spell_out_padding,
)
from batchproof_training.export.prepare.tidy import tidy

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
