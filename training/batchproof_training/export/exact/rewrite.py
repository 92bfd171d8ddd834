"""The pass itself: every node in its exact form, between a widening and a narrowing."""

from dataclasses import dataclass

import numpy as np

from batchproof_training.export.exact import activations, dense, elementwise, reductions, windows
from batchproof_training.export.exact.context import Context, NoExactFormError
from batchproof_training.export.exact.optimiser import dodge_optimiser
from batchproof_training.graph.builder import Value
from batchproof_training.graph.layout import Layouts
from batchproof_training.graph.structure import Graph, Node

FAMILIES = {
    "Products": dense.RULES,
    "Convolution and pooling": windows.RULES,
    "Within a row": reductions.RULES,
    "Activations": activations.RULES,
    "Arithmetic": elementwise.RULES,
    "Comparisons": elementwise.COMPARISONS,
    "Shapes": elementwise.MOVES,
}
RULES = {op: rule for family in FAMILIES.values() for op, rule in family.items()}

_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@dataclass(frozen=True)
class ExactGraph:
    graph: Graph
    # The outputs before they are narrowed. A last cast hides nearly every difference, so checks
    # compare these.
    wide_outputs: list[str]


def make_exact(source: Graph, layouts: Layouts, *, split: bool = False) -> ExactGraph:
    """Raises `NoExactFormError`, naming every node that stands in the way."""
    context = Context(source, layouts, split=split)
    for spec in source.inputs:
        value = Value(context.builder, spec.name)
        narrow = spec.dtype in ("float16", "float32")
        context.values[spec.name] = value.cast(np.float64) if narrow else value

    obstacles = []
    for node in source.nodes:
        try:
            results = _rewrite(context, node)
        except NoExactFormError as reason:
            obstacles.append(f"{node} ({reason})" if str(reason) else str(node))
            results = [Value(context.builder, "")] * len(node.outputs)
        context.values |= zip(node.outputs, results, strict=False)
    if obstacles:
        more = f", and {len(obstacles) - 5} more" if len(obstacles) > 5 else ""
        raise NoExactFormError(f"there is no exact form for {', '.join(obstacles[:5])}{more}")
    wide_outputs = [_finish(context, name) for name in source.outputs]
    dodge_optimiser(context.builder.graph)
    return ExactGraph(context.builder.graph.pruned(), wide_outputs)


def _rewrite(context: Context, node: Node) -> list[Value]:
    if node.domain or node.op not in RULES or node.attrs.get("mode") == b"wrap":
        raise NoExactFormError
    result = RULES[node.op](context, node)
    return [result] if isinstance(result, Value) else list(result)


def _finish(context: Context, name: str) -> str:
    """Narrow an output to its declared type, and return the name that it had before."""
    y, layout = context.value(name), context.layouts[name]
    if layout.dtype.kind != "f":
        if context.faults and all(
            context.layouts[o].dtype.kind != "f" for o in context.source.outputs
        ):
            raise NoExactFormError(
                "a value can overflow, and no output is a float that can show it"
            )
        context.builder.name_output(y.op("Identity"), name)
        return name
    for fault in context.faults:
        y = y - fault.reshape(-1, *[1] * (layout.rank - 1))
    # Max(-0, 0) is either zero, and a processor may or may not flush subnormals. This settles both.
    y = wide = abs(y).op("Less", _SMALLEST_NORMAL).op("Where", 0.0, y)
    if layout.dtype == np.float16:  # Runtimes differ on whether they round once or twice.
        y = y.cast(np.float32)
    context.builder.name_output(y.cast(layout.dtype), name)
    return wide.name
