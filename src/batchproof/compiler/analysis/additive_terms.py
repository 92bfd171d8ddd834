"""Finding that a model is a sum of trees and linear terms, for which reasons can be exact.

    columns -> features, each from one column -> trees -> a weighted sum -> sigmoid, softmax or exp

The first part is kept as a graph, the trees as arrays, and the sum as its coefficients.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from batchproof.bundle.basis import Scale, Terms, Trees
from batchproof.bundle.manifest import TensorSpec
from batchproof.compiler.analysis.batch_axis import find_layouts
from batchproof.compiler.analysis.float64 import run_float64
from batchproof.compiler.frontend.column_tags import follow, input_tags
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.forest import Forest
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import SIZES, Layouts
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Kind, Rounding
from batchproof.tensors import Array, Tensors, take

_LINKS: dict[str, Scale] = {"Sigmoid": "log-odds", "Softmax": "margin", "Exp": "log"}
# What converters put after a link: 1 - p, and a division by the probabilities' sum.
_AFTER_LINK = {"Abs", "Cast", "Div", "Equal", "Mul", "ReduceSum", "Sub", "Where"}
_PROBED_VALUES = 2**20


def find_terms(graph: Graph, output: TensorSpec, rows: Tensors) -> Terms | None:
    """What follows the sum is only recognised by its operators, so try the result on rows."""
    graph = graph.pruned([output.name])
    layouts = find_layouts(graph, rows)
    owners = _owners(graph, layouts)
    sums = _sums(graph, layouts, owners)
    found = _link(graph, layouts, output.name, sums.keys() | owners.keys())
    if found is None:
        return None
    total, scale = found

    needed = {total}
    for node in reversed(graph.nodes):
        if needed & sums.keys() & {*node.outputs}:
            needed.update(name for name in node.inputs if _from_rows(layouts, name))
    forests = [node for name, node in sums.items() if name in needed and _is_forest(node)]
    features, targets = [name for name in owners if name in needed], [n.output for n in forests]
    if not all(layouts[name].rows_first for name in (*features, *targets, total)):
        return None

    bias, weights = _coefficients(graph, layouts, [*features, *targets], sums, total, rows)
    to_scores = _to_scores(scale, len(bias), output.size)
    if to_scores is None:
        return None
    bias, weights = bias @ to_scores, weights @ to_scores
    columns = np.concatenate([owners[name].max(axis=0).ravel() for name in features])
    linear, from_targets = np.split(weights, [len(columns)])
    starts = np.cumsum([0, *(layouts[name].row_size for name in features)])
    return Terms(
        "log-odds" if scale == "margin" and output.size == 2 else scale,
        _features_graph(graph, features, len(columns)),
        np.maximum(columns, 0).astype(np.int32),
        bias,
        linear,
        _trees(forests, [starts[features.index(node.inputs[0])] for node in forests]),
        from_targets,
    )


def _from_rows(layouts: Layouts, name: str) -> bool:
    return bool(name) and (name not in layouts or layouts[name].from_rows)


def _is_forest(node: Node) -> bool:
    return operator_for(node).kind is Kind.TREES


def _owners(graph: Graph, layouts: Layouts) -> dict[str, Array]:
    """The tensors in which no value has two columns behind it, with each value's column, or -1."""

    def constant(name: str) -> Array | None:
        return None if _from_rows(layouts, name) else layouts[name].values[0]

    tagged = input_tags(graph.inputs, SIZES[0])
    for node in graph.nodes:
        # The features' graph is run as it is, so each step must round one way on every machine.
        if operator_for(node).rounding is not Rounding.VARIES and _from_rows(layouts, node.output):
            made = follow(node, tagged, constant, graph.opsets)
            tagged |= {name: x for name, x in made.items() if x.placed}
    return {name: x.columns for name, x in tagged.items()}


def _sums(graph: Graph, layouts: Layouts, owners: dict[str, Array]) -> dict[str, Node]:
    """The tensors that are weighted sums of features and of trees over features."""
    sums: dict[str, Node] = {}
    for node in graph.nodes:
        read = [name for name in node.reads() if _from_rows(layouts, name)]
        if not read or node.output in owners or not (sums.keys() | owners.keys()) >= set(read):
            continue
        if _is_forest(node):
            linear = read[0] in owners and node.attrs["aggregate_function"] == b"SUM"
        else:
            linear = operator_for(node).is_linear_in(node, read)
        if linear and all(layouts[name].dtype.kind == "f" for name in (*read, *node.outputs)):
            sums |= {name: node for name in node.outputs if name not in owners}
    return sums


