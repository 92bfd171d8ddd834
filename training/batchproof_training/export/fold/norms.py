"""Removing every batch norm from a graph, and recording where each one went."""

from dataclasses import dataclass

from batchproof_training.export.fold.affine import Affine, DeclinedError, affine_of
from batchproof_training.export.fold.backward import fold_backward
from batchproof_training.export.fold.forward import fold_forward
from batchproof_training.graph.layout import Layouts
from batchproof_training.graph.structure import Graph, Node


@dataclass(frozen=True)
class Fold:
    norm: Node  # as it is in the source
    folded: bool
    outcome: str


def norms_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "BatchNormalization"]


def fold_norms(source: Graph, layouts: Layouts) -> tuple[Graph, list[Fold]]:
    """A graph with the same values and no BatchNormalization."""
    graph = source.copy()
    norms = norms_in(graph)
    affines = {norm: affine_of(graph, norm, layouts[norm.output].rank) for norm in norms}
    outcomes: dict[Node, tuple[bool, str]] = {}

    # Norms in a row reach a layer one at a time, the nearest first.
    for norm in norms:
        try:
            layer = fold_backward(graph, layouts, norm, affines[norm])
            outcomes[norm] = True, f"folded back into {layer}"
        except DeclinedError as reason:
            outcomes[norm] = False, str(reason)
    for norm in reversed(norms_in(graph)):
        try:
            layer = fold_forward(graph, layouts, norm, affines[norm])
            outcomes[norm] = True, f"folded forward into {layer}"
        except DeclinedError as reason:
            outcomes[norm] = False, f"kept as a multiply and add: {outcomes[norm][1]}, and {reason}"
            _keep(graph, layouts, norm, affines[norm])

    pairs = zip(norms_in(source), norms, strict=True)
    return graph.pruned(), [Fold(original, *outcomes[norm]) for original, norm in pairs]


def _keep(graph: Graph, layouts: Layouts, norm: Node, affine: Affine) -> None:
    dtype, scaled = layouts[norm.output].dtype, graph.fresh("scaled")
    scale = graph.add_constant(affine.along(affine.scale), "scale", dtype)
    shift = graph.add_constant(affine.along(affine.shift), "shift", dtype)
    graph.replace_node(
        norm,
        Node("Mul", [norm.inputs[0], scale], [scaled], name=norm.name),
        Node("Add", [scaled, shift], norm.outputs),
    )
