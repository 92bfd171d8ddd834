"""Batch norm and layer norm: one formula, averaged down a column or along a row.

y = (x - mean) / sqrt(var + eps) * gamma + beta          var is the biased variance
"""

from dataclasses import dataclass

import numpy as np

from batchproof.compiler.ir.portable import average
from batchproof.tensors import Array

EPS = 1e-5
MOMENTUM = 0.1  # the weight of the newest batch in the running statistics

OVER_BATCH, OVER_ROW = 0, 1


@dataclass(frozen=True)
class Moments:
    mean: Array
    variance: Array


def moments(x: Array, axis: int) -> Moments:
    mean = average(x, axis, keep=True)
    return Moments(mean, average(np.square(x - mean), axis, keep=True))


def normalise(x: Array, by: Moments, eps: float = EPS) -> Array:
    normal: Array = (x - by.mean) * (1 / np.sqrt(by.variance + eps))
    return normal


def normalise_backward(
    d_normal: Array, normal: Array, by: Moments, d_mean: Array, d_slope: Array
) -> Array:
    """The gradient at x, where the moments were themselves taken from x.

    `d_mean` and `d_slope` are the averages, along that axis, of `d_normal` and `d_normal * normal`.
    """
    d_x: Array = (d_normal - d_mean - normal * d_slope) * (1 / np.sqrt(by.variance + EPS))
    return d_x


def unbiased(batch: Moments, rows: int) -> Moments:
    return Moments(batch.mean, batch.variance * (rows / (rows - 1)))


def blend(old: Moments, new: Moments, weight: float) -> Moments:
    return Moments(
        old.mean + weight * (new.mean - old.mean),
        old.variance + weight * (new.variance - old.variance),
    )
