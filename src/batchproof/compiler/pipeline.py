"""The whole way from an ONNX model to the graph that is served.

    read -> trace -> fold -> lower -> finish

Each stage takes one value of `stages.py` and returns the next. None changes what it is given.
"""

from pathlib import Path
from typing import Any

import msgspec
import onnx

from batchproof.bundle.manifest import TABLE_KEY, Table
from batchproof.bundle.stats import STATS_KEY, Stats
from batchproof.compiler.analysis import open_length, row_mixing, sample_rows, shapes
from batchproof.compiler.analysis.batch_size import open_batch
from batchproof.compiler.arithmetic import lower
from batchproof.compiler.fold.batch_norms import fold_norms, measure_folds
from batchproof.compiler.freeze import freeze_norms
from batchproof.compiler.frontend.column_usage import find_table
from batchproof.compiler.frontend.head import with_head
from batchproof.compiler.frontend.tidy import constant_inputs, tidy
from batchproof.compiler.ir.layout import largest_row
from batchproof.compiler.lowering.fuse import fuse_layers
from batchproof.compiler.lowering.guards import guard_integers
from batchproof.compiler.onnx_file import input_specs, read_onnx
from batchproof.compiler.options import Options
from batchproof.compiler.stages import Compiled, Folded, Lowered, Source, Traced
from batchproof.errors import BatchproofError
from batchproof.schema.columns import Columns, column_stats
from batchproof.tensors import count_rows

# With an open length, it is the tokens in a run that set its size.
_MOST_OPEN_ROWS = 64
# The ranges of fewer calibration rows would say little, and would give those rows away.
_FEWEST_FOR_STATS = 20


def compile_model(file: Path | onnx.ModelProto, **options: Any) -> Compiled:
    """Compile and check a model. The options are those of `Options`."""
    folded = fold(trace(read(file, Options(**options))))
    return finish(folded, lower(folded))


def read(file: Path | onnx.ModelProto, options: Options) -> Source:
    model = read_onnx(file) if isinstance(file, Path) else file
    specs, fixed_batch = input_specs(
        model, options.shapes or {}, open_length=bool(options.max_length)
    )
    filled, empty = [s for s in specs if s.size], [s for s in specs if not s.size]
    table, stats = carried(model)
    if not any(spec.is_open for spec in specs):
        table = table or options.table or find_table(model, filled, fixed_batch)
    if table and table.imported and options.rows and count_rows(options.rows) >= _FEWEST_FOR_STATS:
        stats = Stats(columns=column_stats(table, Columns(filled, table).features(options.rows)))
    graph = tidy(model, specs, table)
    # skl2onnx can give the list of classes as an output, which is the same for every row.
    graph = graph.pruned([name for name in graph.outputs if name != "class_labels"])
    return Source(options, file, graph, table, stats, fixed_batch, empty, constant_inputs(model))


def trace(source: Source) -> Traced:
    """Find what the graph does with its rows, and refuse it unless it keeps them apart."""
    options, fixed_batch = source.options, source.fixed_batch
    options.progress("following the rows")
    graph, shortest = source.graph, 0
    rows = sample_rows.draw(graph, source.table, source.stats, options.rows, options.max_length)
    if options.max_length and graph.open_axes:
        if fixed_batch:
            raise BatchproofError("An open length needs a model with a dynamic batch axis too.")
        graph, rows, shortest = open_length.find_lengths(graph, rows, options.max_length)
    graph = with_head(graph, rows.sample, options)
    if fixed_batch:
        graph = open_batch(graph, rows.sample, fixed_batch)
    graph = shapes.with_explicit_padding(graph, rows.sample)
    graph, frozen = freeze_norms(graph, options.rows)

    graph, layouts, row_axes = shapes.with_layouts(graph, rows.sample)
    if options.without_labels:
        graph = graph.pruned([name for name in graph.outputs if layouts[name].dtype.kind == "f"])
    row_mixing.refuse_by_rule(graph, layouts, rows.sample, fixed_batch)
    outputs = row_mixing.output_specs(graph, layouts)
    graph = shapes.with_settled_shapes(graph, layouts)

    # Up to 1,024 rows, whose largest tensor has under 2^20 values.
    fitting = 2 ** min(10, max(0, 20 - largest_row(layouts).bit_length()))
    run_rows = options.run_rows or (_MOST_OPEN_ROWS if graph.lengths else fitting)
    row_mixing.refuse_lost_rows(graph, rows.generated, run_rows)
    rows = sample_rows.usable(graph, layouts, rows, run_rows)
    row_mixing.refuse_by_trial(graph, rows.generated, fixed_batch)
    return Traced(source, graph, layouts, outputs, rows, run_rows, shortest, row_axes, frozen)


def fold(traced: Traced) -> Folded:
    options, layouts = traced.source.options, traced.layouts
    options.progress("folding")
    graph, folds = fold_norms(traced.graph, layouts)
    calibrated = dict.fromkeys(traced.frozen, count_rows(options.rows or {}))
    counts = [calibrated.get(fold.norm.output, traced.source.stats.rows) for fold in folds]
    norms, truth, narrow = measure_folds(traced.graph, graph, folds, counts, traced.rows.sample)
    graph = guard_integers(fuse_layers(graph, layouts), layouts)
    return Folded(traced, graph, norms, truth, narrow)


def finish(folded: Folded, lowered: Lowered) -> Compiled:
    """Settle how rows will be run, and gather what the bundle records."""
    traced, exact = folded.traced, lowered.arithmetic == "exact"
    source, length, run_rows = traced.source, None, traced.run_rows
    if traced.graph.lengths:
        source.options.progress("trying padding")
        wide_outputs, rows = lowered.wide_outputs if exact else None, traced.rows.generated
        length = open_length.try_padding(
            traced.graph, traced.layouts, lowered.graph, wide_outputs, rows, traced.shortest
        )
    if not exact:  # Every run is padded to this size, so it is kept small.
        run_rows = source.options.run_rows or (16 if run_rows >= 32 else 1)
    stats = msgspec.structs.replace(
        source.stats,
        norms=folded.norms,
        float32_reference=folded.float32_reference,
        fallback=lowered.fallback,
        parity=(lowered.parity,) if lowered.parity else (),
    )
    return Compiled(traced, lowered, length, run_rows, source.table, stats, folded.truth)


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
