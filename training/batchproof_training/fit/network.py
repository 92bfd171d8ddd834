"""The network's forward and backward passes. Statistics are values, passed in and returned."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np

from batchproof.compiler.ir.portable import exp, product, total
from batchproof.tensors import Array
from batchproof_training.fit.norms import (
    OVER_BATCH,
    OVER_ROW,
    Moments,
    moments,
    normalise,
    normalise_backward,
)

Norm = Literal["batch", "layer", "none"]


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

    inputs: list[Array] = field(default_factory=list)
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
        tape.inputs.append(x)
        z = product(x, layer.weights)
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
    tape.inputs.append(x)
    return product(x, last.weights) + last.beta, tape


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
            d_out = normalise_backward(
                d_out * layer.gamma, normal, tape.moments[index], _axis(network)
            )
        gradients[:0] = [product(tape.inputs[index].T, d_out), d_gamma, d_beta]
        if index:
            d_out = product(d_out, layer.weights.T)
    return gradients


def _axis(network: Network) -> int:
    return OVER_BATCH if network.norm == "batch" else OVER_ROW
