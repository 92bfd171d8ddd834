"""The contents of a bundle's `reasons.msgpack`: what reasons start from, and how they are exact."""

from typing import Any, Literal

import msgspec
import numpy as np

from batchproof.tensors import Array, Tensors

# What a sum is to the model's output: that output itself, or what a sigmoid, a softmax of more than
# two classes or exp turns into it.
Scale = Literal["output", "log-odds", "margin", "log"]


class Trees(msgspec.Struct, frozen=True):
    """Each array but `roots` has an entry for every node, or for every value in a leaf."""

    roots: Array
    # A node leads to `true` if its feature is from `low` to `high`, or is NaN and it has `missing`.
    # A leaf leads to itself.
    feature: Array
    low: Array
    high: Array
    missing: Array
    true: Array
    false: Array
    # A leaf's values, and the target that each is added to.
    leaf: Array
    target: Array
    value: Array


class Terms(msgspec.Struct, frozen=True):
    """A model's scores as `bias + features @ linear + targets @ from_targets`.

    Each feature comes from one column, and the targets are sums of trees over the features.
    """

    scale: Scale
    graph: bytes  # ONNX, from the model's inputs to the features, in steps that round one way
    columns: Array  # of each feature
    bias: Array
    linear: Array
    trees: Trees | None
    from_targets: Array


class Basis(msgspec.Struct, frozen=True):
    about: str  # the reference, in words
    reference: Tensors
    typical: Tensors  # one row that stands for the reference rows in a reason
    terms: Terms | None = None

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=_from_array)

    @staticmethod
    def from_bytes(content: bytes) -> "Basis":
        return msgspec.msgpack.decode(content, type=Basis, dec_hook=_to_array)


def _from_array(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.name, array.shape, array.tobytes()


def _to_array(kind: Any, stored: Any) -> Array:
    dtype, shape, data = stored
    return np.frombuffer(data, dtype).reshape(shape)
