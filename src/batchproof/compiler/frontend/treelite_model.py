"""A Treelite model as ONNX. Treelite reads the trees of LightGBM, XGBoost and scikit-learn."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import treelite
from onnx import numpy_helper

from batchproof.bundle.manifest import Column, Label, Table, TensorSpec
from batchproof.bundle.stats import Input
from batchproof.compiler.frontend.imported import Imported, Library, RawColumns
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.forest import ML, ML_OPSET
from batchproof.compiler.ir.graph import OPSET, Graph, Node
from batchproof.errors import BatchproofError
from batchproof.schema.answers import PROBABILITIES, VALUE
from batchproof.schema.table_input import FEATURES
from batchproof.tensors import Array

# Treelite's numbers for the kinds of task, node and comparison.
_BINARY, _MULTICLASS = 0, 2
_LEAF, _CATEGORICAL = 0, 2
_MODES = {1: b"BRANCH_EQ", 2: b"BRANCH_LT", 3: b"BRANCH_LEQ", 4: b"BRANCH_GT", 5: b"BRANCH_GTE"}
_NODE_KEYS = "treeids nodeids modes featureids truenodeids falsenodeids missing_value_tracks_true"
_TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "identity_multiclass": lambda x: x,
    "sigmoid": lambda x: x.op("Sigmoid"),
    "multiclass_ova": lambda x: x.op("Sigmoid"),
    "softmax": lambda x: x.op("Softmax"),
    "exponential": lambda x: x.op("Exp"),
    "logarithm_one_plus_exp": lambda x: x.op("Softplus"),
    "signed_square": lambda x: x * abs(x),
    "hinge": lambda x: x.op("Greater", 0.0).cast(np.float32),
}
_TRIED_ROWS = 500


@dataclass(frozen=True, kw_only=True)
class Trees:
    """A Treelite model, and what Treelite leaves out of the file that it came from."""

    model: Any
    dtype: str  # that in which its library compares a value with a threshold
    names: Sequence[str] = ()
    categories: Mapping[int, Sequence[Any]] = field(default_factory=dict)  # by column
    # By column: the range of values that stand for a missing one.
    missing: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    takes_missing: bool = True
    classes: Sequence[Label] = ()
    library: tuple[str, Callable[[Any], Array]] | None = None  # takes a frame, or else an array

    def header(self, name: str) -> Any:
        return self.model.get_header_accessor().get_field(name)

    @property
    def columns(self) -> list[str]:
        return [*self.names] or [f"{FEATURES}[{i}]" for i in range(self.model.num_feature)]


def import_trees(trees: Trees, inputs: Sequence[Input]) -> Imported:
    attrs, coded = _ensemble(trees)
    model, classes = _as_onnx(trees, attrs)
    columns = tuple(
        Column(name, "category", tuple(map(str, trees.categories[i])))
        if i in trees.categories
        else Column(name, "number", missing=trees.takes_missing, whole=i in coded)
        for i, name in enumerate(trees.columns)
    )
    name, scores = trees.library or (f"Treelite {treelite.__version__}", None)

    def run(rows: RawColumns) -> Array:
        if scores:
            return scores(
                _as_frame(trees, rows) if trees.names or trees.categories else _codes(trees, rows)
            )
        return np.asarray(treelite.gtil.predict(trees.model, _codes(trees, rows, mark=True)))

    codes = ", ".join(repr(column.name) for column in columns if column.whole)
    return Imported(
        file=model,
        inputs=inputs,
        table=Table(columns, "", (), (), imported=True, named=bool(trees.names)),
        classes=classes,
        answers_alone=True,
        library=Library(name, run, _rows_at_thresholds(trees, attrs, coded)),
        notes=[f"The model has no names for the categories of {codes}, so send codes."]
        * bool(codes),
    )


def _as_onnx(trees: Trees, attrs: dict[str, Any]) -> tuple[onnx.ModelProto, Sequence[Label]]:
    width, transform = trees.model.num_feature, trees.header("postprocessor")
    if transform not in _TRANSFORMS:
        raise BatchproofError(f"Cannot export: the model's scores go through {transform!r}.")
    graph = Graph(
        [TensorSpec(FEATURES, trees.dtype, (width,))], [], opsets={"": OPSET, ML: ML_OPSET}
    )
    builder = Builder(graph, np.float32)
    x = Value(builder, FEATURES).cast(np.float64)
    # An unseen category has the index -1, and both libraries treat it as a missing one.
    if missing := {**trees.missing, **dict.fromkeys(trees.categories, (-1.0, -1.0))}:
        low, high = np.array([missing.get(i, (1.0, 0.0)) for i in range(width)]).T
        absent = x.op("GreaterOrEqual", builder.exactly(low))
        absent = absent.op("And", x.op("LessOrEqual", builder.exactly(high)))
        x = absent.op("Where", builder.exactly(np.float64(np.nan)), x)
    graph.nodes.append(Node("TreeEnsembleRegressor", [x.name], ["scores"], attrs, "trees", ML))

    scores, count, task = Value(builder, "scores"), attrs["n_targets"], trees.header("task_type")
    if (slope := trees.header("sigmoid_alpha").item()) != 1:
        scores = scores * slope
    binary = task == _BINARY and count == 1 and transform == "sigmoid"
    if binary:
        scores, count = scores * np.array([-1.0, 1.0]), 2
    classifies = binary or task == _MULTICLASS
    output = TensorSpec(PROBABILITIES if classifies else VALUE, "float32", (count,))
    builder.name_output(_TRANSFORMS[transform](scores), output.name)
    return graph.to_model([output]), (trees.classes or range(count)) if classifies else ()


def _ensemble(trees: Trees) -> tuple[dict[str, Any], set[int]]:
    """TreeEnsembleRegressor's attributes, and the columns that are tested as categories."""
    shape = trees.header("num_target").item(), trees.header("num_class").max().item()
    if min(shape) > 1:
        raise BatchproofError("Cannot export: the model has several targets, each with classes.")
    nodes: list[tuple[Any, ...]] = []
    leaves: list[tuple[int, int, int, float]] = []
    coded: set[int] = set()
    # A tree that names no class has a value for each in every leaf.
    owners = np.maximum(trees.header("target_id"), 0) + np.maximum(trees.header("class_id"), 0)
    for index, owner in enumerate(owners.tolist()):
        tree = _Fields(trees.model.get_tree_accessor(index))
        free = len(tree["node_type"])
        for at, kind in enumerate(tree["node_type"]):
            if kind == _LEAF:
                nodes.append((index, at, b"LEAF", 0, 0, 0, 0, 0.0))
                values = tree.listed("leaf_vector", at) or [tree["leaf_value"][at]]
                leaves += [(index, at, owner + i, value) for i, value in enumerate(values)]
                continue
            column, true, false = (tree[key][at] for key in ("split_index", "cleft", "cright"))
            default = true if tree["default_left"][at] else false
            mode, values = _MODES.get(tree["cmp"][at]), [tree["threshold"][at]]
            if kind == _CATEGORICAL:  # It becomes a chain of tests for one category each.
                coded.add(column)
                mode, values = b"BRANCH_EQ", tree.listed("category_list", at) or [np.nan]
                true, false = (
                    (false, true) if tree["category_list_right_child"][at] else (true, false)
                )
            chain, free = [at, *range(free, free + len(values) - 1), false], free + len(values) - 1
            nodes += [
                (index, chain[i], mode, column, true, chain[i + 1], int(default == true), value)
                for i, value in enumerate(values)
            ]
    *structure, thresholds = map(list, zip(*nodes, strict=True))
    owner_trees, owner_nodes, targets, weights = map(list, zip(*leaves, strict=True))
    if trees.header("average_tree_output").item():
        weights = list(np.divide(weights, np.bincount(owners).max()))
    tensors = {"nodes_values": thresholds, "target_weights": weights}
    tensors["base_values"] = trees.header("base_scores").tolist()
    return {
        **{f"nodes_{key}": x for key, x in zip(_NODE_KEYS.split(), structure, strict=True)},
        **{
            f"{key}_as_tensor": numpy_helper.from_array(np.array(x, float))
            for key, x in tensors.items()
        },
        "target_treeids": owner_trees,
        "target_nodeids": owner_nodes,
        "target_ids": targets,
        "n_targets": max(shape),
    }, coded


