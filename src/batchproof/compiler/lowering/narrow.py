"""Below full precision: which nodes work in float32, and how their channels are balanced.

Large products with weights become products of bytes, and give float32. What follows them stays in
float32 for as long as a bound on its values shows that nothing can overflow, since kernels differ
on what they make of a NaN. Every other node works in float64, as it does at full precision.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from batchproof.bundle.manifest import Precision
from batchproof.compiler.analysis.sample_rows import spread_out
from batchproof.compiler.exact import grid, quantize
from batchproof.compiler.exact.context import LARGEST_FLOAT32, LARGEST_OPERAND, ByteInput, Narrowing
from batchproof.compiler.ir import portable
from batchproof.compiler.ir.execute import run_rows_apart
from batchproof.compiler.ir.graph import Graph, Node, computed_from
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.lowering.ranges import Measuring, find_bounds
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind, Rounding, Use
from batchproof.tensors import Array, Tensors

_LARGEST_RESULT = 2.0**100
# Below these, a product costs less than the nodes that would make its bytes.
_FEWEST_WEIGHTS, _FEWEST_TERMS = 2**12, 16
# A model gains only if one of those products has this many multiplications a row.
_LEAST_WORK = 2**15
_MEASURED_ROWS = 8
# A product's error grows with the largest value that it reads. That may be this many times an
# ordinary row's largest, which keeps the error within what the precision promises.
_HEADROOM = {"int16": 32.0, "int8": 8.0}
# That limit is for the first product on a row's way. Behind it, and behind token ids, the model
# itself makes some values large: a ResNet's last ones are 40 times larger on photos than on noise.
_MORE_INSIDE = 64.0


def plan_narrowing(
    graph: Graph,
    layouts: Layouts,
    bounds: Mapping[str, float],
    precision: Precision,
    rows: Tensors,
    measuring_graph: Measuring,
    kept_wide: Collection[str],
) -> Narrowing:
    """A product whose first input is in `kept_wide` stays at full precision."""
    if precision == "full":
        return Narrowing()
    wide = {
        node.output
        for node in graph.nodes
        if operator_for(node).kind is Kind.PRODUCT and node.inputs[0] in kept_wide
    }
    products = [n for n in graph.nodes if n.output not in wide and _is_large(graph, layouts, n)]
    work = (layouts[n.output].row_size * _by_channel(graph, n)[0].size for n in products)
    if max(work, default=0) < _LEAST_WORK:
        return Narrowing()
    byte_inputs = _byte_inputs(graph, products, _HEADROOM[precision], rows, measuring_graph)
    limited = {n.output: _result_bound(graph, n, byte_inputs[n.output], bounds) for n in products}
    bounds = find_bounds(graph, layouts, limited)
    narrow: set[str] = set()
    for node in graph.nodes:
        read = [layouts[name] for name in node.inputs if name in narrow]
        follows = any(x.dtype.kind == "f" for x in read) and node.output not in wide
        if node.output in limited or (follows and _fits_float32(Use(node, graph, layouts, bounds))):
            narrow.update(node.outputs)
    return Narrowing(precision, frozenset(narrow), bounds, byte_inputs)


def _fits_float32(use: Use) -> bool:
    """Whether a node has an exact form in float32, and cannot overflow there."""
    node, operator = use.node, operator_for(use.node)
    if not operator.in_float32(use):
        return False
    if operator.kind is Kind.SHAPE:
        return True
    if use.y.dtype != np.float32:
        return False
    if _masks(use.graph, node):
        # The mask is cut to the largest float32, beside which the scores are lost in rounding.
        return node.op == "Where" or min(use.bound(0), use.bound(1)) <= _LARGEST_RESULT
    most = LARGEST_FLOAT32 if operator.rounding is Rounding.NEVER else _LARGEST_RESULT
    return use.bounds[node.output] <= most


def _is_large(graph: Graph, layouts: Layouts, node: Node) -> bool:
    computed = [name for name in node.inputs[1:] if name and name not in graph.constants]
    if node.op not in ("Conv", "Gemm", "MatMul") or node.domain or computed:
        return False
    x, weights = layouts[node.inputs[0]], graph.constants[node.inputs[1]]
    plain = node.attrs.get("group", 1) == 1 and not node.attrs.get("transA")
    checkable = x.from_rows and x.rows_known
    if not (plain and checkable and x.dtype == np.float32 and min(x.rank, weights.ndim) > 1):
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


def _result_bound(graph: Graph, node: Node, fit: ByteInput, bounds: Mapping[str, float]) -> float:
    """The most that a product of bytes gives, for a row that it does not refuse."""
    weights = _by_channel(graph, node) / fit.factors[:, None]
    gain = float(np.abs(weights).max()) * weights[0].size * abs(node.attrs.get("alpha", 1.0))
    bias = bounds.get(node.input(2), 0.0) * abs(node.attrs.get("beta", 1.0))
    return float(fit.limit * gain + bias)


def _byte_inputs(
    graph: Graph,
    products: list[Node],
    headroom: float,
    rows: Tensors,
    measuring_graph: Measuring,
) -> dict[str, ByteInput]:
    """Measure what goes into each product. Those that read one tensor share its bytes."""
    readers = defaultdict(list)
    for node in products:
        readers[node.inputs[0], 1 if node.op == "Conv" else -1].append(node)
    measuring = measuring_graph(graph, [name for name, _ in readers], rows)
    squares, peaks = defaultdict(list), defaultdict(list)
    for values in run_rows_apart(measuring, spread_out(rows, _MEASURED_ROWS)):
        for (name, axis), tap in zip(readers, measuring.outputs, strict=True):
            squares[name, axis].append(_mean_square(values[tap], axis))
            peaks[name, axis].append(np.abs(_channels_last(values[tap], axis)).max(axis=0))
    floats = [spec.name for spec in graph.inputs if np.dtype(spec.dtype).kind == "f"]
    before_any_product = computed_from(
        floats, (node for node in graph.nodes if node not in products)
    )
    found: dict[str, ByteInput] = {}
    for (name, axis), nodes in readers.items():
        weights = [_mean_square(_by_channel(graph, node), 1) for node in nodes]
        factors = _factors(np.array(weights), np.array(squares[name, axis]))
        largest = np.sort((np.array(peaks[name, axis]) * factors).max(axis=1))
        ordinary = float(largest[len(largest) // 2])
        if name not in before_any_product:
            ordinary = max(ordinary, 1.0) * _MORE_INSIDE
        limit = min(max(headroom * ordinary, grid.TINY_FLOAT32), LARGEST_OPERAND)
        found |= {node.output: ByteInput(factors, limit) for node in nodes}
    return found


def _factors(weight_squares: Array, value_squares: Array) -> Array:
    """Even out the channels of a product's input, between the activations and the weights.

    The values that a sum reads share one unit, so a channel that is always large takes the bits of
    the others. With w the RMS of a channel's weights and c its share of the result, w times the RMS
    of its values, it is multiplied by w / sqrt(c), and its weights are divided by the same. A
    channel that was small in these rows counts as ordinary, since it need not be so in others.
    """
    weights = np.sqrt(portable.average(weight_squares))
    shares = weights * np.sqrt(portable.average(value_squares))
    # After a Relu most channels may be zero in a few rows, and then the median is too.
    ordinary = max(np.sort(shares)[len(shares) // 2], float(portable.average(shares)), grid.TINY)
    factors = weights / np.sqrt(np.maximum(shares, ordinary))
    factors = np.maximum(factors / max(factors.max(), grid.TINY), 2.0**-60)
    return np.asarray(factors.astype(np.float32), np.float64)


def _mean_square(x: Array, axis: int) -> Array:
    by_channel = _channels_last(x, axis)
    return portable.average(by_channel * by_channel)


def _channels_last(x: Array, axis: int) -> Array:
    return np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]).astype(np.float64)
