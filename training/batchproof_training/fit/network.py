"""The network's forward and backward passes. Statistics are values, passed in and returned."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np

from batchproof.compiler.ir.portable import average, exp, operand, total
from batchproof.options.training import Norm
from batchproof.tensors import Array
from batchproof_training.fit.norms import (
    OVER_BATCH,
    OVER_ROW,
    Moments,
    moments,
    normalise,
    normalise_backward,
)


@dataclass(frozen=True)
class Layer:
    """`norm(x @ weights) * gamma + beta`. With no norm, gamma is unused and beta is the bias."""

    weights: Array
    gamma: Array
    beta: Array


@dataclass(frozen=True)
class Network:
    """Hidden layers, each with its norm and ReLU, then a last one with neither."""

    layers: list[Layer]
    norm: Norm
    activation: Literal["relu", "sigmoid"] = "relu"

    def parameters(self) -> list[Array]:
        return [array for x in self.layers for array in (x.weights, x.gamma, x.beta)]


@dataclass
class Tape:
    """What a forward pass saw at each layer, for the backward pass."""

    inputs: list[Array] = field(default_factory=list)  # rounded, as the weights are
    weights: list[Array] = field(default_factory=list)
    moments: list[Moments] = field(default_factory=list)
    normal: list[Array] = field(default_factory=list)
    slopes: list[Array] = field(default_factory=list)  # of the activation, dropout included


def initialise(widths: Sequence[int], norm: Norm, rng: np.random.Generator) -> Network:
    """Weights are uniform within 1 / sqrt(inputs), since normal draws pass through libm."""
    layers = [
        Layer(
            ((2 * rng.random((inputs, outputs)) - 1) / np.sqrt(inputs)).astype(np.float32),
            np.ones(outputs, np.float32),
            np.zeros(outputs, np.float32),
        )
        for inputs, outputs in pairwise(widths)
    ]
    return Network(layers, norm)


def starting_statistics(network: Network) -> list[Moments]:
    hidden = network.layers[:-1] if network.norm == "batch" else []
    return [Moments(np.zeros_like(x.beta[None]), np.ones_like(x.beta[None])) for x in hidden]


def forward(
    network: Network,
    x: Array,
    frozen: Sequence[Moments] | None = None,
    masks: Sequence[Array] | None = None,
) -> tuple[Array, Tape]:
    """The network's raw outputs. Without `frozen`, batch norm uses this batch: training mode.

    `masks` multiply each hidden layer's output, for dropout.
    """
    tape = Tape()
    *hidden, last = network.layers
    for index, layer in enumerate(hidden):
        z = _dense(x, layer.weights, tape)
        if network.norm != "none":
            tape.moments.append(frozen[index] if frozen else moments(z, _axis(network)))
            tape.normal.append(normalise(z, tape.moments[-1]))
            z = tape.normal[-1] * layer.gamma
        z += layer.beta
        if network.activation == "relu":
            x, slope = np.maximum(z, 0), (z > 0).astype(z.dtype)
        else:
            x = 1 / (1 + exp(-z.clip(-60, 60)))
            slope = x * (1 - x)
        if masks:
            x, slope = x * masks[index], slope * masks[index]
        tape.slopes.append(slope)
    return _dense(x, last.weights, tape) + last.beta, tape


def backward(network: Network, tape: Tape, d_out: Array) -> list[Array]:
    """The gradients of a training-mode pass, in the order of `Network.parameters`."""
    gradients: list[Array] = []
    for index, layer in reversed(list(enumerate(network.layers))):
        hidden = index < len(tape.slopes)
        if hidden:
            d_out = d_out * tape.slopes[index]
        d_gamma, d_beta = np.zeros_like(layer.gamma), total(d_out)
        if hidden and network.norm != "none":
            normal = tape.normal[index]
            d_gamma = total(d_out * normal)
            d_normal = d_out * layer.gamma
            if network.norm == "batch":  # Gamma is constant down a column, so the sums are known.
                d_mean = layer.gamma * d_beta / len(normal)
                d_slope = layer.gamma * d_gamma / len(normal)
            else:
                d_mean = average(d_normal, OVER_ROW, keep=True)
                d_slope = average(d_normal * normal, OVER_ROW, keep=True)
            d_out = normalise_backward(d_normal, normal, tape.moments[index], d_mean, d_slope)
        dtype, d_out = d_out.dtype, _rounded(d_out)
        d_weights = (tape.inputs[index].T @ d_out).astype(dtype)
        gradients = [d_weights, d_gamma, d_beta, *gradients]
        if index:
            d_out = (d_out @ tape.weights[index].T).astype(dtype)
    return gradients


def _dense(x: Array, weights: Array, tape: Tape) -> Array:
    """`x @ weights`, summed exactly. Each is rounded once, for the backward pass too."""
    tape.inputs.append(_rounded(x))
    tape.weights.append(_rounded(weights))
    z: Array = (tape.inputs[-1] @ tape.weights[-1]).astype(x.dtype)
    return z


def _rounded(x: Array) -> Array:
    """For a sum along either axis. Only a check of the gradients is in float64, and unrounded."""
    return operand(x, max(x.shape)) if x.dtype == np.float32 else x


def _axis(network: Network) -> int:
    return OVER_BATCH if network.norm == "batch" else OVER_ROW
