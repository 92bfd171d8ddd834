"""Fitting a network by minibatches, and freezing its statistics."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from batchproof.errors import BatchproofError
from batchproof.runtime.cores import usable_cores
from batchproof.tensors import Array
from batchproof_training.fit.ensemble import merge
from batchproof_training.fit.network import (
    Network,
    backward,
    forward,
    initialise,
    starting_statistics,
)
from batchproof_training.fit.norms import MOMENTUM, Moments, blend, unbiased
from batchproof_training.fit.optimisation import GatedAdamW, prior, schedule
from batchproof_training.fit.recipe import Recipe

_LEAST_SHARE = 0.15  # that the newest epoch has in the averaged network
_EVALUATION_ROWS = 4096


@dataclass(frozen=True)
class Examples:
    x: Array
    y: Array
    weights: Array  # of the rows; they average 1

    def take(self, rows: Array) -> "Examples":
        return Examples(self.x[rows], self.y[rows], self.weights[rows])


@dataclass(frozen=True)
class Epoch:
    number: int
    total: int  # that were planned
    training_loss: float
    validation_loss: float


@dataclass(frozen=True)
class Fitted:
    network: Network
    statistics: list[Moments]
    history: list[Epoch]
    kept: Epoch
    # The raw outputs for each fold's rows in turn, from the member that never saw them.
    held_out: Array
    members: int


@dataclass(frozen=True)
class _Member:
    network: Network
    statistics: list[Moments]
    training_loss: float


@dataclass(frozen=True)
class _Checkpoint:
    epoch: Epoch
    members: list[_Member]
    held_out: Array


def fit(
    examples: Examples,
    folds: Sequence[Array],
    recipe: Recipe,
    rng: np.random.Generator,
    on_epoch: Callable[[Epoch], object],
) -> Fitted:
    """Train a member without each fold, and return them frozen, as one network.

    They go through the epochs together, and stop once the loss on all the folds has clearly risen.
    One fold alone holds too few rare events to tell that.
    """
    training_rows = [np.setdiff1d(np.arange(len(examples.x)), fold) for fold in folds]
    runs = [_epochs(examples, rows, recipe, rng) for rows in training_rows]
    validation = examples.take(np.concatenate(folds))
    patience = recipe.epochs // (1 + len(folds))
    threads = _BlasThreads()
    history: list[Epoch] = []
    best = None
    for number in range(1, recipe.epochs + 1):
        with threads.epoch():
            members = [next(run) for run in runs]
        held_out = np.concatenate(
            [
                _predict(member.network, member.statistics, examples.x[fold])
                for member, fold in zip(members, folds, strict=True)
            ]
        )
        training_loss = math.fsum(member.training_loss for member in members) / len(members)
        if not math.isfinite(training_loss):
            raise BatchproofError("Training diverged. Try --norm batch, or fewer hidden layers.")
        loss, _ = recipe.loss(held_out, validation.y, validation.weights)
        latest = _Checkpoint(Epoch(number, recipe.epochs, training_loss, loss), members, held_out)
        history.append(latest.epoch)
        on_epoch(latest.epoch)

        if best is None or loss < best.epoch.validation_loss:
            best = latest
        lowest = best.epoch.validation_loss
        overfitted = loss > lowest + recipe.loss_noise * math.sqrt(lowest / len(validation.x))
        if overfitted and number - best.epoch.number > patience:
            break

    assert best is not None
    # The last epoch has had the lowest rate, so it wins unless it is worse by more than chance.
    kept = best if overfitted else latest
    if recipe.freeze == "running":
        statistics = [member.statistics for member in kept.members]
    else:
        statistics = [
            population_statistics(member.network, examples.x[rows], recipe.batch, rng)
            for member, rows in zip(kept.members, training_rows, strict=True)
        ]
    network, moments = merge([member.network for member in kept.members], statistics)
    return Fitted(network, moments, history, kept.epoch, kept.held_out, len(folds))


def _epochs(
    examples: Examples, rows: Array, recipe: Recipe, rng: np.random.Generator
) -> Iterator[_Member]:
    """A network after each pass over `rows`: an average of recent ones, with less noise."""
    size, widths = recipe.batch, recipe.widths
    steps = recipe.epochs * math.ceil(len(rows) / size)
    step = 0
    network = initialise(widths, recipe.norm, rng)
    network.layers[-1].beta[:] = prior(examples.y[rows], examples.weights[rows], widths[-1])
    running = starting_statistics(network)
    averaged, frozen = copy.deepcopy(network), running
    optimiser = GatedAdamW(network.parameters(), recipe.weight_decay)
    for number in range(1, recipe.epochs + 1):
        summed_loss = 0.0
        for chosen in minibatches(len(rows), size, rng):
            batch, count = examples.take(rows[chosen]), len(chosen)
            masks = [_dropout_mask((count, width), recipe.dropout, rng) for width in widths[1:-1]]
            outputs, tape = forward(network, batch.x, masks=masks)
            loss, gradient = recipe.loss(outputs, batch.y, batch.weights)
            step += 1
            optimiser.step(backward(network, tape, gradient), recipe.rate * schedule(step / steps))
            running = [
                blend(old, unbiased(new, count), MOMENTUM)
                for old, new in zip(running, tape.moments, strict=False)
            ]
            summed_loss += loss * count

        share = max(3 / (number + 2), _LEAST_SHARE)
        for mean, newest in zip(averaged.parameters(), network.parameters(), strict=True):
            mean += share * (newest - mean)
        frozen = [blend(old, new, share) for old, new in zip(frozen, running, strict=True)]
        yield _Member(copy.deepcopy(averaged), frozen, summed_loss / len(rows))


def minibatches(rows: int, size: int, rng: np.random.Generator) -> Iterator[Array]:
    """Shuffled batches of nearly equal size, so none is a single row, which has no variance."""
    yield from np.array_split(rng.permutation(rows), math.ceil(rows / size))


def _predict(network: Network, statistics: list[Moments], x: Array) -> Array:
    parts = range(0, len(x), _EVALUATION_ROWS)
    return np.concatenate(
        [forward(network, x[i : i + _EVALUATION_ROWS], statistics)[0] for i in parts]
    )


def population_statistics(
    network: Network, x: Array, size: int, rng: np.random.Generator
) -> list[Moments]:
    """Algorithm 2 of Ioffe and Szegedy: average the batch statistics in a pass after training."""
    statistics = starting_statistics(network)
    if network.norm != "batch":
        return statistics
    for count, batch in enumerate(minibatches(len(x), size, rng), start=1):
        _, tape = forward(network, x[batch])
        statistics = [
            blend(mean, unbiased(new, len(batch)), 1 / count)
            for mean, new in zip(statistics, tape.moments, strict=True)
        ]
    return statistics


def _dropout_mask(shape: tuple[int, int], share: float, rng: np.random.Generator) -> Array:
    """Each 64 random bits decide four units, since drawing a float for each is slow."""
    count = math.prod(shape)
    draws = rng.integers(2**64, size=math.ceil(count / 4), dtype=np.uint64).view(np.uint16)[:count]
    return (draws.reshape(shape) >= round(share * 2**16)) * np.float32(1 / (1 - share))


class _BlasThreads:
    """Gives each epoch every core or one, whichever was quicker when it was last tried.

    BLAS's threads wait for each other in every product, so on a busy machine they are far slower
    than one thread alone.
    """

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        allowed = max((pool["num_threads"] for pool in self._blas.info()), default=1)
        # BLAS counts the host's cores, of which a container may have been given few.
        self._seconds = dict.fromkeys([1, min(allowed, usable_cores())], 0.0)

    @contextmanager
    def epoch(self) -> Iterator[None]:
        count = min(self._seconds, key=lambda threads: self._seconds[threads])
        began = time.perf_counter()
        with self._blas.limit(limits=count):
            yield
        self._seconds[count] = time.perf_counter() - began
