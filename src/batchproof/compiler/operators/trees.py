"""Tree ensembles. Their branches only compare, so it is enough that the leaves add up exactly.

On float64 inputs, onnxruntime adds leaves in float64, in an order that depends on the rows and the
threads. It then narrows the sum to float32, which rounds one way.
"""

import numpy as np
from onnx import numpy_helper

from batchproof.compiler.exact.context import Context, Rule
from batchproof.compiler.exact.grid import snap_leaves
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.forest import ML, ML_OPSET, Forest
from batchproof.compiler.ir.graph import Node


def ensemble(context: Context, node: Node) -> Value:
    graph, forest = context.builder.graph, Forest.read(node.attrs)
    leaves = snap_leaves(forest.weight, forest.leaf, forest.tree[forest.leaf], forest.target)
    attrs = node.attrs | {"target_weights_as_tensor": numpy_helper.from_array(leaves)}
    x, total = context.value(node.inputs[0]), graph.fresh("leaves")
    graph.opsets.setdefault(ML, ML_OPSET)
    graph.nodes.append(Node(node.op, [x.name], [total], attrs, node.name, ML))
    # Spelled out for the reference, which leaves the sum wide.
    return Value(context.builder, total).cast(np.float32).cast(np.float64)


RULES: dict[str, Rule] = {"TreeEnsembleRegressor": ensemble}
