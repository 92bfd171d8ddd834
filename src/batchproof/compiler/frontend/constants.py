"""Computing a node that reads only constants, so that every processor stores the same result."""

import numpy as np

from batchproof.compiler.ir.evaluate import run_node
from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.ir.portable import product
from batchproof.tensors import Array, Tensors

# numpy computes these with BLAS, libm or the processor's own vector code. In float64 those differ
# in the last bit or so, which changes about one value in 2^29 once it is narrowed to float32.
_VARYING = {
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Celu", "Conv", "Cos", "Cosh", "Det",
    "Einsum", "Elu", "Exp", "Gelu", "Log", "LogSoftmax", "LpNormalization", "Mish", "Pow",
    "ReduceLogSum", "ReduceLogSumExp", "Selu", "Sigmoid", "Sin", "Sinh", "Softmax", "Softplus",
    "Tan", "Tanh",
}  # fmt: skip
_PRODUCTS = {"Gemm", "MatMul"}


def compute_constant(graph: Graph, node: Node, feed: Tensors) -> Tensors:
    if node.op not in _VARYING | _PRODUCTS or (dtype := feed[node.inputs[0]].dtype).kind != "f":
        return run_node(graph, node, feed)
    wide = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feed.items()}
    with np.errstate(all="ignore"):
        if node.op in _PRODUCTS and all(np.isfinite(x).all() for x in wide.values()):
            result = _product(node, *(wide[name] for name in node.inputs if name))
        else:
            result = run_node(graph, node, wide)[node.output]
        return {node.output: np.asarray(result, dtype)}


def _product(node: Node, a: Array, b: Array, bias: Array | float = 0.0) -> Array:
    a, b = a.T if node.attrs.get("transA") else a, b.T if node.attrs.get("transB") else b
    vectors = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    ab = product(np.atleast_2d(a), b[:, None] if b.ndim == 1 else b).squeeze(vectors)
    result: Array = ab * node.attrs.get("alpha", 1.0) + bias * node.attrs.get("beta", 1.0)
    return result
