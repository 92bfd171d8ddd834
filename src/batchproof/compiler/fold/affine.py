"""A frozen batch norm is a multiply and an add for each channel.

(x - mean) / sqrt(var + eps) * gamma + beta  =  x * scale + shift
scale = gamma / sqrt(var + eps)                 shift = beta - mean * scale
"""

from dataclasses import dataclass

import numpy as np

from batchproof.compiler.ir.graph import Graph, Node
from batchproof.compiler.operators.normalization import epsilon
from batchproof.errors import BatchproofError
from batchproof.tensors import Array


class DeclinedError(Exception):
    """A fold that would change the values. The message says why."""


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, where the channels lie along `axis` of a tensor of `rank` axes."""

    scale: Array
    shift: Array
    axis: int
    rank: int

    def along(self, vector: Array) -> Array:
        """A value for each channel, shaped to broadcast against the tensor."""
        return vector.reshape(-1, *[1] * (self.rank - 1 - self.axis))

    def per_channel(self, constant: Array) -> Array | None:
        """A constant as a value for each channel, or None if it varies along another axis."""
        shape = (1,) * (self.rank - constant.ndim) + constant.shape
        if len(shape) > self.rank or constant.size != shape[self.axis]:
            return None
        return np.broadcast_to(constant.ravel(), self.scale.shape)


def affine_of(graph: Graph, norm: Node, rank: int) -> Affine:
    if not all(name in graph.constants for name in norm.inputs[1:]):
        raise BatchproofError(f"Cannot export: the gamma and beta of {norm} are not constants.")
    gamma, beta, mean, variance = map(graph.wide, norm.inputs[1:])
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + epsilon(norm))
        shift = beta - mean * scale
    if not np.isfinite(shift).all():
        raise BatchproofError(
            f"Cannot export: {norm} has a statistic that is not finite, or a variance plus "
            "epsilon that is not above zero."
        )
    return Affine(scale, shift, min(1, rank - 1), rank)


def weights_of(graph: Graph, node: Node, index: int, default: float | None = None) -> Array:
    """One of a layer's constant inputs in float64, or `default` if it is left out."""
    name = node.input(index)
    if not name and default is not None:
        return np.array(default)
    if name not in graph.constants:
        raise DeclinedError(f"the weights of {node} are not constants")
    return graph.wide(name)
