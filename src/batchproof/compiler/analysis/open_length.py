"""Finding the lengths that a model takes, and whether padding changes its answers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from batchproof.bundle.manifest import Length
from batchproof.compiler.analysis.batch_axis import stretch
from batchproof.compiler.analysis.float32_steps import decides
from batchproof.compiler.analysis.sample_rows import USUAL_LENGTH, SampleRows
from batchproof.compiler.ir.execute import open_graph, relative_error
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.onnx_file import RUNTIME_ERRORS
from batchproof.errors import BatchproofError, first_line
from batchproof.tensors import Array, Tensors, take

# Larger runs fall out of the processor's cache, and cost more for each place.
_VALUES_A_RUN = 2**19
# Of an RMS. A float32 model's own rounding stays below the first, and far below the second.
_ROUNDING, _NO_ROUNDING = 1e-5, 1e-3
_FARTHEST = 1024


def find_lengths(graph: Graph, rows: SampleRows, longest: int) -> tuple[Graph, SampleRows, int]:
    """The graph with its `lengths`, generated rows of a length that it takes, and the shortest."""
    run, row = open_graph(graph), take(rows.generated, [0])

    def problem(length: int) -> str:
        try:
            run(stretch(graph, row, length))
        except RUNTIME_ERRORS as error:
            return first_line(error)
        return ""

    def takes(length: int) -> bool:
        return not problem(length)

    if reason := problem(longest):
        raise BatchproofError(
            f"The model fails on a row of length {longest}. Give a --max-length that it takes, "
            f"such as its number of positions. onnxruntime says: {reason}."
        )
    shortest = 1 if takes(1) else 1 + bisect_left(range(1, longest), True, key=takes)
    # At a length of 1, that axis could be mistaken for one that is broadcast.
    short = next(filter(takes, range(max(2, shortest), longest)), shortest)
    usual = next(filter(takes, range(max(short, USUAL_LENGTH), longest)), longest)
    rows = replace(rows, generated=stretch(graph, rows.generated, usual))
    return replace(graph, lengths=(short, longest)), rows, shortest


def try_padding(
    source: Graph,
    layouts: Layouts,
    served: Graph,
    wide_outputs: Sequence[str] | None,
    generated: Tensors,
    shortest: int,
) -> Length:
    """An exact graph has `wide_outputs`, whose bits are compared. A pass is evidence, not proof."""
    assert source.lengths
    (short, longest), axes = source.lengths, served.open_axes
    outputs = list(dict.fromkeys([*(wide_outputs or ()), *served.outputs]))
    checks = [(open_graph(replace(served, outputs=outputs)), 0.0 if wide_outputs else _ROUNDING)]
    if deciding := _decided_on(source, layouts):
        checks.append((open_graph(source.pruned(deciding)), _NO_ROUNDING))

    def keeps_answers(rows: Tensors, length: int, padded: int) -> bool:
        longer = dict(rows)
        for name, axis in axes.items():
            longer[name] = _pad(rows[name], axis, padded - length)
        for run, limit in checks:
            try:
                before, after = run(rows), run(longer)
            except RUNTIME_ERRORS:  # It does not take one of these lengths.
                return False
            if not all(_agree(before[x], after[x], length, padded, limit) for x in before):
                return False
        return True

    lengths = [n for n in (shortest, short + 1, short + 11) if n < longest]
    trials = [(n, min(longest, n + more)) for n, more in zip(lengths, (1, 70, 6), strict=False)]
    rows = {
        n: _ending_in_values(stretch(source, take(generated, slice(4)), n), axes) for n in lengths
    }
    padding = bool(trials) and all(keeps_answers(rows[n], n, padded) for n, padded in trials)
    if padding:  # Far from the row, a sliding window holds nothing but padding.
        padding = keeps_answers(take(rows[shortest], [0]), shortest, min(longest, _FARTHEST))
    masks = []
    if padding:  # An input is a mask if padding changes the answers once that input is all zeros.
        length, padded = trials[-1]
        for name in axes:
            zeroed = rows[length] | {name: np.zeros_like(rows[length][name])}
            if not keeps_answers(zeroed, length, padded):
                masks.append(name)
    widest = max(prod(x.short or ()) // (2 * short) for x in layouts.values() if x.from_rows)
    places = min(2**14, max(1, _VALUES_A_RUN >> widest.bit_length()))
    return Length(shortest, longest, padding, tuple(masks), places)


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
    pads = [(0, 0)] * array.ndim
    pads[axis] = (0, count)
    return np.pad(array, pads)


def _agree(alone: Array, padded: Array, length: int, longer: int, limit: float) -> bool:
    for before, after in zip(alone.shape, padded.shape, strict=False):
        if before != after and (before, after) != (length, longer):
            return False
    cut = padded[tuple(map(slice, alone.shape))]
    if not limit or alone.dtype.kind != "f":
        return alone.tobytes() == cut.tobytes()
    return relative_error(np.nan_to_num(cut, neginf=0), np.nan_to_num(alone, neginf=0)) < limit
