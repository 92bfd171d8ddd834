"""Folding a draft's norms, and recording what that did to its values."""

import msgspec

from batchproof.bundle.stats import NormStats
from batchproof_training.export.draft import Draft
from batchproof_training.export.fold.affine import epsilon
from batchproof_training.export.fold.norms import Fold, fold_norms
from batchproof_training.graph.evaluate import relative_error, run_float64
from batchproof_training.graph.structure import Graph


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
