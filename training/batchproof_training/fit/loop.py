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

_LEAST_SHARE = 0.15  # of the newest epoch in the averaged network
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
    of: int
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
    others = [np.setdiff1d(np.arange(len(examples.x)), fold) for fold in folds]
    held = examples.take(np.concatenate(folds))
    history: list[Epoch] = []
    best = None
    threads, learners = Threads(), [_epochs(examples, rows, recipe, rng) for rows in others]
    for _ in range(recipe.epochs):
        with threads.epoch():
            members = [next(learner) for learner in learners]
        pairs = zip(members, folds, strict=True)
        outputs = np.concatenate(
            [predict(m.network, m.statistics, examples.x[f]) for m, f in pairs]
        )
        training_loss = math.fsum(member.training_loss for member in members) / len(members)
        if not math.isfinite(training_loss):
            raise BatchproofError("Training diverged. Try --norm batch, or fewer hidden layers.")
        loss, _ = recipe.loss(outputs, held.y, held.weights)
        history.append(Epoch(len(history) + 1, recipe.epochs, training_loss, loss))
        on_epoch(history[-1])
        latest = members, history[-1], outputs
        best = latest if best is None or loss < best[1].validation_loss else best
        lowest = best[1].validation_loss
        overfitted = loss > lowest + recipe.chance * math.sqrt(lowest / len(held.x))
        if overfitted and len(history) - best[1].number > recipe.epochs // (1 + len(folds)):
            break

    assert best is not None
    # The last epoch has had the lowest rate, so it wins unless it is worse by more than chance.
    members, kept, outputs = best if overfitted else latest
    statistics = [
        member.statistics
        if recipe.freeze == "running"
        else population_statistics(member.network, examples.x[rows], recipe.batch, rng)
        for member, rows in zip(members, others, strict=True)
    ]
    return Fitted(
        *merge([member.network for member in members], statistics),
        history,
        kept,
        outputs,
        len(folds),
    )


def _epochs(
    examples: Examples, rows: Array, recipe: Recipe, rng: np.random.Generator
) -> Iterator[_Member]:
    """A network after each pass over `rows`: an average of recent ones, with less noise."""
    size, widths = recipe.batch, recipe.widths
    steps, step = recipe.epochs * math.ceil(len(rows) / size), 0
    network = initialise(widths, recipe.norm, rng)
    network.layers[-1].beta[:] = prior(examples.y[rows], examples.weights[rows], widths[-1])
    running = starting_statistics(network)
    averaged, frozen = copy.deepcopy(network), running
    optimiser = GatedAdamW(network.parameters(), recipe.weight_decay)
    for number in range(1, recipe.epochs + 1):
        total = 0.0
        for batch in (examples.take(rows[some]) for some in minibatches(len(rows), size, rng)):
            count = len(batch.x)
            masks = [_dropout_mask((count, width), recipe.dropout, rng) for width in widths[1:-1]]
            outputs, tape = forward(network, batch.x, masks=masks)
            value, gradient = recipe.loss(outputs, batch.y, batch.weights)
            step += 1
            optimiser.step(backward(network, tape, gradient), recipe.rate * schedule(step / steps))
            running = [
                blend(old, unbiased(new, count), MOMENTUM)
                for old, new in zip(running, tape.moments, strict=False)
            ]
            total += value * count

        share = max(3 / (number + 2), _LEAST_SHARE)
        for mean, newest in zip(averaged.parameters(), network.parameters(), strict=True):
            mean += share * (newest - mean)
        frozen = [blend(old, new, share) for old, new in zip(frozen, running, strict=True)]
        yield _Member(copy.deepcopy(averaged), frozen, total / len(rows))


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


def _dropout_mask(shape: tuple[int, int], share: float, rng: np.random.Generator) -> Array:
    """Each 64 random bits decide four units, since drawing a float for each is slow."""
    count = math.prod(shape)
    draws = rng.integers(2**64, size=-(-count // 4), dtype=np.uint64).view(np.uint16)[:count]
    return (draws.reshape(shape) >= round(share * 2**16)) * np.float32(1 / (1 - share))


class Threads:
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
        count, began = min(self._seconds, key=self._seconds.__getitem__), time.perf_counter()
        with self._blas.limit(limits=count):
            yield
        self._seconds[count] = time.perf_counter() - began
