"""Every node in its exact form, between a widening and a narrowing."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Precision
from batchproof.compiler.analysis.batch_axis import find_layouts
from batchproof.compiler.analysis.float32_steps import Roundings, find_roundings
from batchproof.compiler.exact.context import Context, Narrowing, NoExactFormError
from batchproof.compiler.fold.batch_norms import fold_norms
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.graph import Graph, Node, merge_repeats
from batchproof.compiler.ir.row_checks import UnknownRowsError, require_zero
from batchproof.compiler.lowering.narrow import plan_narrowing
from batchproof.compiler.lowering.optimiser import dodge_optimiser, shape_scalars
from batchproof.compiler.lowering.ranges import find_bounds, ordinary_sizes
from batchproof.compiler.operators import operator_for
from batchproof.tensors import Tensors

# Sums are made with numbers far larger than their terms, and those must not overflow.
_LARGEST_INPUT = 1e100
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)

# By a part of the operator's name.
_ADVICE = {
    "uantiz": "Export the model before it is quantised.",
    "QLinear": "Export the model before it is quantised.",
    "Integer": "Export the model before it is quantised.",
    "Einsum": "Write it as MatMul and Transpose.",
    "If": "Trace the model, so that the branch is chosen at export.",
    "Loop": "Trace the model, so that the loop is unrolled at export.",
    "Scan": "Trace the model, so that the loop is unrolled at export.",
    "SVM": "Use a linear model or trees.",
}


@dataclass(frozen=True)
class ExactGraph:
    graph: Graph
    # The outputs before they are narrowed. A last cast hides nearly every difference, so checks
    # compare these.
    wide_outputs: list[str]
    precision: Precision  # full, whatever was asked for, if no product is large enough for bytes
    narrow_nodes: Collection[str] = ()


def make_exact(
    source: Graph,
    rows: Tensors,
    *,
    split: bool = False,
    precision: Precision = "full",
    kept_wide: Collection[str] = (),
) -> ExactGraph:
    """Raises `NoExactFormError`, naming every node that stands in the way."""
    layouts = find_layouts(source, rows)
    bounds = find_bounds(source, layouts)
    ordinary = ordinary_sizes(source, layouts, rows, bounds, measuring_graph)
    narrowing = plan_narrowing(source, layouts, bounds, precision, rows, measuring_graph, kept_wide)
    return _rewrite_graph(Context(source, layouts, bounds, ordinary, narrowing, split=split))


def measuring_graph(source: Graph, names: Sequence[str], rows: Tensors) -> Graph:
    """A graph whose outputs are the named tensors, in order, with the same bits on any processor.

    It refuses no row for its size, so it needs no measurements itself. Where there is no exact
    form, the model will be served in float32, and is measured in that too.
    """
    graph = source.copy()
    taps = [Node("Identity", [name], [graph.fresh("measured")]) for name in names]
    graph.nodes += taps
    graph = graph.pruned([tap.output for tap in taps])
    folded, _ = fold_norms(graph, find_layouts(graph, rows))
    layouts = find_layouts(folded, rows)
    context = Context(folded, layouts, dict.fromkeys(layouts, 0.0), {}, Narrowing(), split=True)
    try:
        return _rewrite_graph(context).graph
    except NoExactFormError:
        return graph


def _rewrite_graph(context: Context) -> ExactGraph:
    source = context.source
    for spec in source.inputs:
        value = Value(context.builder, spec.name)
        narrow = spec.dtype in ("float16", "float32")
        context.values[spec.name] = value.cast(np.float64) if narrow else value
        if spec.dtype == "float64":
            large = abs(value).op("Greater", _LARGEST_INPUT).op("Where", 1.0, 0.0)
            message = f"A value of {spec.name!r} is over {_LARGEST_INPUT:.0e}, the limit."
            require_zero(large, context.layouts[spec.name], message)

    roundings = find_roundings(source, {name: x.dtype for name, x in context.layouts.items()})
    obstacles: list[tuple[Node, str]] = []
    for node in source.nodes:
        context.is_narrow = node.output in context.narrowing.nodes
        checked = len(context.builder.graph.checks)
        try:
            results = _rewrite(context, node, roundings)
        except NoExactFormError as reason:
            obstacles.append((node, str(reason)))
            results = [Value(context.builder, "")] * len(node.outputs)
        if context.is_narrow:
            _widen_checks(context.builder, checked)
        context.values |= zip(node.outputs, results, strict=False)
        if node.output in source.checks:
            context.builder.graph.checks[results[0].name] = source.checks[node.output]
    if obstacles:
        raise NoExactFormError(*_describe_obstacles(obstacles))
    context.is_narrow = False
    wide_outputs = [_finish(context, name) for name in source.outputs]
    graph = merge_repeats(context.builder.graph, {*wide_outputs, *source.outputs})
    shape_scalars(graph)
    dodge_optimiser(graph)
    narrowing = context.narrowing
    return ExactGraph(graph.pruned(), wide_outputs, narrowing.precision, narrowing.nodes)


def _rewrite(context: Context, node: Node, roundings: Roundings) -> list[Value]:
    lower = operator_for(node).lower
    if lower is None:
        raise NoExactFormError
    try:
        result = lower(context, node)
        results = [result] if isinstance(result, Value) else result
        return [
            _as_rounded(context, roundings, node, name, value)
            for name, value in zip(node.outputs, results, strict=False)
        ]
    except UnknownRowsError:
        raise NoExactFormError(
            "it needs a check, and its values cannot be traced to rows"
        ) from None


def _widen_checks(builder: Builder, first: int) -> None:
    checks = builder.graph.checks
    for name in list(checks)[first:]:
        checks[Value(builder, name).cast(np.float64).name] = checks.pop(name)


def _as_rounded(
    context: Context, roundings: Roundings, node: Node, name: str, value: Value
) -> Value:
    """A result as the source rounds it, if it leads to a decision."""
    if name in roundings.types and not context.is_narrow:
        value = value.each(lambda x: _narrowed(x, roundings.types[name]).cast(np.float64))
    # That rounding can overflow, which is harmless only in a comparison.
    if name in roundings.reused and not context.has_infinity:
        largest = float(np.finfo(context.layouts[name].dtype).max)
        if context.bounds[name] > largest:  # NaN passes: it is a missing value, bound for a tree.
            context.require(abs(value).op("Greater", largest).op("Not"), node)
    return value


def _narrowed(x: Value, dtype: np.dtype[Any]) -> Value:
    """Runtimes differ on whether they round once or twice on the way to float16."""
    return (x.cast(np.float32) if dtype == np.float16 else x).cast(dtype)


def _finish(context: Context, name: str) -> str:
    """Narrow an output to its declared type, and return the name that it had before."""
    y, layout = context.value(name), context.layouts[name]
    if layout.dtype.kind != "f":
        context.builder.name_output(y.op("Identity"), name)
        return name
    # Max(-0, 0) is either zero, and a processor may or may not flush subnormals. This settles both.
    y = wide = abs(y).op("Less", _SMALLEST_NORMAL).op("Where", 0.0, y)
    context.builder.name_output(_narrowed(y, layout.dtype), name)
    return wide.name


def _describe_obstacles(obstacles: Sequence[tuple[Node, str]]) -> list[str]:
    """A summary, then a line for each operator and reason."""
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node, reason in obstacles:
        groups[node.op, reason].append(node)
    names = [str(nodes[0]) if len(obstacles) == 1 else op for (op, _), nodes in groups.items()]
    lines = [f"there is no exact form for {', '.join(dict.fromkeys(names))}"]
    for (op, reason), (first, *others) in groups.items():
        where = f"{len(others) + 1} nodes, from" if others else "at"
        why = f", since {reason}" if reason else ""
        lines.append(
            f"  {op}, {where} {first.name or first.output!r}{why}. {_advice(first, reason)}"
        )
    return lines


def _advice(node: Node, reason: str) -> str:
    if node.domain == "com.microsoft":
        return "Export the file as the framework wrote it, before onnxruntime optimised it."
    if reason:
        return "Use it without that."
    for part, advice in _ADVICE.items():
        if part in node.op:
            return advice
    return "Write it with other operators, or move it out of the model."
