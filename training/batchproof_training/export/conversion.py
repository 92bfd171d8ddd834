"""The whole way from an ONNX model to the graph that is served."""

from dataclasses import dataclass, replace

import msgspec
import onnx

from batchproof.bundle.manifest import TABLE_KEY, Arithmetic, Table, TensorSpec
from batchproof.bundle.stats import STATS_KEY, NormStats, Stats
from batchproof.errors import BatchproofError
from batchproof.graphs.reading import Shapes, input_specs
from batchproof.tensors import Tensors, take
from batchproof_training.export.checks import LIMITS, disagreement, output_error
from batchproof_training.export.exact.context import NoExactFormError
from batchproof_training.export.exact.rewrite import make_exact
from batchproof_training.export.fold.affine import epsilon
from batchproof_training.export.fold.norms import Fold, fold_norms
from batchproof_training.export.prepare.calibrate import freeze_norms
from batchproof_training.export.prepare.check_rows import (
    check_count,
    finite_rows,
    generate_rows,
    probe_count,
    spread_out,
)
from batchproof_training.export.prepare.independence import (
    confirm_by_trial,
    output_specs,
    refuse_mixing,
)
from batchproof_training.export.prepare.tidy import tidy
from batchproof_training.graph import layout
from batchproof_training.graph.evaluate import relative_error, run_float64, run_graph
from batchproof_training.graph.structure import Graph

_OPEN_THE_BATCH = (
    "If its batch size is fixed somewhere inside, export it with a dynamic batch axis."
)


@dataclass(frozen=True)
class Conversion:
    source: Graph  # frozen, and not yet folded
    served: Graph
    outputs: list[TensorSpec]
    arithmetic: Arithmetic
    run_rows: int
    error: float
    table: Table | None
    stats: Stats
    probe: Tensors
    notes: list[str]


