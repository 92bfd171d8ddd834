"""Saying which operators keep a model from being exact, and what can be done about each."""

from collections import defaultdict
from collections.abc import Sequence

from batchproof_training.graph.structure import Node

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


def blame(obstacles: Sequence[tuple[Node, str]]) -> list[str]:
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
    return next(
        (advice for part, advice in _ADVICE.items() if part in node.op),
        "Write it with other operators, or move it out of the model.",
    )
