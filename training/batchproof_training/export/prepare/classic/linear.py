"""Linear models."""

import numpy as np

from batchproof_training.export.prepare.classic.features import Spelling, Type, as_float32
from batchproof_training.export.prepare.classic.scores import (
    both_margins,
    both_shares,
    classes_of,
    label,
    transformed,
)
from batchproof_training.graph.builder import Value
from batchproof_training.graph.structure import Node


def regress(node: Node, x: Value, dtype: Type) -> list[Value]:
    scores = _scores(node, as_float32(x, dtype), node.attrs.get("targets", 1))
    return [transformed(scores, node.attrs.get("post_transform", b"NONE"))]


def classify(node: Node, x: Value, dtype: Type) -> list[Value]:
    classes, transform = classes_of(node), node.attrs.get("post_transform", b"NONE")
    count = len(node.attrs.get("intercepts", classes))
    scores = margins = _scores(node, as_float32(x, dtype), count)
    if (count, len(classes)) == (1, 2):
        margins = both_margins(scores)
        scores = margins if transform == b"LOGISTIC" else both_shares(scores)
    elif count != len(classes):
        raise ValueError(f"it has {count} intercepts for {len(classes)} classes")
    return [label(margins, classes), transformed(scores, transform)]


def _scores(node: Node, x: Value, count: int) -> Value:
    weights = np.array(node.attrs["coefficients"]).reshape(count, -1)
    return x.op("Gemm", weights, np.array(node.attrs.get("intercepts", [0.0])), transB=1)


SPELLINGS: dict[str, Spelling] = {"LinearClassifier": classify, "LinearRegressor": regress}
