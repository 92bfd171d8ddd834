"""The rows that export checks a model on, and those that it stores as the probe."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.bundle.stats import Stats
from batchproof.compiler.analysis.layout import RESHAPES, largest_row
from batchproof.compiler.analysis.open_length import USUAL_LENGTH
from batchproof.compiler.draft import Draft
from batchproof.compiler.fold.batch_norms import norms_in
from batchproof.compiler.ir.evaluate import run_graph
from batchproof.compiler.ir.graph import Graph
from batchproof.errors import BatchproofError
from batchproof.schema.codec import Codec
from batchproof.schema.samples import fit_to_columns, tensor_rows
from batchproof.tensors import Tensors, count_rows, split, take


def draw_rows(draft: Draft) -> None:
    """256 rows, or as few as 3 when rows are as large as images."""
    length = min(draft.options.max_length or 1, USUAL_LENGTH)
    specs = [
        replace(spec, shape=tuple(length if size < 0 else size for size in spec.shape))
        for spec in draft.source.inputs
    ]
    count = max(3, min(256, 2**18 // max(1, sum(spec.size for spec in specs))))
    draft.generated = _generate(draft.source, specs, draft.table, draft.stats, count)
    for name in draft.source.open_axes:
        if "mask" in name.lower():  # No real row has holes in it, and they would hide much.
            draft.generated[name][...] = 1
    real = draft.options.rows
    draft.sample = spread_out(real, count) if real else draft.generated


def keep_usable_rows(draft: Draft) -> None:
    # The float64 reference takes its rows at once, and a small row can grow large inside.
    count = max(3, 2**24 // largest_row(draft.layouts))
    draft.generated = _finite_rows(draft, spread_out(draft.generated, count), generated=True)
    if draft.options.rows:
        draft.sample = _finite_rows(draft, spread_out(draft.sample, count), generated=False)
    else:
        draft.sample = draft.generated


def probe_rows(draft: Draft) -> Tensors:
    size = sum(rows[0].size for rows in draft.generated.values())
    return take(draft.generated, slice(max(2, min(4 if draft.length else 16, 2**16 // size))))


def judged_rows(draft: Draft) -> Iterator[Tensors]:
    """Single rows: the sample and, for an open length, one just past each power of two."""
    yield from split(draft.sample, 1)
    if not (length := draft.length):
        return
    graph, rng = draft.source, np.random.default_rng(0)
    steps = (2**power + 1 for power in range(length.longest.bit_length()))
    for size in sorted(
        {length.shortest, length.longest, *(n for n in steps if n < length.longest)}
    ):
        row = take(draft.generated, [size % count_rows(draft.generated)])
        for name, axis in graph.open_axes.items():
            row[name] = row[name].take(rng.integers(0, row[name].shape[axis], size), axis)
        yield row


def _generate(
    graph: Graph, specs: list[TensorSpec], table: Table | None, stats: Stats, count: int
) -> Tensors:
    """Rows like those the model was made for, as far as its graph and statistics tell."""
    rows = tensor_rows(specs, count)
    rng = np.random.default_rng(0)
    norms = norms_in(graph)
    for spec in specs:
        value = rows[spec.name]
        integer = value.dtype.kind in "iu"
        same = {spec.name}  # the tensors that hold its values
        for node in graph.nodes:
            if node.op in ("Cast", *RESHAPES) and node.inputs[0] in same:
                same.add(node.output)
            known = [graph.constants.get(name) for name in node.inputs]
            if (
                node in norms
                and node.inputs[0] == spec.name
                and known[3] is not None
                and known[4] is not None
            ):
                mean, variance = (
                    v.reshape(-1, *[1] * (value.ndim - 2)) for v in (known[3], known[4])
                )
                rows[spec.name] = (value * np.sqrt(np.abs(variance)) + mean).astype(spec.dtype)
            elif node.op in ("Div", "Mod") and spec.name in node.inputs[1:] and integer:
                rows[spec.name] = rng.integers(1, 10, value.shape).astype(spec.dtype)
            elif node.op == "Gather" and node.inputs[1] in same and known[0] is not None:
                size = known[0].shape[node.attrs.get("axis", 0)]
                if integer:
                    rows[spec.name] = rng.integers(0, size, value.shape).astype(spec.dtype)
    return fit_to_columns(rows, Codec(specs, table), stats.columns)


def _finite_rows(draft: Draft, rows: Tensors, *, generated: bool) -> Tensors:
    """The rows for which the model has finite answers. Generated rows may be made positive."""
    # A label does not show that a NaN was made on the way to it.
    risky = [node.output for node in draft.source.nodes if node.op in ("Log", "Pow", "Sqrt")]
    by_row = [name for name in risky if draft.layouts[name].rows_first]
    watched = draft.source.pruned(list(dict.fromkeys([*draft.source.outputs, *by_row])))
    candidates = [rows]
    if generated:
        candidates.append({name: np.abs(array) for name, array in rows.items()})
    for candidate in candidates:
        finite = np.ones(count_rows(candidate), bool)
        for array in run_graph(watched, candidate, draft.run_rows).values():
            finite &= np.isfinite(array.reshape(len(finite), -1)).all(axis=1)
        if 2 * finite.sum() > len(finite):
            return take(candidate, finite)
    raise BatchproofError(
        "Cannot export: the model's answers are NaN or infinite for most "
        + (
            "generated rows. Look for such values in its weights."
            if generated
            else "of the given rows."
        )
    )


def spread_out(rows: Tensors, count: int) -> Tensors:
    """At most `count` rows, evenly spaced, since a file may be sorted."""
    total = count_rows(rows)
    return take(rows, np.linspace(0, total - 1, min(count, total)).astype(int))
