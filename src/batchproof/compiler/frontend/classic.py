"""The linear models and preprocessing of `ai.onnx.ml`, as standard operators."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from batchproof.compiler.ir.builder import Value, integers
from batchproof.compiler.ir.graph import Node
from batchproof.tensors import Array

Type: TypeAlias = np.dtype[Any]
Spelling = Callable[[Node, Value, Type], list[Value]]

# In the order in which TreeEnsemble numbers them.
TRANSFORMS = [b"NONE", b"SOFTMAX", b"LOGISTIC", b"SOFTMAX_ZERO", b"PROBIT"]


def constant(like: Value, values: Any, dtype: Any) -> Value:
    """A constant of `dtype` in the graph of `like`."""
    if np.dtype(dtype).kind != "f":
        return like.builder.value(np.array(values, dtype))
    return Value(like.builder, like.builder.graph.add_constant(values, "constant", dtype))


def as_float32(x: Value, dtype: Type) -> Value:
    return x if dtype == np.float32 else x.cast(np.float32)


def scale(node: Node, x: Value, dtype: Type) -> list[Value]:
    """onnxruntime narrows a float64 last, and an integer first."""
    if dtype != np.float64:
        x, dtype = as_float32(x, dtype), np.dtype(np.float32)
    centred = x - constant(x, node.attrs.get("offset", [0]), dtype)
    return [as_float32(centred * constant(x, node.attrs.get("scale", [1]), dtype), dtype)]


def impute(node: Node, x: Value, dtype: Type) -> list[Value]:
    kind = "float" if "imputed_value_floats" in node.attrs else "int64"
    replaced = node.attrs.get(f"replaced_value_{kind}", 0)
    absent = x.op("IsNaN") if np.isnan(replaced) else x.op("Equal", constant(x, replaced, dtype))
    return [absent.op("Where", constant(x, node.attrs[f"imputed_value_{kind}s"], dtype), x)]


def normalise(node: Node, x: Value, dtype: Type) -> list[Value]:
    """A row whose norm is zero stays as it is. MAX is the largest value, not the largest size."""
    x, norm = as_float32(x, dtype), node.attrs.get("norm", b"MAX")
    op = {b"MAX": "ReduceMax", b"L1": "ReduceSum", b"L2": "ReduceL2"}[norm]
    size = (abs(x) if norm == b"L1" else x).reduce(op, [-1])
    return [x / size.op("Equal", 0.0).op("Where", 1.0, size)]


def binarise(node: Node, x: Value, dtype: Type) -> list[Value]:
    """A missing value stays missing."""
    threshold = node.attrs.get("threshold", 0.0)
    if dtype.kind != "f":
        return [x.cast(np.float32).op("Greater", threshold).cast(dtype)]
    above = x.op("Greater", constant(x, threshold, dtype)).cast(dtype)
    return [x.op("IsNaN").op("Where", x, above)]


def vectorise(node: Node, x: Value, dtype: Type) -> list[Value]:
    """Each input is cut, or padded with zeros, to its stated width."""
    parts = []
    for name, width in zip(node.inputs, node.attrs["inputdimensions"], strict=True):
        flat = as_float32(Value(x.builder, name), dtype).op("Flatten")
        padded = flat.op("Pad", integers([0, 0, 0, width]))
        parts.append(padded.op("Slice", integers([0]), integers([width]), integers([1])))
    return [x.builder.concat(parts, axis=1)]


def extract(node: Node, x: Value, dtype: Type) -> list[Value]:
    indices = Value(x.builder, node.inputs[1])
    if np.ndim(x.builder.graph.constants.get(x.name, 0)) == 1:
        return [x.op("Gather", indices)]  # It gives [1, rows], which exporters flatten at once.
    return [x.op("Gather", indices.reshape(-1), axis=-1)]


def classes_of(node: Node) -> Array:
    if texts := node.attrs.get("classlabels_strings"):
        return np.array([text.decode() for text in texts], object)
    return np.array(
        node.attrs.get("classlabels_ints") or node.attrs["classlabels_int64s"], np.int64
    )


def label(scores: Value, classes: Array) -> Value:
    """The class with the highest score, or the first of those that tie."""
    best = scores.op("ArgMax", axis=1, keepdims=0)
    counting = classes.tolist() == list(range(len(classes)))
    return best if counting else scores.builder.op("Gather", classes, best)


def both_margins(score: Value) -> Value:
    """[-s, s], for a model of two classes that scores only the second."""
    return score * np.array([-1.0, 1.0])


def both_shares(score: Value) -> Value:
    """[1 - s, s]."""
    return score.builder.concat([1.0 - score, score], axis=1)


def transformed(scores: Value, transform: bytes) -> Value:
    match transform:
        case b"NONE":
            return scores
        case b"LOGISTIC":
            return scores.op("Sigmoid")
        case b"SOFTMAX":
            return scores.op("Softmax")
        case b"SOFTMAX_ZERO":
            zero = abs(scores).op("LessOrEqual", 1e-7)
            return zero.op("Where", 0.0, zero.op("Where", -1e30, scores).op("Softmax"))
        case b"PROBIT":
            return _probit(scores)
    raise ValueError(f"{transform!r} is not a post_transform")


def _probit(p: Value) -> Value:
    """Winitzki's approximation of the normal quantile, which is what runtimes compute.

    Its sqrt(v^2 + w) - v is written as a quotient, since the difference cancels near p = 1/2.
    """
    a = 0.147
    log = abs((p * (1.0 - p) * 4.0).op("Log"))
    v, w = 2 / (math.pi * a) - log * 0.5, log / a
    size = (w * 2.0 / ((v * v + w).op("Sqrt") + v)).op("Sqrt")
    return p.op("Less", 0.5).op("Where", -size, size)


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


SPELLINGS: dict[str, Spelling] = {
    "ArrayFeatureExtractor": extract,
    "Binarizer": binarise,
    "FeatureVectorizer": vectorise,
    "Imputer": impute,
    "LinearClassifier": classify,
    "LinearRegressor": regress,
    "Normalizer": normalise,
    "Scaler": scale,
    "ZipMap": lambda node, x, dtype: [x.op("Identity")],
}
