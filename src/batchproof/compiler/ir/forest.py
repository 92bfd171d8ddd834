"""Tree ensembles as arrays, and their values in float64 with no runtime involved.

Export spells every ensemble as one TreeEnsembleRegressor on float64 that only gathers leaves.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper

from batchproof.compiler.ir.graph import Node
from batchproof.tensors import Array

ML = "ai.onnx.ml"
# The first opset with float64 thresholds and leaves.
ML_OPSET = 3

# In the order in which TreeEnsemble numbers them.
BRANCHES = {
    b"BRANCH_LEQ": np.less_equal,
    b"BRANCH_LT": np.less,
    b"BRANCH_GTE": np.greater_equal,
    b"BRANCH_GT": np.greater,
    b"BRANCH_EQ": np.equal,
    b"BRANCH_NEQ": np.not_equal,
}
_AGGREGATES: dict[bytes, np.ufunc] = {b"SUM": np.add, b"MIN": np.fmin, b"MAX": np.fmax}


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered by their place in the attributes. A leaf leads to itself."""

    roots: Array
    tree: Array
    true: Array
    false: Array
    # Each weight's leaf and target.
    leaf: Array
    target: Array
    weight: Array

    @classmethod
    def read(cls, attrs: Mapping[str, Any]) -> "Forest":
        """Raises ValueError unless every path ends in a leaf."""
        trees = np.array(attrs["nodes_treeids"])
        keys = (trees << 32) + attrs["nodes_nodeids"]
        order, own = np.argsort(keys), np.arange(len(keys))

        def places(wanted: Array) -> Array:
            found = order[np.searchsorted(keys, wanted, sorter=order) % len(keys)]
            if (keys[found] != wanted).any():
                raise ValueError("it refers to a node that is not there")
            return found

        branches = np.array(attrs["nodes_modes"]) != b"LEAF"
        true, false = (
            places(np.where(branches, (trees << 32) + attrs[name], keys))
            for name in ("nodes_truenodeids", "nodes_falsenodeids")
        )
        # The branches that lie at least k steps below some other get fewer with each k.
        deep = own[branches]
        while deep.size:
            below = np.zeros(len(keys), bool)
            below[true[deep]] = below[false[deep]] = True
            if (below & branches).sum() == deep.size:
                raise ValueError("a tree has a loop")
            deep = own[below & branches]
        _, roots, tree = np.unique(trees, return_index=True, return_inverse=True)
        leaf = places((np.array(attrs["target_treeids"]) << 32) + attrs["target_nodeids"])
        weight = numpy_helper.to_array(attrs["target_weights_as_tensor"])
        return cls(roots, tree, true, false, leaf, np.array(attrs["target_ids"]), weight)


def gather_leaves(node: Node, inputs: list[Array]) -> list[Array]:
    """The result before the operator narrows it to float32."""
    attrs, forest, (x,) = node.attrs, Forest.read(node.attrs), inputs
    modes, features = np.array(attrs["nodes_modes"]), np.array(attrs["nodes_featureids"])
    features[modes == b"LEAF"] = 0
    tests = [(mask, test) for mode, test in BRANCHES.items() if (mask := modes == mode).any()]
    thresholds = numpy_helper.to_array(attrs["nodes_values_as_tensor"])
    missing = np.array(attrs["nodes_missing_value_tracks_true"], bool)

    at = np.tile(forest.roots, (len(x), 1))
    while True:
        values = np.take_along_axis(x, features[at], axis=1)
        holds = np.isnan(values) & missing[at]
        for mask, test in tests:
            holds |= mask[at] & test(values, thresholds[at])
        at, before = np.where(holds, forest.true[at], forest.false[at]), at
        if (at == before).all():
            break

    aggregate = _AGGREGATES[attrs["aggregate_function"]]
    scores = np.full((len(modes), attrs["n_targets"]), 0.0 if aggregate is np.add else np.nan)
    aggregate.at(scores, (forest.leaf, forest.target), forest.weight)
    totals = np.array([aggregate.reduce(scores[leaves]) for leaves in at])
    return [np.where(np.isnan(totals), 0.0, totals)]


REFERENCES: dict[str, Callable[[Node, list[Array]], list[Array]]] = {
    "TreeEnsembleRegressor": gather_leaves,
}
