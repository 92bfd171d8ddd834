"""From a model's raw scores to its labels and probabilities."""

import math

import numpy as np

from batchproof.tensors import Array
from batchproof_training.graph.builder import Value
from batchproof_training.graph.structure import Node

# In the order in which TreeEnsemble numbers them.
TRANSFORMS = [b"NONE", b"SOFTMAX", b"LOGISTIC", b"SOFTMAX_ZERO", b"PROBIT"]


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
