"""Below full precision: which nodes work in float32, and how their channels are balanced.

Large products with weights become products of bytes, and give float32. What follows them stays in
float32 for as long as a bound on its values shows that nothing can overflow, since kernels differ
on what they make of a NaN. Every other node works in float64, as it does at full precision.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf, prod, sqrt

import numpy as np

from batchproof.bundle.manifest import Precision
from batchproof.compiler.analysis.sample_rows import spread_out
from batchproof.compiler.exact import grid, quantize
from batchproof.compiler.ir import portable
from batchproof.compiler.ir.evaluate import run_rows_apart
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.lowering.ranges import Measuring
from batchproof.tensors import Array, Tensors

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# A product of bytes refuses a row with a value over this, unless its bound rules that out.
LARGEST_OPERAND = 2.0**40
_LARGEST_RESULT, _LARGEST_SQUARED = 2.0**100, 2.0**50
# Below these, a product costs less than the nodes that would make its bytes.
_FEWEST_WEIGHTS, _FEWEST_TERMS = 2**12, 16
# A model gains only if one of those products has this many multiplications a row.
_LEAST_WORK = 2**15
_MEASURED_ROWS = 8
# Their results are no larger than the largest of their operands.
_PICKS = {
    "Abs", "Clip", "Concat", "Expand", "Flatten", "Gather", "Identity", "Max", "MaxPool", "Min",
    "Neg", "Relu", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Tile", "Transpose",
    "Unsqueeze", "Where",
}  # fmt: skip
_FRACTIONS = {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Tanh"}
_NORMS = {"LayerNormalization", "RMSNormalization"}


@dataclass(frozen=True)
class Narrowing:
    """At full precision it is empty. Nodes are known by their first output."""

    precision: Precision = "full"
    nodes: frozenset[str] = frozenset()
    bounds: dict[str, float] = field(default_factory=dict)  # on the magnitudes in a tensor
    # For each product of bytes, what the channels of its input are multiplied by.
    factors: dict[str, Array] = field(default_factory=dict)


def plan(
    graph: Graph,
    layouts: Layouts,
    precision: Precision,
    rows: Tensors,
    exactly: Measuring,
) -> Narrowing:
    products = [
        node for node in graph.nodes if precision != "full" and _is_large(graph, layouts, node)
    ]
    work = (layouts[n.output].row_size * _by_channel(graph, n)[0].size for n in products)
    if max(work, default=0) < _LEAST_WORK:
        return Narrowing()
    factors = _factors(graph, products, rows, exactly)
    bounds: dict[str, float] = defaultdict(lambda: inf)
    for name, value in graph.constants.items():
        if value.dtype.kind == "f":
            bounds[name] = float(np.abs(value).max(initial=0))
    narrow = set[str]()
    for node in graph.nodes:
        floats = [n for n in node.inputs if n in layouts and layouts[n].dtype.kind == "f"]
        sizes = [bounds[name] for name in floats]
        if masks := _masks(graph, node):
            sizes = [min(size, LARGEST_FLOAT32) for size in sizes]
        bound = _bound(graph, layouts, node, sizes, factors.get(node.output))
        bounds |= dict.fromkeys(node.outputs[: None if node.op in _PICKS else 1], bound)
        # Beside the largest float32, anything up to the largest result is lost in rounding.
        most = LARGEST_FLOAT32 + _LARGEST_RESULT if masks or node.op in _PICKS else _LARGEST_RESULT
        follows = not narrow.isdisjoint(floats) and _has_narrow_form(graph, layouts, node, sizes)
        if node.output in factors or (follows and bound <= most):
            narrow.update(node.outputs)
    return Narrowing(precision, frozenset(narrow), dict(bounds), factors)


def _is_large(graph: Graph, layouts: Layouts, node: Node) -> bool:
    computed = [name for name in node.inputs[1:] if name and name not in graph.constants]
    if node.op not in ("Conv", "Gemm", "MatMul") or node.domain or computed:
        return False
    x, weights = layouts[node.inputs[0]], graph.constants[node.inputs[1]]
    plain = node.attrs.get("group", 1) == 1 and not node.attrs.get("transA")
    if not (plain and x.from_rows and x.dtype == np.float32 and min(x.rank, weights.ndim) > 1):
        return False
    return bool(
        np.abs(weights).max(initial=0) <= LARGEST_OPERAND
        and weights.size >= _FEWEST_WEIGHTS
        and _FEWEST_TERMS <= _by_channel(graph, node)[0].size <= quantize.MOST_TERMS
    )


def _by_channel(graph: Graph, node: Node) -> Array:
    """A product's weights as [outputs, channels, taps]."""
    weights = graph.constants[node.inputs[1]]
    if node.op == "Conv":
        return weights.reshape(*weights.shape[:2], -1)
    weights = weights if node.attrs.get("transB") else weights.swapaxes(-1, -2)
    return weights.reshape(-1, weights.shape[-1], 1)


