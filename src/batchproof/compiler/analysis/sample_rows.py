"""The rows that export checks a model on, and those that it stores as the probe."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.bundle.stats import Stats
from batchproof.compiler.ir.evaluate import run_graph
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.layout import RESHAPES, Layouts, largest_row
from batchproof.errors import BatchproofError
from batchproof.schema.columns import Columns
from batchproof.schema.samples import fit_to_columns, tensor_rows
from batchproof.tensors import Tensors, count_rows, split, take

# Rows are checked at about this length.
USUAL_LENGTH = 32


@dataclass(frozen=True)
class SampleRows:
    generated: Tensors
    real: Tensors | None

    @property
    def sample(self) -> Tensors:
        return self.real or self.generated


def draw(
    graph: Graph, table: Table | None, stats: Stats, real: Tensors | None, longest: int | None
) -> SampleRows:
    """256 rows, or as few as 3 when rows are as large as images."""
    specs = [spec.at(min(longest or 1, USUAL_LENGTH)) for spec in graph.inputs]
    count = max(3, min(256, 2**18 // max(1, sum(spec.size for spec in specs))))
    generated = _generate(graph, specs, table, stats, count)
    for name in graph.open_axes:
        if "mask" in name.lower():  # No real row has holes in it, and they would hide much.
            generated[name][...] = 1
    return SampleRows(generated, real and spread_out(real, count))


def usable(graph: Graph, layouts: Layouts, rows: SampleRows, run_rows: int) -> SampleRows:
    """Rows that have finite answers, and few enough for the float64 reference to take at once."""
    count = max(3, 2**24 // largest_row(layouts))
    # A label does not show that a NaN was made on the way to it.
    risky = [node.output for node in graph.nodes if node.op in ("Log", "Pow", "Sqrt")]
    by_row = [name for name in risky if layouts[name].rows_first]
    watched = graph.pruned(list(dict.fromkeys([*graph.outputs, *by_row])))

    def answered(candidates: list[Tensors], which: str) -> Tensors:
        for candidate in (spread_out(candidate, count) for candidate in candidates):
            finite = np.ones(count_rows(candidate), bool)
            for array in run_graph(watched, candidate, run_rows).values():
                finite &= np.isfinite(array.reshape(len(finite), -1)).all(axis=1)
            if 2 * finite.sum() > len(finite):
                return take(candidate, finite)
        raise BatchproofError(
            f"Cannot export: the model's answers are NaN or infinite for most {which}."
        )

    positive = {name: np.abs(array) for name, array in rows.generated.items()}
    return SampleRows(
        answered([rows.generated, positive], "generated rows. Look for such values in its weights"),
        rows.real and answered([rows.real], "of the given rows"),
    )


def probe_rows(graph: Graph, rows: SampleRows) -> Tensors:
    size = sum(x[0].size for x in rows.generated.values())
    return take(rows.generated, slice(max(2, min(4 if graph.lengths else 16, 2**16 // size))))


def judged_rows(graph: Graph, rows: SampleRows, shortest: int) -> Iterator[Tensors]:
    """Single rows: the sample and, for an open length, one just past each power of two."""
    yield from split(rows.sample, 1)
    if not graph.lengths:
        return
    longest, rng = graph.lengths[1], np.random.default_rng(0)
    steps = (2**power + 1 for power in range(longest.bit_length()))
    for size in sorted({shortest, longest, *(n for n in steps if n < longest)}):
        row = take(rows.generated, [size % count_rows(rows.generated)])
        for name, axis in graph.open_axes.items():
            row[name] = row[name].take(rng.integers(0, row[name].shape[axis], size), axis)
        yield row


def _generate(
    graph: Graph, specs: list[TensorSpec], table: Table | None, stats: Stats, count: int
) -> Tensors:
    """Rows like those the model was made for, as far as its graph and statistics tell."""
    rows = tensor_rows(specs, count)
    rng = np.random.default_rng(0)
    for spec in specs:
        value = rows[spec.name]
        integer = value.dtype.kind in "iu"
        same = {spec.name}  # the tensors that hold its values
        for node in graph.nodes:
            if node.op in ("Cast", *RESHAPES) and node.inputs[0] in same:
                same.add(node.output)
            known = [graph.constants.get(name) for name in node.inputs]
            if (
                node.op == "BatchNormalization"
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
    return fit_to_columns(rows, Columns(specs, table), stats.columns) if table else rows


def spread_out(rows: Tensors, count: int) -> Tensors:
    """At most `count` rows, evenly spaced, since a file may be sorted."""
    total = count_rows(rows)
    return take(rows, np.linspace(0, total - 1, min(count, total)).astype(int))
