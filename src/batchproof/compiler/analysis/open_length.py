"""Finding the lengths that a model takes, and whether padding changes its answers."""

from bisect import bisect_left
from dataclasses import replace
from math import prod

import numpy as np

from batchproof.bundle.manifest import Length
from batchproof.compiler.analysis.layout import Layouts, stretch
from batchproof.compiler.draft import Draft
from batchproof.compiler.ir.decisions import decides
from batchproof.compiler.ir.evaluate import open_graph, relative_error
from batchproof.compiler.ir.graph import Graph
from batchproof.errors import BatchproofError, first_line
from batchproof.tensors import Array, Tensors, take

# Rows are checked at about this length.
USUAL_LENGTH = 32
# Larger runs fall out of the processor's cache, and cost more for each place.
_VALUES_A_RUN = 2**19
# Of an RMS. A float32 model's own rounding stays below the first, and far below the second.
_ROUNDING, _NO_ROUNDING = 1e-5, 1e-3
_FARTHEST = 1024


def find_lengths(draft: Draft) -> None:
    graph, longest = draft.source, draft.options.max_length
    if longest is None or not graph.open_axes:
        return
    if draft.baked:
        raise BatchproofError("An open length needs a model with a dynamic batch axis too.")
    run, row = open_graph(graph), take(draft.generated, [0])

    def problem(length: int) -> str:
        try:
            run(stretch(graph, row, length))
        except Exception as error:  # onnxruntime's exceptions share no other base.
            return first_line(error)
        return ""

    if reason := problem(longest):
        raise BatchproofError(
            f"The model fails on a row of length {longest}. Give a --max-length that it takes, "
            f"such as its number of positions. onnxruntime says: {reason}."
        )
    shortest = (
        bisect_left(range(1, longest), True, key=lambda n: not problem(n)) + 1 if problem(1) else 1
    )
    # At a length of 1, that axis could be mistaken for one that is broadcast.
    short = next((n for n in range(max(2, shortest), longest) if not problem(n)), shortest)
    graph.lengths = short, longest
    draft.length = Length(shortest, longest, padding=False, masks=(), run_places=0)
    usual = next(
        n for n in range(min(longest, max(short, USUAL_LENGTH)), longest + 1) if not problem(n)
    )
    draft.generated = stretch(graph, draft.generated, usual)
    draft.sample = draft.sample if draft.options.rows else draft.generated


def try_padding(draft: Draft) -> None:
    """Exact graphs are compared in their float64 bits. A pass is evidence, not proof."""
    if draft.length is None or draft.source.lengths is None:
        return
    graph, (short, longest) = draft.served, draft.source.lengths
    axes, shortest = graph.open_axes, draft.length.shortest
    run = open_graph(
        replace(graph, outputs=list(dict.fromkeys([*draft.wide_outputs, *graph.outputs])))
    )

    deciding = _decided_on(draft.source, draft.layouts)
    checks = [(run, 0.0 if draft.arithmetic == "exact" else _ROUNDING)]
    checks += [(open_graph(draft.source.pruned(deciding)), _NO_ROUNDING)] if deciding else []

    def keeps(rows: Tensors, length: int, padded: int) -> bool:
        longer = rows | {
            name: _pad(rows[name], axis, padded - length) for name, axis in axes.items()
        }
        try:
            return all(
                _agree(*pair, length, padded, limit)
                for run, limit in checks
                for pair in zip(run(rows).values(), run(longer).values(), strict=True)
            )
        except Exception:  # It does not take one of these lengths.
            return False

    lengths = [n for n in (shortest, short + 1, short + 11) if n < longest]
    trials = [(n, min(longest, n + more)) for n, more in zip(lengths, (1, 70, 6), strict=False)]
    rows = {
        n: _ending_in_values(stretch(graph, take(draft.generated, slice(4)), n), axes)
        for n in lengths
    }
    padding = bool(trials) and all(keeps(rows[n], n, padded) for n, padded in trials)
    # Far from the row, a sliding window holds nothing but padding.
    padding = padding and keeps(take(rows[shortest], [0]), shortest, min(longest, _FARTHEST))
    masks = [
        name
        for name in (axes if padding else ())
        if not keeps(
            rows[lengths[-1]] | {name: np.zeros_like(rows[lengths[-1]][name])}, *trials[-1]
        )
    ]
    widest = max(prod(x.short or ()) // (2 * short) for x in draft.layouts.values() if x.from_rows)
    places = min(2**14, max(1, _VALUES_A_RUN >> widest.bit_length()))
    draft.length = Length(shortest, longest, padding, tuple(masks), places)
    if not padding:
        draft.notes.append(
            "Padding changes this model's values, so a run holds rows of one length."
        )


def _decided_on(graph: Graph, layouts: Layouts) -> list[str]:
    """The floats that become decisions. A label or a sign would hide most changes in them."""
    types = {name: layout.dtype for name, layout in layouts.items()}
    read = (name for node in graph.nodes if decides(node, types) for name in node.inputs)
    made = {name for node in graph.nodes for name in node.outputs} & layouts.keys()
    by_row = {name for name in made if layouts[name].from_rows and layouts[name].rows_first}
    return [name for name in dict.fromkeys(read) if name in by_row and types[name].kind == "f"]


def _ending_in_values(rows: Tensors, axes: dict[str, int]) -> Tensors:
    """Rows whose last place is not masked, whichever input is the mask."""
    for name, axis in axes.items():
        last = np.moveaxis(rows[name], axis, 0)[-1]
        last[last == 0] = 1
    return rows


def _pad(array: Array, axis: int, count: int) -> Array:
    return np.pad(array, [(0, count * (a == axis)) for a in range(array.ndim)])


def _agree(alone: Array, padded: Array, length: int, longer: int, limit: float) -> bool:
    if any(
        a != b and (a, b) != (length, longer)
        for a, b in zip(alone.shape, padded.shape, strict=False)
    ):
        return False
    cut = padded[tuple(map(slice, alone.shape))]
    if not limit or alone.dtype.kind != "f":
        return alone.tobytes() == cut.tobytes()
    return relative_error(np.nan_to_num(cut, neginf=0), np.nan_to_num(alone, neginf=0)) < limit
