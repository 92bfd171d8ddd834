"""Removing every batch norm from a graph, and recording where each one went."""

from dataclasses import dataclass, replace

from batchproof.bundle.stats import NormStats
from batchproof.compiler.analysis.float64 import run_float64
from batchproof.compiler.fold.affine import Affine, DeclinedError, affine_of
from batchproof.compiler.fold.backward import fold_backward
from batchproof.compiler.fold.forward import fold_forward
from batchproof.compiler.ir.execute import relative_error
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.layout import Layouts
from batchproof.compiler.operators.normalization import epsilon
from batchproof.tensors import Tensors


@dataclass(frozen=True)
class Fold:
    norm: Node  # as it is in the source
    into: str = ""  # the layer that took it, if one did
    forward: bool = False
    declined: tuple[str, ...] = ()  # why it could not go back, and then why not forward


def norms_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "BatchNormalization"]


def fold_norms(source: Graph, layouts: Layouts) -> tuple[Graph, list[Fold]]:
    """A graph with the same values and no BatchNormalization."""
    graph = source.copy()
    norms = norms_in(graph)
    affines = {norm: affine_of(graph, norm, layouts[norm.output].rank) for norm in norms}
    folds = {norm: Fold(original) for norm, original in zip(norms, norms_in(source), strict=True)}

    # Norms in a row reach a layer one at a time, the nearest first.
    for norm in norms:
        try:
            layer = fold_backward(graph, layouts, norm, affines[norm])
            folds[norm] = replace(folds[norm], into=str(layer))
        except DeclinedError as reason:
            folds[norm] = replace(folds[norm], declined=(str(reason),))
    for norm in reversed(norms_in(graph)):
        try:
            layer = fold_forward(graph, layouts, norm, affines[norm])
            folds[norm] = replace(folds[norm], into=str(layer), forward=True)
        except DeclinedError as reason:
            folds[norm] = replace(folds[norm], declined=(*folds[norm].declined, str(reason)))
            _keep(graph, layouts, norm, affines[norm])
    return graph.pruned(), list(folds.values())


def _keep(graph: Graph, layouts: Layouts, norm: Node, affine: Affine) -> None:
    dtype, scaled = layouts[norm.output].dtype, graph.fresh("scaled")
    scale = graph.add_constant(affine.along(affine.scale), "scale", dtype)
    shift = graph.add_constant(affine.along(affine.shift), "shift", dtype)
    graph.replace_node(
        norm,
        Node("Mul", [norm.inputs[0], scale], [scaled], name=norm.name),
        Node("Add", [scaled, shift], norm.outputs),
    )


def measure_folds(
    source: Graph, folded: Graph, folds: list[Fold], counts: list[int | None], rows: Tensors
) -> tuple[tuple[NormStats, ...], Tensors, tuple[str, ...]]:
    """Each norm's record, the source's float64 outputs, and the operators that ran in float32.

    A fold's error is measured at the first tensor that both graphs have. `counts` has the number
    of rows behind each norm's statistics.
    """
    shared, narrowed = {name for node in folded.nodes for name in node.outputs}, set[str]()
    points = [_first_shared(source, fold, shared) for fold in folds]
    before = run_float64(source, rows, points, narrowed)
    after = run_float64(folded, rows, points) if folds else {}
    norms = tuple(
        _norm_stats(source, fold, count, relative_error(after[name], before[name]))
        for fold, count, name in zip(folds, counts, points, strict=True)
    )
    return norms, {name: before[name] for name in source.outputs}, tuple(sorted(narrowed))


def _first_shared(source: Graph, fold: Fold, shared: set[str]) -> str:
    name = fold.norm.output
    while name not in shared or (fold.forward and _moves(source, name)):
        name = next(node for node in source.nodes if name in node.inputs).output
    return name


def _moves(graph: Graph, name: str) -> bool:
    node = graph.producer(name)
    return node is not None and node.op == "Reshape"


def _norm_stats(source: Graph, fold: Fold, count: int | None, error: float) -> NormStats:
    norm, outcome = fold.norm, f"folded {'forward' if fold.forward else 'back'} into {fold.into}"
    if not fold.into:
        outcome = f"kept as a multiply and add: {', and '.join(fold.declined)}"
    gamma, beta, mean, variance = (source.wide(name).tolist() for name in norm.inputs[1:])
    name, eps = norm.name or norm.output, epsilon(norm)
    return NormStats(name, mean, variance, gamma, beta, eps, count, bool(fold.into), outcome, error)
