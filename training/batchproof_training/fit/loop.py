"""Fitting a network by minibatches, and freezing its statistics."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from batchproof.errors import BatchproofError
from batchproof.tensors import Array
from batchproof_training.fit.losses import Loss
from batchproof_training.fit.network import (
    Network,
    Norm,
    backward,
    forward,
    initialise,
    starting_statistics,
)
from batchproof_training.fit.norms import MOMENTUM, Moments, blend, unbiased
from batchproof_training.fit.optimiser import AdamW, schedule
from batchproof_training.fit.threads import Threads

Freeze = Literal["population", "running"]

RATE = 4e-3
WEIGHT_DECAY = 0.1
DROPOUT = 0.15
_LEAST_SHARE = 0.15  # of the newest epoch in the averaged network
# What counts as chance in a validation loss L over n rows, in units of sqrt(L / n).
_CHANCE = 1.0
_EVALUATION_ROWS = 4096


@dataclass(frozen=True)
class Examples:
    x: Array
    y: Array


@dataclass(frozen=True)
class Epoch:
    number: int
    of: int
    training_loss: float
    validation_loss: float


@dataclass(frozen=True)
class Fitted:
    network: Network
    statistics: list[Moments]
    history: list[Epoch]
    kept: Epoch


def fit(
    training: Examples,
    validation: Examples,
    widths: list[int],
    loss: Loss,
    *,
    norm: Norm,
    freeze: Freeze,
    epochs: int | None,
    rng: np.random.Generator,
    on_epoch: Callable[[Epoch], object],
) -> Fitted:
    """Train for `epochs`, or until the validation loss has clearly risen. Returns it frozen."""
    rows = len(training.x)
    size = batch_size(rows)
    epochs = epochs or default_epochs(rows)
    steps = epochs * math.ceil(rows / size)
    network = initialise(widths, norm, rng)
    running = starting_statistics(network)
    averaged, frozen = copy.deepcopy(network), running
    optimiser = AdamW(network.parameters(), WEIGHT_DECAY)
    history: list[Epoch] = []
    best, step, threads = None, 0, Threads()
    for number in range(1, epochs + 1):
        total = 0.0
        with threads.epoch():
            for batch in minibatches(rows, size, rng):
                masks = [_dropout_mask((len(batch), width), rng) for width in widths[1:-1]]
                outputs, tape = forward(network, training.x[batch], masks=masks)
                value, gradient = loss(outputs, training.y[batch])
                step += 1
                optimiser.step(backward(network, tape, gradient), RATE * schedule(step / steps))
                running = [
                    blend(old, unbiased(new, len(batch)), MOMENTUM)
                    for old, new in zip(running, tape.moments, strict=False)
                ]
                total += value * len(batch)

        # What is validated and kept is an average of recent epochs, which has less of their noise.
        share = max(3 / (number + 2), _LEAST_SHARE)
        for mean, newest in zip(averaged.parameters(), network.parameters(), strict=True):
            mean += share * (newest - mean)
        frozen = [blend(old, new, share) for old, new in zip(frozen, running, strict=True)]
        held_out, _ = loss(predict(averaged, frozen, validation.x), validation.y)
        history.append(Epoch(number, epochs, total / rows, held_out))
        on_epoch(history[-1])
        if not math.isfinite(total):
            raise BatchproofError("Training diverged. Try --norm batch, or fewer hidden layers.")
        latest = Fitted(averaged, frozen, history, history[-1])
        if best is None or held_out < best.kept.validation_loss:
            best = replace(latest, network=copy.deepcopy(averaged))
        lowest = best.kept.validation_loss
        overfitted = held_out > lowest + _CHANCE * math.sqrt(lowest / len(validation.x))
        if overfitted and number - best.kept.number > epochs // 2:
            break

    assert best is not None
    # The last epoch has had the lowest rate, so it wins unless it is worse by more than chance.
    best = best if overfitted else latest
    if freeze == "running":
        return best
    statistics = population_statistics(best.network, training.x, size, rng)
    return Fitted(best.network, statistics, history, best.kept)


def batch_size(rows: int) -> int:
    return min(256, max(32, 2 ** (rows // 32).bit_length() // 2))


def default_epochs(rows: int) -> int:
    """Small tables need more passes to make enough steps."""
    return min(100, max(20, round(400_000 / rows)))


def minibatches(rows: int, size: int, rng: np.random.Generator) -> Iterator[Array]:
    """Shuffled batches of nearly equal size, so none is a single row, which has no variance."""
    yield from np.array_split(rng.permutation(rows), math.ceil(rows / size))


def predict(network: Network, statistics: list[Moments], x: Array) -> Array:
    parts = range(0, len(x), _EVALUATION_ROWS)
    return np.concatenate(
        [forward(network, x[i : i + _EVALUATION_ROWS], statistics)[0] for i in parts]
    )


def population_statistics(
    network: Network, x: Array, size: int, rng: np.random.Generator
) -> list[Moments]:
    """Algorithm 2 of Ioffe and Szegedy: average the batch statistics in a pass after training."""
    statistics = starting_statistics(network)
    for count, batch in enumerate(minibatches(len(x), size, rng) if statistics else (), start=1):
        seen = forward(network, x[batch])[1].moments
        statistics = [
            blend(mean, unbiased(new, len(batch)), 1 / count)
            for mean, new in zip(statistics, seen, strict=True)
        ]
    return statistics


def _dropout_mask(shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Each 64 random bits decide four units, since drawing a float for each is slow."""
    count = math.prod(shape)
    draws = rng.integers(2**64, size=-(-count // 4), dtype=np.uint64).view(np.uint16)[:count]
    return (draws.reshape(shape) >= round(DROPOUT * 2**16)) * np.float32(1 / (1 - DROPOUT))
