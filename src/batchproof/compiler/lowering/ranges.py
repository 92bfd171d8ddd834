"""The size of a graph's values: the most that any row can make them, and what is ordinary."""

from collections.abc import Callable, Mapping
from itertools import compress

import numpy as np

from batchproof.compiler.exact.accuracy import BOUNDED_REACH
from batchproof.compiler.ir.execute import run_rows_apart
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.layout import Layout, Layouts
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind, Use
from batchproof.tensors import Array, Tensors, count_rows, take

# Makes a graph that gives the named tensors, with the same bits on any processor.
Measuring = Callable[[Graph, list[str], Tensors], Graph]

_ROWS = 13
# Export takes no float32 model that errs by more than about this.
_DOUBT = 2.0**-10


def find_bounds(
    graph: Graph, layouts: Layouts, known: Mapping[str, float] | None = None
) -> dict[str, float]:
    """For each tensor, a magnitude that no row can make its values exceed. It may be infinite.

    `known` has bounds that a check on the rows enforces.
    """
    bounds = {name: _bound(layout, np.inf) for name, layout in layouts.items()}
    for node in graph.nodes:
        computed = [name for name in node.outputs if name in layouts and layouts[name].from_rows]
        if computed:
            with np.errstate(over="ignore", invalid="ignore"):
                bound = operator_for(node).bound(Use(node, graph, layouts, bounds))
            for name in computed:
                bounds[name] = min(_bound(layouts[name], bound), (known or {}).get(name, np.inf))
    return bounds


def _bound(layout: Layout, computed: float) -> float:
    """A tensor's bound, given the one that its operator computes."""
    kind = layout.dtype.kind
    if kind == "b":
        return 1.0
    if kind in "fiu" and not layout.from_rows:
        ends = [[x.min(initial=0), x.max(initial=0)] for x in layout.values]
        computed = float(np.abs(np.array(ends, np.float64)).max())
    elif kind == "u":  # A negative result wraps round.
        return 255.0 if layout.dtype.itemsize == 1 else np.inf
    return np.inf if np.isnan(computed) else computed


def ordinary_sizes(
    graph: Graph,
    layouts: Layouts,
    rows: Tensors,
    bounds: Mapping[str, float],
    measuring_graph: Measuring,
) -> dict[str, float]:
    """For each product that may need a check, the size of its largest output in an ordinary row.

    That is the lower quartile over the rows, so that outliers among them do not count. It is at
    least 1, the scale on which activations work, since generated rows may be far too small.

    Only its power of two is kept, so float32 settles it unless it lies close to one. There
    processors could disagree, and the graph that `measuring_graph` makes is asked.
    """
    names = []
    for node in graph.nodes:
        if operator_for(node).kind is Kind.PRODUCT and layouts[node.output].from_rows:
            left, right = (bounds[name] for name in node.inputs[:2])
            if left * right > BOUNDED_REACH:
                names.append(node.output)
    if not names:
        return {}
    rows = take(rows, np.unique(np.linspace(0, count_rows(rows) - 1, _ROWS).astype(int)))
    sizes = _lower_quartiles(graph.pruned(names), rows)
    close = _power_below(sizes * (1 - _DOUBT)) != _power_below(sizes * (1 + _DOUBT))
    if doubtful := list(compress(names, close)):
        sizes[close] = _lower_quartiles(measuring_graph(graph, doubtful, rows), rows)
    return dict(zip(names, _power_below(sizes).tolist(), strict=True))


def _lower_quartiles(graph: Graph, rows: Tensors) -> Array:
    sizes = [
        [np.abs(values[name]).max(initial=0) for name in graph.outputs]
        for values in run_rows_apart(graph, rows)
    ]
    quartiles: Array = np.sort(np.array(sizes, float), axis=0)[len(sizes) // 4]
    return quartiles


def _power_below(sizes: Array) -> Array:
    powers: Array = np.ldexp(0.5, np.frexp(np.maximum(sizes, 1))[1])
    return powers
