"""Each loss returns its mean over the rows, and its gradient at the network's raw outputs."""

from collections.abc import Callable

import numpy as np

from batchproof.tensors import Array
from batchproof_training.graph.portable import average, exp, log, total

Loss = Callable[[Array, Array], tuple[float, Array]]


def cross_entropy(logits: Array, classes: Array) -> tuple[float, Array]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    odds = exp(shifted)
    sums = total(odds, 1)
    true = np.arange(len(classes)), classes
    gradient = odds / sums[:, None]
    gradient[true] -= 1
    return float(average(log(sums) - shifted[true])), gradient / len(classes)


def squared_error(outputs: Array, values: Array) -> tuple[float, Array]:
    residuals = outputs - values[:, None]
    return float(average(np.square(residuals[:, 0]))), residuals * (2 / len(values))
