"""Computing a node that reads only constants, so that every processor stores the same result."""

import numpy as np

from batchproof.compiler.ir.execute import run_node
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.portable import product
from batchproof.compiler.operators import operator_for
from batchproof.compiler.operators.operator import Rounding
from batchproof.tensors import Array, Tensors


def compute_constant(graph: Graph, node: Node, feed: Tensors) -> Tensors:
    """numpy's sums and functions differ between processors, in the last bit or so.

    So they are computed in float64, where that changes about one value in 2^29 once it is narrowed.
    """
    first = feed.get(node.input(0))
    varies = operator_for(node).rounding is Rounding.VARIES
    if not varies or first is None or first.dtype.kind != "f":
        return run_node(graph, node, feed)
    wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feed.items()}
    with np.errstate(all="ignore"):
        if node.op in ("Gemm", "MatMul") and all(np.isfinite(x).all() for x in wide.values()):
            results = {node.output: _product(node, *(wide[name] for name in node.inputs if name))}
        else:
            results = run_node(graph, node, wide)
        return {
            name: np.asarray(x, first.dtype) if x.dtype == np.float64 else x
            for name, x in results.items()
        }


def _product(node: Node, a: Array, b: Array, bias: Array | float = 0.0) -> Array:
    a, b = a.T if node.attrs.get("transA") else a, b.T if node.attrs.get("transB") else b
    vectors = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    ab = product(np.atleast_2d(a), b[:, None] if b.ndim == 1 else b).squeeze(vectors)
    result: Array = ab * node.attrs.get("alpha", 1.0) + bias * node.attrs.get("beta", 1.0)
    return result
