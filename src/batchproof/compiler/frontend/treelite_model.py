"""A Treelite model as ONNX. Treelite reads the trees of LightGBM, XGBoost and scikit-learn."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import treelite
from onnx import numpy_helper

from batchproof.bundle.manifest import Column, Label, Table, TensorSpec
from batchproof.bundle.signature import PROBABILITIES, VALUE
from batchproof.bundle.stats import Input
from batchproof.compiler.frontend.classic import both_margins, constant
from batchproof.compiler.frontend.imported import Imported, Library, RawColumns
from batchproof.compiler.frontend.original import as_categories
from batchproof.compiler.ir.builder import Builder, Value
from batchproof.compiler.ir.forest import ML, ML_OPSET
from batchproof.compiler.ir.graph import OPSET, Graph, Node
from batchproof.errors import BatchproofError
from batchproof.schema.table_input import FEATURES
from batchproof.schema.values import is_missing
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
    "hinge": lambda x: x.op("Greater", 0.0).cast(x.builder.dtype),
}


@dataclass(frozen=True, kw_only=True)
class Trees:
    """A Treelite model, and what Treelite leaves out of the file that it came from."""

    model: Any
    dtype: str  # that in which its library compares a value with a threshold
    names: Sequence[str] = ()
    categories: Mapping[int, Sequence[Any]] = field(default_factory=dict)  # by column
    # By column: the range of values that stand for a missing one.
    missing: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    forgets_missing: bool = False
    slope: float = 1.0  # of its sigmoid, beside any that Treelite knows of
    ranges: Sequence[Sequence[float]] = ()  # each column's least and greatest value in training
    classes: Sequence[Label] = ()
    # Its library's name and scores, and any labels. Both take a frame, or else an array.
    library: tuple[str, Callable[[Any], Array]] | None = None
    labels: Callable[[Any], Array] | None = None
    notes: Sequence[str] = ()

    def header(self, name: str) -> Any:
        """A copy, since Treelite gives a view of memory that goes with its model."""
        return copy.copy(self.model.get_header_accessor().get_field(name))

    @property
    def columns(self) -> list[str]:
        return [*self.names] or [f"{FEATURES}[{i}]" for i in range(self.model.num_feature)]

    @property
    def targets(self) -> int:
        """The sums that its trees make."""
        shape = self.header("num_target").item(), self.header("num_class").max().item()
        if min(shape) > 1:
            raise BatchproofError(
                "Cannot export: the model has several targets, each with classes."
            )
        return int(max(shape))

    @property
    def has_two_classes(self) -> bool:
        """Whether its one sum is the log-odds of the second class."""
        kind = self.header("task_type"), self.targets, self.header("postprocessor")
        return bool(kind == (_BINARY, 1, "sigmoid"))

    @property
    def classifies(self) -> bool:
        return self.has_two_classes or bool(self.header("task_type") == _MULTICLASS)

    @cached_property
    def nodes(self) -> "_Nodes":
        return _read_nodes(self)

    @cached_property
    def cuts(self) -> dict[int, Array]:
        """By column, the values that differ in some test from the float before them."""
        cuts = defaultdict(set)
        for _, _, mode, column, *_, value in self.nodes.branches:
            if mode != b"LEAF" and np.isfinite(value):
                cuts[column].update(_cuts_of(mode, value))
        for column, (low, high) in self.missing.items():
            cuts[column].update([low, np.nextafter(high, np.inf)])
        return {column: np.array(sorted(values)) for column, values in cuts.items()}


def _cuts_of(mode: bytes, value: float) -> list[float]:
    above = math.nextafter(value, math.inf)
    if mode == b"BRANCH_EQ":
        return [value, above]
    return [value] if mode in (b"BRANCH_LT", b"BRANCH_GTE") else [above]


@dataclass(frozen=True)
class _Nodes:
    branches: list[tuple[Any, ...]]  # the `_NODE_KEYS` and the threshold, of leaves too
    leaves: list[tuple[int, int, int, float]]  # tree, node, target and weight
    coded: set[int]  # the columns that are tested as categories
    trees_a_target: int


def import_trees(trees: Trees, inputs: Sequence[Input]) -> Imported:
    width, coded = trees.model.num_feature, trees.nodes.coded
    graph = Graph(
        [TensorSpec(FEATURES, trees.dtype, (width,))], [], opsets={"": OPSET, ML: ML_OPSET}
    )
    builder = Builder(graph, np.float32)
    answers = add_link(trees, add_trees(trees, Value(builder, FEATURES).cast(np.float64)))
    count = 2 if trees.has_two_classes else trees.targets
    output = TensorSpec(PROBABILITIES if trees.classifies else VALUE, "float32", (count,))
    builder.name_output(answers, output.name)

    columns = tuple(
        Column(name, "category", tuple(map(str, trees.categories[i])))
        if i in trees.categories
        else Column(name, "number", whole=i in coded)
        for i, name in enumerate(trees.columns)
    )
    notes = list(trees.notes)
    if codes := ", ".join(repr(column.name) for column in columns if column.whole):
        notes.append(f"The model has no names for the categories of {codes}, so send codes.")
    landmarks = [[*trees.cuts.get(index, ())] for index in range(width)]
    for own, ends in zip(landmarks, trees.ranges, strict=False):
        own.extend(ends)
    return Imported(
        file=graph.to_model([output]),
        inputs=inputs,
        table=Table(columns, "", (), (), imported=True, named=bool(trees.names)),
        classes=(trees.classes or range(count)) if trees.classifies else (),
        landmarks=landmarks,
        forgets_missing=trees.forgets_missing,
        answers_alone=True,
        library=_library(trees),
        notes=notes,
    )


def add_trees(trees: Trees, x: Value, *, wide: bool = False) -> Value:
    """The sums of the leaves for a float64 matrix, in the type of its builder.

    The operator narrows each sum to float32. With `wide`, each leaf is split into a coarse part,
    whose sums float32 holds exactly, and the rest, which doubles the digits and the work.
    """
    builder, count = x.builder, trees.targets
    # An unseen category has the index -1, and both libraries treat it as a missing one.
    if missing := {**trees.missing, **dict.fromkeys(trees.categories, (-1.0, -1.0))}:
        width = trees.model.num_feature
        low, high = np.array([missing.get(i, (1.0, 0.0)) for i in range(width)]).T
        absent = x.op("GreaterOrEqual", builder.exactly(low))
        absent = absent.op("And", x.op("LessOrEqual", builder.exactly(high)))
        x = absent.op("Where", builder.exactly(np.float64(np.nan)), x)

    *structure, thresholds = map(list, zip(*trees.nodes.branches, strict=True))
    owners, leaves, targets, weights = map(np.array, zip(*trees.nodes.leaves, strict=True))
    if wide:
        largest_sum = np.abs(weights).max() * trees.nodes.trees_a_target
        unit = 2.0 ** (math.frexp(largest_sum)[1] - 23)
        coarse = np.round(weights / unit) * unit
        owners, leaves = owners.repeat(2), leaves.repeat(2)
        targets = np.stack([targets, targets + count], axis=1).ravel()
        weights = np.stack([coarse, weights - coarse], axis=1).ravel()
    attrs = {
        **{f"nodes_{key}": x for key, x in zip(_NODE_KEYS.split(), structure, strict=True)},
        "nodes_values_as_tensor": numpy_helper.from_array(np.array(thresholds, float)),
        "target_weights_as_tensor": numpy_helper.from_array(weights.astype(float)),
        "target_treeids": owners.tolist(),
        "target_nodeids": leaves.tolist(),
        "target_ids": targets.tolist(),
        "n_targets": 2 * count if wide else count,
    }
    sums = Value(builder, builder.graph.fresh("sums"))
    node = Node("TreeEnsembleRegressor", [x.name], [sums.name], attrs, sums.name, ML)
    builder.graph.nodes.append(node)
    sums = sums if builder.dtype == np.float32 else sums.cast(builder.dtype)
    if wide:
        sums = sums.cut(1, 0, count) + sums.cut(1, count)
    if trees.header("average_tree_output").item():
        sums = sums / float(trees.nodes.trees_a_target)
    base = trees.header("base_scores")
    return sums + constant(sums, base, builder.dtype) if base.any() else sums


def add_link(trees: Trees, sums: Value) -> Value:
    """The probabilities or the values that the sums stand for."""
    transform = trees.header("postprocessor")
    if transform not in _TRANSFORMS:
        raise BatchproofError(f"Cannot export: the model's scores go through {transform!r}.")
    if (slope := trees.header("sigmoid_alpha").item() * trees.slope) != 1:
        sums = sums * slope
    return _TRANSFORMS[transform](both_margins(sums) if trees.has_two_classes else sums)


def _read_nodes(trees: Trees) -> _Nodes:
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
    return _Nodes(nodes, leaves, coded, int(np.bincount(owners).max()))


class _Fields(dict[str, list[Any]]):
    """One tree's arrays, each read once."""

    def __init__(self, accessor: Any) -> None:
        self._accessor = accessor

    def __missing__(self, name: str) -> list[Any]:
        return self.setdefault(name, self._accessor.get_field(name).tolist())

    def listed(self, name: str, node: int) -> list[Any]:
        return self[name][self[f"{name}_begin"][node] : self[f"{name}_end"][node]]


