"""Tree ensembles. Their branches only compare, so it is enough that the leaves add up exactly.

On float64 inputs, onnxruntime adds leaves in float64, in an order that depends on the rows and the
threads. It then narrows the sum to float32, which rounds one way.
"""

import numpy as np
from onnx import numpy_helper

from batchproof.compiler.exact.context import Context
from batchproof.compiler.exact.grid import snap_leaves
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.forest import ML, ML_OPSET, Forest
from batchproof.compiler.ir.graph import Node
from batchproof.compiler.operators.operator import (
    Example,
    Kind,
    Operator,
)


def ensemble(context: Context, node: Node) -> Value:
    graph, forest = context.builder.graph, Forest.read(node.attrs)
    leaves = snap_leaves(forest.weight, forest.leaf, forest.tree[forest.leaf], forest.target)
    attrs = node.attrs | {"target_weights_as_tensor": numpy_helper.from_array(leaves)}
    x, total = context.value(node.inputs[0]), graph.fresh("leaves")
    graph.opsets.setdefault(ML, ML_OPSET)
    graph.nodes.append(Node(node.op, [x.name], [total], attrs, node.name, ML))
    # Spelled out for the reference, which leaves the sum wide.
    return Value(context.builder, total).cast(np.float32).cast(np.float64)


_STUMP = (
    'y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], '
    "nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[1,0,0], "
    "nodes_values=[0.1,0.0,0.0], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], "
    "target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], target_weights=[-0.3,0.7]>(x)"
)

OPERATORS = {
    "TreeEnsembleRegressor": Operator(
        Kind.TREES, ensemble, Example(_STUMP), decides=True, domain=ML
    )
}
