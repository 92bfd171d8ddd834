"""The three tree operators as one that only gathers leaves, with standard operators after it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import numpy_helper

from batchproof.compiler.frontend.classic import (
    TRANSFORMS,
    Spelling,
    Type,
    both_margins,
    both_shares,
    classes_of,
    constant,
    label,
    transformed,
)
from batchproof.compiler.ir.builder import Value
from batchproof.compiler.ir.forest import BRANCHES, ML, Forest
from batchproof.compiler.ir.graph import Node
from batchproof.tensors import Array

# In the order in which TreeEnsemble numbers them.
_AGGREGATES = [b"AVERAGE", b"SUM", b"MIN", b"MAX"]
_MEMBER = len(BRANCHES)
_NODE_KEYS = ["treeids", "nodeids", "modes", "featureids", "truenodeids", "falsenodeids"]
_KEPT = [*(f"nodes_{key}" for key in _NODE_KEYS), "target_treeids", "target_nodeids", "target_ids"]
_MISSING = "nodes_missing_value_tracks_true"


def regress(node: Node, x: Value, dtype: Type) -> list[Value]:
    scores = _scores(node, node.attrs, x, dtype, _floats(node.attrs, "base_values"))
    return [transformed(scores, node.attrs.get("post_transform", b"NONE"))]


def classify(node: Node, x: Value, dtype: Type) -> list[Value]:
    attrs = {key.replace("class_", "target_"): value for key, value in node.attrs.items()}
    classes, transform = classes_of(node), attrs.get("post_transform", b"NONE")
    base, scored = _floats(attrs, "base_values"), set(attrs["target_ids"])
    if len(classes) != 2 or len(scored) != 1:
        base = np.pad(base, (0, len(classes) - len(base)))
        scores = _scores(node, attrs | {"n_targets": len(classes)}, x, dtype, base)
        return [label(scores, classes), transformed(scores, transform)]

    # Whichever class the leaves name, they score the second: a booster's margin, or a forest's
    # share of the votes.
    attrs |= {"n_targets": 1, "target_ids": [0] * len(attrs["target_ids"])}
    score = _scores(node, attrs, x, dtype, base[[*scored]] if len(base) == 2 else base)
    if transform == b"LOGISTIC" or (_floats(attrs, "target_weights") < 0).any():
        scores = both_margins(score)
    else:
        scores = both_shares(score)
    softmax = transform.startswith(b"SOFTMAX")  # Runtimes skip it for a lone score.
    return [label(scores, classes), scores if softmax else transformed(scores, transform)]


def ensemble(node: Node, x: Value, dtype: Type) -> list[Value]:
    scores = _scores(node, _as_regressor(node.attrs), x, dtype, np.zeros(0))
    return [transformed(scores, TRANSFORMS[node.attrs.get("post_transform", 0)]).cast(dtype)]


def _scores(node: Node, attrs: Mapping[str, Any], x: Value, dtype: Type, base: Array) -> Value:
    aggregate, modes = attrs.get("aggregate_function", b"SUM"), np.array(attrs["nodes_modes"])
    plain = {key: attrs[key] for key in (*_KEPT, "n_targets")} | {
        "aggregate_function": b"SUM" if aggregate == b"AVERAGE" else aggregate,
        "nodes_values_as_tensor": numpy_helper.from_array(_floats(attrs, "nodes_values")),
        "target_weights_as_tensor": numpy_helper.from_array(_floats(attrs, "target_weights")),
        # In onnxruntime a NaN differs from every value, whatever this says.
        _MISSING: np.where(modes == b"BRANCH_NEQ", 1, attrs.get(_MISSING, 0)).tolist(),
    }
    forest = Forest.read(plain)
    if not np.isfinite(forest.weight).all():
        raise ValueError("a leaf is not a finite number")
    graph = x.builder.graph
    x = (x if dtype.kind == "f" else x.cast(np.float32)).cast(np.float64)
    scores = Value(x.builder, graph.fresh("leaves"))
    graph.nodes.append(Node("TreeEnsembleRegressor", [x.name], [scores.name], plain, node.name, ML))
    if aggregate == b"AVERAGE":
        scores = scores / float(len(forest.roots))
    return scores + constant(x, base, np.float32) if base.any() else scores


def _floats(attrs: Mapping[str, Any], key: str) -> Array:
    """An attribute that may be a list or a tensor."""
    tensor = attrs.get(f"{key}_as_tensor")
    values = attrs.get(key, []) if tensor is None else numpy_helper.to_array(tensor)
    return np.array(values, np.float64).ravel()


def _as_regressor(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """TreeEnsemble's attributes in the older form. A test of membership becomes a chain of EQ."""
    modes, splits, weights = (
        numpy_helper.to_array(attrs[key]).tolist()
        for key in ("nodes_modes", "nodes_splits", "leaf_weights")
    )
    values, names = [[split] for split in splits], [*BRANCHES, b"BRANCH_EQ"]
    if _MEMBER in modes:  # A NaN ends each set.
        members = numpy_helper.to_array(attrs["membership_values"])
        sets = np.split(members, np.flatnonzero(np.isnan(members)))
        for place, index in enumerate(np.flatnonzero(np.equal(modes, _MEMBER))):
            values[index] = sets[place][~np.isnan(sets[place])].tolist() or [np.nan]

    old: dict[str, Any] = defaultdict(list)
    missing = attrs.get(_MISSING, [0] * len(modes))
    keys = [*(f"nodes_{key}" for key in _NODE_KEYS), "nodes_values", _MISSING]
    for tree, root in enumerate(attrs["tree_roots"]):
        # Each is a node's new number, its depth, its index, and whether it is a leaf.
        waiting, free = [(0, 0, root, False)], 1
        while waiting:
            number, depth, index, leaf = waiting.pop()
            if depth > len(modes):
                raise ValueError("a tree has a loop")
            if leaf:
                rows = [(tree, number, b"LEAF", 0, 0, 0, 0.0, 0)]
                old["target_treeids"].append(tree)
                old["target_nodeids"].append(number)
                old["target_ids"].append(attrs["leaf_targetids"][index])
                old["target_weights"].append(weights[index])
            else:
                true, false = free, free + len(values[index])
                chain, free = [number, *range(true + 1, false + 1)], false + 1
                test = names[modes[index]], attrs["nodes_featureids"][index], true
                rows = [
                    (tree, chain[k], *test, chain[k + 1], value, missing[index])
                    for k, value in enumerate(values[index])
                ]
                for child, side in ((true, "true"), (false, "false")):
                    to = attrs[f"nodes_{side}nodeids"][index], attrs[f"nodes_{side}leafs"][index]
                    waiting.append((child, depth + 1, *to))
            for key, column in zip(keys, zip(*rows, strict=True), strict=True):
                old[key] += column
    aggregate = _AGGREGATES[attrs.get("aggregate_function", 1)]
    return {**old, "aggregate_function": aggregate, "n_targets": attrs["n_targets"]}


SPELLINGS: dict[str, Spelling] = {
    "TreeEnsemble": ensemble,
    "TreeEnsembleClassifier": classify,
    "TreeEnsembleRegressor": regress,
}