def carried(model: onnx.ModelProto) -> tuple[Table | None, Stats]:
    """The columns and statistics that a model trained here carries in its metadata."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    try:
        table = msgspec.json.decode(metadata.get(TABLE_KEY, "null"), type=Table | None)
        stats = msgspec.json.decode(metadata.get(STATS_KEY, "{}"), type=Stats)
    except msgspec.DecodeError as error:
        raise BatchproofError(f"The model's batchproof metadata is damaged: {error}.") from None
    if table and len(table.columns) != len(stats.columns):
        raise BatchproofError(
            "This is a bundle's model.onnx, which is already exported. Export the source.onnx "
            "beside it."
        )
    return table, stats


def convert(
    model: onnx.ModelProto,
    *,
    arithmetic: Arithmetic | None = None,
    rows: Tensors | None = None,
    shapes: Shapes | None = None,
    run_rows: int | None = None,
) -> Conversion:
    """Convert and check a model. Real `rows` freeze live norms, and measure the error."""
    if arithmetic not in (None, *LIMITS):
        raise BatchproofError(f"The arithmetic is exact or float32, not {arithmetic!r}.")
    if run_rows is not None and not 1 <= run_rows <= 65536:
        raise BatchproofError(f"A run has between 1 and 65536 rows, not {run_rows}.")
    table, stats = carried(model)
    specs, baked = input_specs(model, shapes or {})
    source = tidy(model, specs)
    generated = generate_rows(source, table, stats)
    sample = spread_out(rows, check_count(source)) if rows else generated

    if baked:
        layout.free_batch(source, sample, baked)
    counts = freeze_norms(source, rows)
    source = source.pruned()
    layouts = layout.trace(source, sample, advice=_OPEN_THE_BATCH)
    refuse_mixing(source, layouts)
    outputs = output_specs(source, layouts)
    source = layout.settle_shapes(source, layouts)
    largest = max(x.row_size for x in layouts.values() if x.from_rows)
    most_rows = 2 ** min(10, max(0, 20 - largest.bit_length()))
    # The float64 reference takes its rows at once, and a small row can grow large inside.
    generated, sample = (spread_out(x, max(3, 2**24 // largest)) for x in (generated, sample))
    generated = finite_rows(source, generated, most_rows, generated=True)
    sample = finite_rows(source, sample, most_rows, generated=False) if rows else generated
    confirm_by_trial(source, generated)

    folded, folds = fold_norms(source, layouts)
    truth, fold_errors = _measure_folds(source, folded, folds, sample)
    norms = [
        _norm_stats(source, fold, counts.get(fold.norm.output, stats.rows), error)
        for fold, error in zip(folds, fold_errors, strict=True)
    ]
    stats = msgspec.structs.replace(stats, norms=tuple(norms))
    probe = take(generated, slice(probe_count(source)))
    # float32 pads every run to this size, so it is kept small.
    padded = run_rows or (16 if most_rows >= 32 else 1)
    result = Conversion(source, folded, outputs, "float32", padded, 0.0, table, stats, probe, [])

    if arithmetic != "float32":
        try:
            return _exact(replace(result, run_rows=run_rows or most_rows), sample, truth)
        except NoExactFormError as reason:
            if arithmetic == "exact":
                raise BatchproofError(
                    f"Cannot export in exact arithmetic: {reason}. Use --arithmetic float32, whose "
                    "bits hold on one machine only."
                ) from None
            result.notes.append(f"Using float32, because {reason}.")
    error = output_error(run_graph(folded, sample, most_rows), truth)
    if not error <= LIMITS["float32"]:
        raise BatchproofError(
            f"Cannot export: in float32 the model is {error:.1e} from its float64 values, over the "
            f"limit of {LIMITS['float32']:.0e}. Standardise its inputs, or pass --calibrate DATA "
            "so that it is judged on real rows."
        )
    return replace(result, error=error)


def _exact(result: Conversion, sample: Tensors, truth: Tensors) -> Conversion:
    """The cheapest exact graph that is close enough to the truth."""
    layouts = layout.trace(result.served, sample)
    for split in (False, True):
        exact = make_exact(result.served, layouts, split=split)
        try:
            error = output_error(run_graph(exact.graph, sample, result.run_rows), truth)
            if not error <= LIMITS["exact"]:
                continue
            runtime = disagreement(exact, result.probe, result.run_rows)
        except BatchproofError as failure:
            raise NoExactFormError(
                f"the exact graph fails ({str(failure).rstrip('.')})"
            ) from failure
        if runtime:
            raise NoExactFormError(f"{runtime} gives other bits for the exact graph")
        notes = ["Each product is split in three to stay accurate, which is slower."] * split
        return replace(result, served=exact.graph, arithmetic="exact", error=error, notes=notes)
    raise NoExactFormError(
        f"the exact graph is {error:.1e} from float64, over the limit of {LIMITS['exact']:.0e}"
    )


def _measure_folds(
    source: Graph, folded: Graph, folds: list[Fold], sample: Tensors
) -> tuple[Tensors, list[float]]:
    """The source's outputs in float64, and each fold's error at the first tensor that it feeds."""
    shared = {name for node in folded.nodes for name in node.outputs}
    points = []
    for fold in folds:
        name = fold.norm.output
        while name not in shared or (
            fold.outcome.startswith("folded forward") and _moves(source, name)
        ):
            name = next(node for node in source.nodes if name in node.inputs).output
        points.append(name)
    before = run_float64(source, sample, points)
    after = run_float64(folded, sample, points) if folds else {}
    errors = [relative_error(after[name], before[name]) for name in points]
    return {name: before[name] for name in source.outputs}, errors


def _moves(graph: Graph, name: str) -> bool:
    node = graph.producer(name)
    return node is not None and node.op == "Reshape"


def _norm_stats(source: Graph, fold: Fold, count: int | None, error: float) -> NormStats:
    gamma, beta, mean, variance = (source.wide(name).tolist() for name in fold.norm.inputs[1:])
    name, eps = fold.norm.name or fold.norm.output, epsilon(fold.norm)
    return NormStats(
        name, mean, variance, gamma, beta, eps, count, fold.folded, fold.outcome, error
    )
