"""Operators in numpy, where `onnx.reference` would compute in float32 whatever it is given."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchproof.tensors import Array
from batchproof_training.graph import tree_reference
from batchproof_training.graph.structure import Node

_erf = np.vectorize(math.erf, otypes=[np.float64])


def erf(node: Node, inputs: list[Array]) -> list[Array]:
    return [_erf(inputs[0]).astype(inputs[0].dtype)]


def gelu(node: Node, inputs: list[Array]) -> list[Array]:
    (x,) = inputs
    if node.attrs.get("approximate") == b"tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        gate = _erf(x / math.sqrt(2))
    return [(x * (1 + gate) / 2).astype(x.dtype)]


def group_norm(node: Node, inputs: list[Array]) -> list[Array]:
    x, scale, bias = inputs
    groups = x.reshape(len(x), node.attrs["num_groups"], -1)
    centred = groups - groups.mean(axis=2, keepdims=True)
    normal = centred / np.sqrt(groups.var(axis=2, keepdims=True) + node.attrs.get("epsilon", 1e-5))
    by_channel = normal.reshape(len(x), len(scale), -1) * scale[:, None] + bias[:, None]
    return [by_channel.reshape(x.shape)]


REFERENCES: dict[str, Callable[[Node, list[Array]], Sequence[Any]]] = {
    "Erf": erf,
    "Gelu": gelu,
    "GroupNormalization": group_norm,
    **tree_reference.REFERENCES,
}