class _Fields(dict[str, list[Any]]):
    """One tree's arrays, each read once."""

    def __init__(self, accessor: Any) -> None:
        self._accessor = accessor

    def __missing__(self, name: str) -> list[Any]:
        return self.setdefault(name, self._accessor.get_field(name).tolist())

    def listed(self, name: str, node: int) -> list[Any]:
        return self[name][self[f"{name}_begin"][node] : self[f"{name}_end"][node]]


def _rows_at_thresholds(trees: Trees, attrs: dict[str, Any], coded: set[int]) -> RawColumns:
    """Values on a threshold or next to one, where a conversion goes wrong if it does at all."""
    rng, rows, tested = np.random.default_rng(0), {}, defaultdict[int, list[float]](list)
    thresholds = numpy_helper.to_array(attrs["nodes_values_as_tensor"]).tolist()
    for column, value in zip(attrs["nodes_featureids"], thresholds, strict=True):
        tested[column] += [value] * (abs(value) < 1e30)
    for index, name in enumerate(trees.columns):
        if index in trees.categories:
            rows[name] = rng.choice(np.array([*trees.categories[index], None], object), _TRIED_ROWS)
            continue
        values = rng.choice(np.array([0.0, *tested[index]], trees.dtype), _TRIED_ROWS)
        if index not in coded:
            values = np.nextafter(
                values, values + rng.choice([-1e30, 0, 1e30], len(values)).astype(values.dtype)
            )
        rows[name] = np.where(rng.random(len(values)) < 0.03 * trees.takes_missing, np.nan, values)
    return rows


def _as_frame(trees: Trees, rows: RawColumns) -> Any:
    import pandas as pd

    frame = pd.DataFrame(_codes(trees, rows), columns=trees.columns)
    for index, values in trees.categories.items():
        codes = frame.iloc[:, index].fillna(-1).astype(int)
        frame[trees.columns[index]] = pd.Categorical.from_codes(codes, values)
    return frame


def _codes(trees: Trees, rows: RawColumns, *, mark: bool = False) -> Array:
    """The rows as numbers. With `mark`, whatever stands for a missing value is NaN."""
    columns = []
    for index, cells in enumerate(rows.values()):
        if index in trees.categories:
            known = enumerate(trees.categories[index])
            codes = {key: code for code, value in known for key in (value, str(value))}
            cells = [codes.get(cell) for cell in cells]
        values = np.array(cells, float).astype(trees.dtype)
        low, high = trees.missing.get(index, (1, 0)) if mark else (1, 0)
        columns.append(np.where((values >= low) & (values <= high), np.nan, values))
    return np.stack(columns, axis=1)
