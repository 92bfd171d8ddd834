"""The encoders of `ai.onnx.ml`, in all their versions, as one kind of lookup."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper

from batchproof.errors import BatchproofError
from batchproof.tensors import Array

ENCODERS = {"CategoryMapper", "LabelEncoder", "OneHotEncoder"}
# Operators that only move the values of their first input. Concat moves those of all.
MOVES = {
    "ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice",
    "Split", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip

_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32}
_DEFAULTS = {"O": ("string", "_Unused"), "i": ("int64", -1), "f": ("float", -0.0)}


@dataclass(frozen=True)
class Lookup:
    keys: Array
    # The value for an unknown key, and then each key's. A one-hot encoder has none.
    values: Array | None = None
    closed: bool = False  # whether an unknown key is an error


def read_lookup(op: str, attrs: Mapping[str, Any], *, from_text: bool) -> Lookup:
    """`from_text` settles the direction of the encoders that work both ways."""
    if op == "OneHotEncoder":
        return Lookup(_listed(op, attrs, "cats"), closed=not attrs.get("zeros", 1))
    if op == "CategoryMapper" or "classes_strings" in attrs:
        texts = as_text(np.array(attrs.get("cats_strings") or attrs.get("classes_strings"), object))
        numbers = np.array(attrs.get("cats_int64s") or range(texts.size), np.int64)
        keys, values = (texts, numbers) if from_text else (numbers, texts)
    else:
        keys, values = _listed(op, attrs, "keys"), _listed(op, attrs, "values")
    if keys.ndim != 1 or keys.shape != values.shape:
        raise BatchproofError(f"The model has a {op} node without a value for each key.")
    name, usual = _DEFAULTS[values.dtype.kind]
    default = np.array([attrs.get(f"default_{name}", usual)], values.dtype)
    if "default_tensor" in attrs:
        default = numpy_helper.to_array(attrs["default_tensor"]).reshape(1).astype(values.dtype)
    return Lookup(keys, np.concatenate([as_text(default), values]))


def as_text(array: Array) -> Array:
    """Strings in any of ONNX's forms as `str` objects. Numbers stay as they are."""
    if array.dtype.kind not in "OSU":
        return array
    texts = [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in array.flat]
    return np.array(texts, object).reshape(array.shape)


def _listed(op: str, attrs: Mapping[str, Any], role: str) -> Array:
    if f"{role}_tensor" in attrs:
        return as_text(numpy_helper.to_array(attrs[f"{role}_tensor"]))
    for suffix, dtype in _TYPES.items():
        if values := attrs.get(f"{role}_{suffix}"):
            return as_text(np.array(values, dtype))
    raise BatchproofError(f"The model has a {op} node that lists no {role}.")
