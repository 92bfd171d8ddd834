"""The operators that prepare a model's features."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from batchproof_training.graph.builder import Value, integers
from batchproof_training.graph.structure import Node

Type: TypeAlias = np.dtype[Any]
Spelling = Callable[[Node, Value, Type], list[Value]]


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


SPELLINGS: dict[str, Spelling] = {
    "ArrayFeatureExtractor": extract,
    "Binarizer": binarise,
    "FeatureVectorizer": vectorise,
    "Imputer": impute,
    "Normalizer": normalise,
    "Scaler": scale,
    "ZipMap": lambda node, x, dtype: [x.op("Identity")],
}
