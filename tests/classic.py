"""Small graphs of `ai.onnx.ml` operators."""

from functools import partial

import numpy as np
from onnx import helper
from onnx.numpy_helper import from_array

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
WIDTH = 4
# Few enough that rows drawn from them land on thresholds. Categories are whole numbers.
THRESHOLDS = np.float32([-0.7, -0.1, 0, 0.3, 1, 2, 40])


def ml(op, inputs=("x",), outputs=("y",), **attrs):
    return helper.make_node(op, inputs, outputs, domain="ai.onnx.ml", **attrs)


def model_of(*nodes, dtype=np.float32, opset=3, width=WIDTH, **constants):
    """A graph from `x` to the outputs of its last node."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", kind, ["N", width])],
        [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output],
        [from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def forest(kind="target", *, targets=(0,), trees=12, modes=MODES, leaves=(-1, 1)):
    """The attributes of full trees with three branches and four leaves."""
    rng = np.random.default_rng(0)
    branch = np.tile(np.arange(7) < 3, trees)
    numbers, count = np.tile(np.arange(7), trees), 7 * trees
    weighted = [(t, n, k) for t in range(trees) for n in range(3, 7) for k in targets]
    tree, leaf, target = map(list, zip(*weighted, strict=True))
    return {
        "nodes_treeids": np.repeat(np.arange(trees), 7).tolist(),
        "nodes_nodeids": numbers.tolist(),
        "nodes_modes": [f"BRANCH_{rng.choice(modes)}" if b else "LEAF" for b in branch],
        "nodes_featureids": (rng.integers(0, WIDTH, count) * branch).tolist(),
        "nodes_values": (rng.choice(THRESHOLDS, count) * branch).tolist(),
        "nodes_truenodeids": ((2 * numbers + 1) * branch).tolist(),
        "nodes_falsenodeids": ((2 * numbers + 2) * branch).tolist(),
        "nodes_missing_value_tracks_true": (rng.integers(0, 2, count) * branch).tolist(),
        f"{kind}_treeids": tree,
        f"{kind}_nodeids": leaf,
        f"{kind}_ids": target,
        f"{kind}_weights": rng.uniform(*leaves, len(tree)).tolist(),
    }


def stumps(thresholds, leaves, inputs=("x",)):
    """A tree for each threshold on the first column, with its leaves for below and not below."""
    count = len(thresholds)
    return ml(
        "TreeEnsembleRegressor",
        inputs,
        n_targets=1,
        nodes_treeids=np.repeat(np.arange(count), 3).tolist(),
        nodes_nodeids=[0, 1, 2] * count,
        nodes_modes=["BRANCH_LT", "LEAF", "LEAF"] * count,
        nodes_featureids=[0] * 3 * count,
        nodes_values=np.outer(thresholds, [1.0, 0, 0]).ravel().tolist(),
        nodes_truenodeids=[1, 0, 0] * count,
        nodes_falsenodeids=[2, 0, 0] * count,
        target_treeids=np.repeat(np.arange(count), 2).tolist(),
        target_nodeids=[1, 2] * count,
        target_ids=[0] * 2 * count,
        target_weights=np.broadcast_to(leaves, (count, 2)).astype(float).ravel().tolist(),
    )


def regressor(targets=1, dtype=np.float32, shape=None, **attrs):
    trees = forest(targets=range(targets), **shape or {})
    return model_of(ml("TreeEnsembleRegressor", n_targets=targets, **trees | attrs), dtype=dtype)


def classifier(labels, scored, shape=None, **attrs):
    key = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    attrs |= forest("class", targets=scored, **shape or {}) | {key: labels}
    return model_of(ml("TreeEnsembleClassifier", outputs=["label", "y"], **attrs))


def ensemble(dtype=np.float32, **attrs):
    """Seven trees of the newer operator, whose roots have each of its modes."""
    rng = np.random.default_rng(0)
    modes = [mode for root in range(7) for mode in (root, 6)]
    sets = [[1, 2, np.nan], [0, 40, 2, np.nan]] * 4
    trees = {
        "n_targets": 2,
        "tree_roots": list(range(0, 14, 2)),
        "nodes_modes": from_array(np.uint8(modes)),
        "nodes_featureids": rng.integers(0, WIDTH, 14).tolist(),
        "nodes_splits": from_array(rng.choice(THRESHOLDS, 14).astype(dtype)),
        "membership_values": from_array(np.float32(np.concatenate(sets)).astype(dtype)),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 14).tolist(),
        "nodes_trueleafs": [1] * 14,
        "nodes_truenodeids": [3 * tree + k for tree in range(7) for k in (0, 1)],
        "nodes_falseleafs": [0, 1] * 7,
        "nodes_falsenodeids": [n for tree in range(7) for n in (2 * tree + 1, 3 * tree + 2)],
        "leaf_targetids": [tree % 2 for tree in range(7) for _ in range(3)],
        "leaf_weights": from_array(rng.uniform(-1, 1, 21).astype(dtype)),
    }
    return model_of(ml("TreeEnsemble", **trees | attrs), dtype=dtype, opset=5)


def ensemble_of_whole_numbers(*args, **attrs):
    """onnxruntime's own kernel can find a fraction in a set of whole numbers."""
    model = ensemble(*args, **attrs)
    model.graph.node[0].input[0] = "whole"
    model.graph.node.insert(0, helper.make_node("Round", ["x"], ["whole"]))
    return model


def linear(op, count, outputs=("y",), **attrs):
    values = np.random.default_rng(0).normal(size=(count, WIDTH + 1))
    weights = {"coefficients": values[:, 1:].ravel().tolist(), "intercepts": values[:, 0].tolist()}
    return model_of(ml(op, outputs=outputs, **weights | attrs))


def single(op, dtype=np.float32, inputs=("x",), **attrs):
    return lambda: model_of(ml(op, inputs, **attrs), dtype=dtype)


SCALING = {"offset": [0.1, -2.0, 3.0, 0.0], "scale": [0.3, 1.7, -1.0, 9.0]}

CASES = {
    "TreeEnsembleRegressor": partial(regressor, base_values=[0.4]),
    "TreeEnsembleClassifier": partial(classifier, [3, 5, 9], range(3), post_transform="SOFTMAX"),
    "TreeEnsemble": ensemble_of_whole_numbers,
    "LinearRegressor": partial(linear, "LinearRegressor", 2, targets=2),
    "LinearClassifier": partial(
        linear,
        "LinearClassifier",
        3,
        ["label", "y"],
        classlabels_ints=[3, 5, 9],
        post_transform="LOGISTIC",
    ),
    "Scaler before trees": lambda: model_of(
        ml("Scaler", outputs=["s"], **SCALING),
        ml("TreeEnsembleRegressor", ["s"], n_targets=1, **forest()),
    ),
    "Normalizer": single("Normalizer", norm="L2"),
}
