"""What is known of the size of a graph's values: which are bounded, and what is ordinary."""

from collections.abc import Callable
from itertools import compress

import numpy as np

from batchproof.compiler.ir.evaluate import run_rows_apart
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.tensors import Array, Tensors, count_rows, take

# Makes a graph that gives the named tensors, with the same bits on any processor.
Measuring = Callable[[Graph, list[str], Tensors], Graph]

_SATURATING = {
    "Erf", "GroupNormalization", "HardSigmoid", "InstanceNormalization", "LayerNormalization",
    "LpNormalization", "RMSNormalization", "Sigmoid", "Sign", "Softmax", "Softsign", "Tanh",
}  # fmt: skip
# Bounded inputs can give these any size.
_AMPLIFYING = {"Exp", "Pow", "Reciprocal"}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WIDEST_CLIP = 64
_ROWS = 13
# Export takes no float32 model that errs by more than about this.
_DOUBT = 2.0**-10


def bounded_tensors(graph: Graph, layouts: Layouts) -> set[str]:
    """The tensors that no row can drive far past their ordinary size."""
    bounded = {name for name, x in layouts.items() if not x.from_rows or x.dtype.kind == "b"}
    for node in graph.nodes:
        read = node.inputs[:1] if node.op.startswith("Gather") else filter(None, node.inputs)
        amplifies = node.op in _AMPLIFYING or (
            node.op == "Div" and node.inputs[1] not in graph.constants
        )
        follows = bounded.issuperset(read) and not amplifies
        if follows or node.op in _SATURATING or _clips(graph, node) or _gated(node):
            bounded.update(node.outputs)
    return bounded


def ordinary_sizes(
    graph: Graph,
    rows: Tensors,
    bounded: set[str],
    exactly: Measuring,
) -> dict[str, float]:
    """For each product of unbounded values, the size of its largest output in an ordinary row.

    That is the lower quartile over the rows, so that outliers among them do not count. It is at
    least 1, the scale on which activations work, since generated rows may be far too small.

    Only its power of two is kept, so float32 settles it unless it lies close to one. There
    processors could disagree, and the graph that `exactly` makes is asked.
    """
    names = [n.output for n in graph.nodes if n.op in _PRODUCTS and n.output not in bounded]
    if not names:
        return {}
    rows = take(rows, np.unique(np.linspace(0, count_rows(rows) - 1, _ROWS).astype(int)))
    sizes = _lower_quartiles(graph.pruned(names), rows)
    close = _power_below(sizes * (1 - _DOUBT)) != _power_below(sizes * (1 + _DOUBT))
    if doubtful := list(compress(names, close)):
        sizes[close] = _lower_quartiles(exactly(graph, doubtful, rows), rows)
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


def _gated(node: Node) -> bool:
    return node.op in ("GRU", "LSTM", "RNN") and b"Relu" not in node.attrs.get("activations", ())


def _clips(graph: Graph, node: Node) -> bool:
    """Whether a node is a narrow Clip, or the second half of one that is spelled with Max."""
    bounds = node.inputs[1:]
    if node.op == "Min" and (first := graph.producer(node.inputs[0])) and first.op == "Max":
        bounds = [*first.inputs[1:], *bounds]
    elif node.op != "Clip":
        return False
    sizes = [np.abs(graph.constants.get(name, np.inf)).max() for name in bounds]
    return len(sizes) == 2 and max(sizes) <= _WIDEST_CLIP
