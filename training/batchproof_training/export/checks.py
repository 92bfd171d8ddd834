"""What export demands of its own result before it writes anything."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchproof.tensors import Tensors, changed_rows, count_rows, join, split, take
from batchproof_training.export.draft import Draft
from batchproof_training.export.exact.rewrite import ExactGraph
from batchproof_training.graph.evaluate import relative_error, run_graph, run_reference
from batchproof_training.graph.structure import Graph

# RMS error against the unfolded network in float64, relative to each output's RMS.
LIMITS = {"exact": 1e-5, "float32": 1e-3}
# The share of whole-number outputs, such as labels, that may fall the other side of a tie.
_TIES = 0.02


def measure(graph: Graph, draft: Draft) -> tuple[float, int]:
    """The error on the sample's rows that the graph answers, and how many it refuses."""
    outputs = run_graph(
        replace(graph, outputs=[*graph.outputs, *graph.checks]), draft.sample, draft.run_rows
    )
    refused = np.zeros(count_rows(draft.sample), bool)
    for name in graph.checks:
        refused |= outputs.pop(name)[:, 0] != 0
    if 2 * refused.sum() > len(refused):
        return np.inf, int(refused.sum())
    return _error(take(outputs, ~refused), take(draft.truth, ~refused)), int(refused.sum())


def _error(outputs: Tensors, truth: Tensors) -> float:
    errors = [0.0]
    for name, ours in outputs.items():
        if ours.dtype.kind == "f":
            wide = ours.astype(np.float64)
            if ours.dtype == np.float16:  # It is not blamed for being one.
                half = np.abs(np.spacing(ours)).astype(np.float64) / 2
                wide = truth[name].clip(wide - half, wide + half)
            errors.append(relative_error(wide, truth[name]))
        elif (share := float(np.mean(ours != truth[name]))) > _TIES:
            errors.append(share)
    return max(errors)


def disagreement(exact: ExactGraph, rows: Tensors, run_rows: int) -> str | None:
    """Which way of running an exact graph gives other float64 bits, if any does."""
    graph = replace(exact.graph, outputs=_unique([*exact.wide_outputs, *exact.graph.outputs]))
    plain = run_graph(graph, rows, run_rows)
    if changed_rows(plain, run_graph(graph, rows, 1, optimise=True)).any():
        return "onnxruntime with its optimiser on"
    reference = join([run_reference(graph, part) for part in split(rows, run_rows)])
    return "onnx.reference" if changed_rows(plain, reference).any() else None


def _unique(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names))
