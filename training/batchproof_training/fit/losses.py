"""Each loss returns its mean over the rows, and its gradient at the network's raw outputs."""

from collections.abc import Callable

import numpy as np

from batchproof.tensors import Array

Loss = Callable[[Array, Array], tuple[float, Array]]


def cross_entropy(logits: Array, classes: Array) -> tuple[float, Array]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    true = np.arange(len(classes)), classes
    gradient = np.exp(log_probabilities)
    gradient[true] -= 1
    return -float(log_probabilities[true].mean()), gradient / len(classes)


def squared_error(outputs: Array, values: Array) -> tuple[float, Array]:
    residuals = outputs - values[:, None]
    return float(np.square(residuals).mean()), residuals * (2 / len(values))