def _masks(graph: Graph, node: Node) -> bool:
    """Whether a node hides scores from a softmax, which it does with numbers of any size."""
    reader = node.op in ("Add", "Where") and graph.only_reader(node.output)
    return bool(reader and reader.op == "Softmax")


def _bound(
    graph: Graph, layouts: Layouts, node: Node, sizes: list[float], factors: Array | None
) -> float:
    """The most that a node can give, if its float operands are no larger than `sizes`."""
    if node.op in _FRACTIONS or (node.op == "Cast" and layouts[node.inputs[0]].dtype.kind == "b"):
        return 1.0
    if node.op in _NORMS:
        terms = prod(layouts[node.inputs[0]].shapes[0][node.attrs.get("axis", -1) :])
        return 2 * sqrt(terms) * sizes[1] + sum(sizes[2:])
    if factors is not None:
        weights = _by_channel(graph, node) / factors[:, None]
        reach = float(np.abs(weights).max()) * weights[0].size * abs(node.attrs.get("alpha", 1.0))
        bias = sum(sizes[2:]) * abs(node.attrs.get("beta", 1.0))
        return float(min(sizes[0], LARGEST_OPERAND) * reach + bias)
    if not sizes or inf in sizes:
        return inf
    match node.op:
        case "Add" | "Sub":
            return sum(sizes)
        case "Mul":
            return prod(sizes)
        case "MatMul":
            return prod(sizes) * layouts[node.inputs[0]].terms([-1])
        case "Div" if node.inputs[1] in graph.constants:
            least = float(np.abs(graph.constants[node.inputs[1]]).min())
            return sizes[0] / least if least else inf
    return max(sizes) if node.op in (*_PICKS, "Cast", "Gelu") else inf


def _has_narrow_form(graph: Graph, layouts: Layouts, node: Node, sizes: list[float]) -> bool:
    if node.domain or (node.op != "Shape" and layouts[node.output].dtype != np.float32):
        return False
    if node.op not in ("MatMul", "Softmax", *_NORMS):
        plain = node.op in (*_PICKS, "Add", "Cast", "Div", "Gelu", "Mul", "Sub")
        return plain and node.attrs.get("approximate") != b"tanh"
    x, axis = layouts[node.inputs[0]], node.attrs.get("axis", -1)
    if axis % x.rank != x.rank - 1 or x.terms([-1]) > grid.MOST_FLOAT32_TERMS:
        return False
    if node.op == "Softmax":
        return is_attention(graph, node.output)
    if node.op == "MatMul" and not graph.constants.keys().isdisjoint(node.inputs):
        return False
    return max(sizes) <= _LARGEST_SQUARED and node.attrs.get("epsilon", 1) >= grid.TINY_FLOAT32 / 2


def is_attention(graph: Graph, name: str) -> bool:
    """Whether a tensor goes only into products, perhaps by way of a mask or another shape."""
    readers = [node for node in graph.nodes if name in node.inputs]
    return name not in graph.outputs and all(
        node.op in ("IsNaN", "MatMul", "Shape")
        or (node.op in ("Reshape", "Where") and is_attention(graph, node.output))
        for node in readers
    )


def _factors(
    graph: Graph, products: list[Node], rows: Tensors, exactly: Measuring
) -> dict[str, Array]:
    """Even out the channels of each product's input, between the activations and the weights.

    The values that a sum reads share one unit, so a channel that is always large takes the bits of
    the others. With w the RMS of a channel's weights and c its share of the result, w times the RMS
    of its values, it is multiplied by w / sqrt(c), and its weights are divided by the same. A
    channel that was small in these rows counts as ordinary, since it need not be so in others.
    """
    readers = defaultdict(list)
    for node in products:
        readers[node.inputs[0], 1 if node.op == "Conv" else -1].append(node)
    squares, measuring = defaultdict(list), exactly(graph, [name for name, _ in readers], rows)
    for values in run_rows_apart(measuring, spread_out(rows, _MEASURED_ROWS)):
        for (name, axis), tap in zip(readers, measuring.outputs, strict=True):
            squares[name, axis].append(_mean_square(values[tap], axis))
    factors: dict[str, Array] = {}
    for key, nodes in readers.items():
        weights = np.sqrt(
            portable.average(np.array([_mean_square(_by_channel(graph, n), 1) for n in nodes]))
        )
        shares = weights * np.sqrt(portable.average(np.array(squares[key])))
        shares = np.maximum(
            shares, max(np.sort(shares)[len(shares) // 2], shares.max() / 2**10, grid.TINY)
        )
        found = weights / np.sqrt(shares)
        found = np.maximum(found / max(found.max(), grid.TINY), 2.0**-60).astype(np.float32)
        factors |= {node.output: found.astype(np.float64) for node in nodes}
    return factors


def _mean_square(x: Array, axis: int) -> Array:
    by_channel = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]).astype(np.float64)
    return portable.average(by_channel * by_channel)