def _link(
    graph: Graph, layouts: Layouts, output: str, additive: set[str]
) -> tuple[str, Scale] | None:
    """The one sum that the output comes from, and what it is to the output."""
    needed, steps = {output}, []
    for node in reversed(graph.nodes):
        if (needed - additive) & {*node.outputs}:
            needed.update(name for name in node.reads() if _from_rows(layouts, name))
            steps.append(node)
    if len(totals := needed & additive) != 1:
        return None
    if not steps:
        return output, "output"
    *after, link = steps
    known = all(node.op in _AFTER_LINK or operator_for(node).moves for node in after)
    if link.op not in _LINKS or not known:
        return None
    return totals.pop(), _LINKS[link.op]


def _to_scores(scale: Scale, sums: int, scores: int) -> Array | None:
    """The matrix that takes the sums to a score for each of the output's values."""
    if (scale, sums, scores) == ("log-odds", 1, 2):
        return np.array([[-1.0, 1.0]])
    if (scale, sums, scores) == ("margin", 2, 2):
        return np.array([[1.0, -1.0], [-1.0, 1.0]])
    return np.eye(sums) if sums == scores else None


def _coefficients(
    graph: Graph,
    layouts: Layouts,
    terms: Sequence[str],
    sums: dict[str, Node],
    total: str,
    rows: Tensors,
) -> tuple[Array, Array]:
    """The sum where every term is zero, and how it grows with each of the terms' values."""
    graph = graph.copy()
    free = {name: graph.fresh("term") for name in terms}
    for node in graph.nodes:
        if sums.keys() & {*node.outputs}:
            node.inputs = [free.get(name, name) for name in node.inputs]
    specs = [TensorSpec(free[n], layouts[n].dtype.name, layouts[n].shapes[0][1:]) for n in terms]
    graph = replace(graph, inputs=[*graph.inputs, *specs]).pruned([free.get(total, total)])
    ends = np.cumsum([spec.size for spec in specs])
    # The first row is all zeros, and each of the others moves one value by a step. A step this
    # long leaves the bias no part in the slope's rounding.
    step, chunk, results = 2.0**64, max(1, _PROBED_VALUES // ends[-1]), []
    for first in range(-1, ends[-1], chunk):
        steps = step * np.eye(min(chunk, ends[-1] - first), ends[-1], first)
        parts = zip(specs, np.split(steps, ends[:-1], axis=1), strict=True)
        feed = {spec.name: part.reshape(-1, *spec.shape) for spec, part in parts}
        (result,) = run_float64(graph, take(rows, [0] * len(steps)) | feed).values()
        results.append(result.reshape(len(steps), -1))
    bias, grown = np.split(np.concatenate(results), [1])
    return _shortened(bias[0]), _shortened((grown - bias) / step)


def _shortened(values: Array) -> Array:
    """To 36 bits. Two products in a row leave last bits that depend on the machine."""
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.round(np.ldexp(fraction, 36)), exponent - 36))


def _features_graph(graph: Graph, features: Sequence[str], size: int) -> bytes:
    graph = graph.copy()
    builder = Builder(graph, np.float32)
    flat = [Value(builder, name).op("Flatten").cast(np.float64) for name in features]
    joined = builder.concat(flat, axis=1).name
    return graph.pruned([joined]).to_bytes([TensorSpec(joined, "float64", (size,))], {})


def _trees(forests: Sequence[Node], first_features: Sequence[int]) -> Trees | None:
    parts, nodes, targets = [], 0, 0
    for node, first in zip(forests, first_features, strict=True):
        attrs, forest = node.attrs, Forest.read(node.attrs)
        modes, missing = np.array(attrs["nodes_modes"]), attrs["nodes_missing_value_tracks_true"]
        limit = numpy_helper.to_array(attrs["nodes_values_as_tensor"])
        # Each test becomes one for a range. NEQ is EQ with its sides swapped.
        low = np.where(modes == b"BRANCH_GT", np.nextafter(limit, np.inf), limit)
        low[np.isin(modes, [b"BRANCH_LEQ", b"BRANCH_LT"])] = -np.inf
        high = np.where(modes == b"BRANCH_LT", np.nextafter(limit, -np.inf), limit)
        high[np.isin(modes, [b"BRANCH_GTE", b"BRANCH_GT"])] = np.inf
        swapped = modes == b"BRANCH_NEQ"
        parts.append((
            nodes + np.sort(forest.roots),
            first + np.where(modes == b"LEAF", 0, attrs["nodes_featureids"]),
            low,
            high,
            np.array(missing, bool) ^ swapped,
            nodes + np.where(swapped, forest.false, forest.true),
            nodes + np.where(swapped, forest.true, forest.false),
            nodes + forest.leaf,
            targets + forest.target,
            forest.weight,
        ))  # fmt: skip
        nodes, targets = nodes + len(modes), targets + attrs["n_targets"]
    if not parts:
        return None
    arrays = map(np.concatenate, zip(*parts, strict=True))
    return Trees(*(x.astype(np.int32) if x.dtype.kind == "i" else x for x in arrays))
