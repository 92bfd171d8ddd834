"""Comparing the float64 sums of an exact graph with rational numbers."""

from fractions import Fraction

import numpy as np

from batchproof.compiler.analysis.file_trials import open_traced
from batchproof.compiler.lowering.lower import make_exact
from batchproof.compiler.options import Options
from batchproof.compiler.pipeline import fold, read, trace
from batchproof.runtime.session import run_session

fractions = np.frompyfunc(Fraction, 1, 1)


def rewritten(model, **options):
    """The exact graph, whether or not it would pass export's checks."""
    folded = fold(trace(read(model, Options())))
    return make_exact(folded.graph, folded.traced.rows.sample, **options)


def traced(graph, rows):
    return graph.constants | rows | run_session(open_traced(graph.to_model()), rows)


def rounded_sums(graph, rows, *, needed=True):
    """How many results of the graph's products and sums differ from their rational values."""
    values, count, sums = traced(graph, rows), 0, 0
    for node in graph.nodes:
        if node.op in ("MatMul", "Gemm"):
            a, b, *bias = (fractions(values[name]) for name in node.inputs)
            a, b = (m.T if node.attrs.get(t) else m for m, t in ((a, "transA"), (b, "transB")))
            truth = a @ b + sum(bias)
        elif node.op == "ReduceSum":
            truth = fractions(values[node.inputs[0]]).sum(tuple(values[node.inputs[1]]))
        else:
            continue
        count += int((fractions(values[node.output]).ravel() != truth.ravel()).sum())
        sums += truth.size
    assert sums or not needed
    return count
