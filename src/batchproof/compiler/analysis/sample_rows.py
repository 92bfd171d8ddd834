"""The rows that export checks a model on, and those that it stores as the probe."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Column, Table, TensorSpec
from batchproof.bundle.stats import Stats
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.layout import Layouts, largest_row
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.ieee_arithmetic import guard_divisor
from batchproof.compiler.operators.operator import Kind
from batchproof.errors import BatchproofError
from batchproof.schema.columns import Columns
from batchproof.schema.samples import fit_to_columns, tensor_rows
from batchproof.tensors import Array, Tensors, count_rows, split, take

# Rows are checked at about this length.
USUAL_LENGTH = 32
_HUGE, _MOST_HUGE_ROWS = (99999999.0, -30.0, 1e4, -1e8, 300.0), 16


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
    risky = [node.output for node in graph.nodes if operator_for(node).partial]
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


def hard_rows(rows: SampleRows, table: Table | None, layouts: Layouts) -> Iterator[Tensors]:
    """Single rows unlike the sample's: with one huge value, or all large, tiny, equal or missing.

    Only quantities are changed. Codes, indices and masks stay as they are.
    """
    rng, first = np.random.default_rng(0), 0
    most = min(_MOST_HUGE_ROWS, max(2, 2**21 // largest_row(layouts)))
    for name, values in rows.sample.items():
        size = values[0].size
        columns = table.columns[first : first + size] if table else None
        first += size
        if values.dtype.kind != "f" or "mask" in name.lower():
            continue
        places = [i for i in range(size) if not columns or _is_quantity(columns[i])]
        if not places:
            continue
        usual = values[0].ravel()[places].astype(np.float64)
        changes: list[tuple[list[int], Array | float]]
        changes = [(places, usual * 1e3), (places, usual * 1e-15), (places, 1.0)]
        for count, place in enumerate(rng.permutation(places)[:most]):
            changes.append(([place], _HUGE[count % len(_HUGE)]))
        if columns and (optional := [i for i in places if columns[i].missing]):
            changes.append((optional, np.nan))
        largest = np.sqrt(np.finfo(values.dtype).max)  # The source must not overflow.
        for count, (changed, new) in enumerate(changes):
            row = take(rows.sample, [count % len(values)])
            row[name].flat[changed] = np.clip(new, -largest, largest)
            yield row


def _is_quantity(column: Column) -> bool:
    return column.kind == "number" and not column.whole and not column.index_into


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
            operator = operator_for(node)
            if (node.op == "Cast" or operator.kind is Kind.RESHAPE) and node.inputs[0] in same:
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
            elif operator.guard is guard_divisor and spec.name in node.inputs[1:] and integer:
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
