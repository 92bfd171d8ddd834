"""The losses, and the optimiser that lowers them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from batchproof.compiler.ir.portable import average, exp, log, total
from batchproof.tensors import Array

Loss = Callable[[Array, Array, Array], tuple[float, Array]]  # outputs, targets, the rows' weights

_BETA1, _BETA2, _EPS = 0.9, 0.99, 1e-8
_WARM_UP = 0.05  # the share of the steps over which the rate rises
_GATE_RATE, _GATE_DECAY = 6, 1 / 3  # as multiples of the weights' own


def cross_entropy(logits: Array, classes: Array, weights: Array) -> tuple[float, Array]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    exponentials = exp(shifted)
    sums = total(exponentials, 1)
    true = np.arange(len(classes)), classes
    gradient = exponentials / sums[:, None]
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


class AdamW:
    """Updates parameters in place. Only matrices decay: a norm's gamma and beta do not.

    Adam gives every weight steps of one size, even that of a category seen twice. With `pooled`,
    a weight whose gradients are small for its matrix takes smaller steps.
    """

    def __init__(
        self, parameters: Sequence[Array], weight_decay: float, *, pooled: bool = False
    ) -> None:
        self._state = [(p, np.zeros_like(p), np.zeros_like(p)) for p in parameters]
        self._weight_decay, self._pooled = weight_decay, pooled
        # The betas to the power of the step, by multiplying: `**` would call libm.
        self._beta1_power = self._beta2_power = 1.0

    def step(self, gradients: Sequence[Array], rate: float) -> None:
        self._beta1_power *= _BETA1
        self._beta2_power *= _BETA2
        size = rate * math.sqrt(1 - self._beta2_power) / (1 - self._beta1_power)
        for (parameter, mean, square), gradient in zip(self._state, gradients, strict=True):
            # The tiny term keeps unused weights' averages from decaying into slow subnormals.
            gradient = gradient + 1e-15
            mean += (1 - _BETA1) * (gradient - mean)
            square += (1 - _BETA2) * (gradient * gradient - square)
            if self._pooled:
                square = (square + average(square.ravel())) / 2
            if parameter.ndim > 1:
                parameter *= 1 - rate * self._weight_decay
            parameter -= size * mean / (np.sqrt(square) + _EPS)


class GatedAdamW:
    """AdamW that learns the first layer as `gates * free`, with one gate for each feature.

    Both factors decay, which acts as a group lasso: a feature that does not help fades from every
    unit at once, much as a tree would never split on it. The network sees only the product.
    """

    def __init__(self, parameters: Sequence[Array], weight_decay: float) -> None:
        self._weights, *others = parameters
        self._free, self._gates = self._weights.copy(), np.ones_like(self._weights[:, :1])
        self._adam_free = AdamW([self._free], weight_decay, pooled=True)
        self._adam_gates = AdamW([self._gates], weight_decay * _GATE_DECAY)
        self._adam_others = AdamW(others, weight_decay)

    def step(self, gradients: Sequence[Array], rate: float) -> None:
        d_weights, *others = gradients
        d_free, d_gates = d_weights * self._gates, total(d_weights * self._free, 1, keep=True)
        self._adam_free.step([d_free], rate)
        self._adam_gates.step([d_gates], rate * _GATE_RATE)
        self._adam_others.step(others, rate)
        np.multiply(self._gates, self._free, out=self._weights)


def schedule(progress: float) -> float:
    """The share of the full rate, from 0 to 1 of training: a short warm-up, then a cubic's fall."""
    return min(progress / _WARM_UP, 1 - progress * progress * (3 - 2 * progress))
