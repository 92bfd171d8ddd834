"""Each loss returns its mean over the rows, and its gradient at the network's raw outputs."""

from collections.abc import Callable

import numpy as np

from batchproof.compiler.ir.portable import average, exp, log, total
from batchproof.tensors import Array

Loss = Callable[[Array, Array, Array], tuple[float, Array]]  # outputs, targets, the rows' weights


def cross_entropy(logits: Array, classes: Array, weights: Array) -> tuple[float, Array]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    odds = exp(shifted)
    sums = total(odds, 1)
    true = np.arange(len(classes)), classes
    gradient = odds / sums[:, None]
    gradient[true] -= 1
    loss = average((log(sums) - shifted[true]) * weights)
    return float(loss), gradient * (weights / len(classes))[:, None]


def squared_error(outputs: Array, values: Array, weights: Array) -> tuple[float, Array]:
    residuals = outputs - values[:, None]
    loss = average(np.square(residuals[:, 0]) * weights)
    return float(loss), residuals * (weights * (2 / len(values)))[:, None]


def prior(targets: Array, weights: Array, outputs: int) -> Array:
    """The outputs to start from: the classes' shares, which then need no step to learn."""
    if outputs == 1:
        return np.zeros(1)
    logits = log(np.array([total(weights[targets == c]) for c in range(outputs)], float) + 1)
    centred: Array = logits - average(logits)
    return centred