def _library(trees: Trees) -> Library:
    """The model's own library if it is installed, and otherwise Treelite's predictor."""
    if trees.library is None:
        return Library(
            f"Treelite {treelite.__version__}",
            lambda rows: np.asarray(treelite.gtil.predict(trees.model, _codes(trees, rows))),
            takes_table=True,
        )
    (name, scores), labels = trees.library, trees.labels
    return Library(
        name,
        lambda rows: scores(_as_fitted(trees, rows)),
        takes_table=True,
        classes=trees.classes if trees.classifies else (),
        labels=(lambda rows: labels(_as_fitted(trees, rows))) if labels else None,
    )


def _as_fitted(trees: Trees, rows: RawColumns) -> Any:
    """Categories keep their values, so that the library finds their codes by itself."""
    import pandas as pd

    frame = pd.DataFrame(
        {
            name: as_categories(cells, list(trees.categories[index]))
            if index in trees.categories
            else _numbers(cells)
            for index, (name, cells) in enumerate(zip(trees.columns, rows.values(), strict=True))
        }
    )
    return frame if trees.names or trees.categories else frame.to_numpy()


def _numbers(cells: Any) -> Array:
    if (cells := np.asarray(cells)).dtype.kind != "O":
        return np.asarray(cells, float)
    return np.array([np.nan if is_missing(cell) else cell for cell in cells], float)


def _codes(trees: Trees, rows: RawColumns) -> Array:
    """The rows as numbers, with NaN for whatever stands for a missing value."""
    columns = []
    for index, cells in enumerate(rows.values()):
        if index in trees.categories:
            known = enumerate(trees.categories[index])
            codes = {key: code for code, value in known for key in (value, str(value))}
            cells = [codes.get(cell) for cell in cells]
        values = _numbers(cells).astype(trees.dtype)
        low, high = trees.missing.get(index, (1, 0))
        columns.append(np.where((values >= low) & (values <= high), np.nan, values))
    return np.stack(columns, axis=1)
