"""Removing every batch norm from a graph, and recording where each one went."""

from dataclasses import dataclass

import msgspec

from batchproof.bundle.stats import NormStats
from batchproof.compiler.analysis.layout import Layouts
from batchproof.compiler.draft import Draft
from batchproof.compiler.fold.affine import Affine, DeclinedError, affine_of, epsilon
from batchproof.compiler.fold.backward import fold_backward
from batchproof.compiler.fold.forward import fold_forward
from batchproof.compiler.ir.evaluate import relative_error, run_float64
from batchproof.compiler.ir.graph import Graph, Node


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


def fold_and_measure(draft: Draft) -> None:
    """Each fold's error is measured in float64, at the first tensor that both graphs have."""
    draft.served, folds = fold_norms(draft.source, draft.layouts)
    shared = {name for node in draft.served.nodes for name in node.outputs}
    points = [_first_shared(draft.source, fold, shared) for fold in folds]
    narrowed: set[str] = set()
    before = run_float64(draft.source, draft.sample, points, narrowed)
    after = run_float64(draft.served, draft.sample, points) if folds else {}
    norms = [
        _norm_stats(draft, fold, relative_error(after[name], before[name]))
        for fold, name in zip(folds, points, strict=True)
    ]
    draft.stats = msgspec.structs.replace(
        draft.stats, norms=tuple(norms), float32_reference=tuple(sorted(narrowed))
    )
    draft.truth = {name: before[name] for name in draft.source.outputs}


def _first_shared(source: Graph, fold: Fold, shared: set[str]) -> str:
    name, forward = fold.norm.output, fold.outcome.startswith("folded forward")
    while name not in shared or (forward and _moves(source, name)):
        name = next(node for node in source.nodes if name in node.inputs).output
    return name


def _moves(graph: Graph, name: str) -> bool:
    node = graph.producer(name)
    return node is not None and node.op == "Reshape"


def _norm_stats(draft: Draft, fold: Fold, error: float) -> NormStats:
    norm = fold.norm
    gamma, beta, mean, variance = (draft.source.wide(name).tolist() for name in norm.inputs[1:])
    count = draft.norm_counts.get(norm.output, draft.stats.rows)
    name, eps = norm.name or norm.output, epsilon(norm)
    return NormStats(
        name, mean, variance, gamma, beta, eps, count, fold.folded, fold.outcome, error
    )
