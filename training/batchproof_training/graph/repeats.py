"""Computing each value once."""

from batchproof_training.graph.structure import Graph


def merge_repeats(graph: Graph, keep: set[str]) -> Graph:
    """The tensors in `keep` stay, under their names."""
    first: dict[object, list[str]] = {}
    same: dict[str, str] = {}
    for node in graph.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        key = node.op, repr(node.attrs), len(node.outputs), *node.inputs
        earlier = first.setdefault(key, node.outputs)
        if keep.isdisjoint(node.outputs):
            same |= zip(node.outputs, earlier, strict=True)
    checks: dict[str, str] = {}
    for name, message in graph.checks.items():
        checks.setdefault(same.get(name, name), message)
    graph.checks = checks
    return graph.pruned()
