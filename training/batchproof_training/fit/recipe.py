"""How a table is trained on: the network, the optimiser's settings, and the rows held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchproof.errors import BatchproofError
from batchproof.options.training import Freeze, Norm
from batchproof.tensors import Array
from batchproof_training.fit.optimisation import Loss, cross_entropy, squared_error

_HIDDEN = (256, 256)
_MEMBERS, _MEMBER_HIDDEN = 5, (64, 64)  # of an ensemble
FEWEST_ROWS = 5
_FEWEST_FOR_ENSEMBLE = 200
_MOST_WEIGHTS = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Recipe:
    widths: list[int]
    loss: Loss
    norm: Norm
    freeze: Freeze
    members: int
    epochs: int
    batch: int
    rate: float
    weight_decay: float
    dropout: float
    # What counts as chance in a validation loss L over n rows, in units of sqrt(L / n).
    loss_noise: float


def choose_recipe(
    rows: int,
    features: int,
    classes: int,
    *,
    hidden: Sequence[int] | None,
    norm: Norm,
    freeze: Freeze,
    epochs: int | None,
) -> Recipe:
    """Two classes are mostly a faint signal in noise, which suits an ensemble of small networks."""
    ensemble = classes == 2 and hidden is None and norm != "layer" and rows >= _FEWEST_FOR_ENSEMBLE
    # Small tables need more epochs.
    if ensemble:
        members, hidden = _MEMBERS, _MEMBER_HIDDEN
        largest_batch, dropout = 512, 0.3
        loss_noise = 0.2
        epochs = epochs or (20 if rows < 2000 else 12)
    else:
        members, hidden = 1, hidden or _HIDDEN
        largest_batch, dropout = 256, 0.15
        loss_noise = 1.0 if classes else 0.5
        epochs = epochs or min(100, max(20, round(160_000 / rows)))
    widths = [features, *hidden, classes or 1]
    if sum(a * b for a, b in pairwise(widths)) > _MOST_WEIGHTS:
        raise BatchproofError(f"Layers of {widths} have over {_MOST_WEIGHTS:,} weights, the limit.")
    # The largest power of two that leaves 16 steps in an epoch.
    batch = min(largest_batch, max(32, 2 ** (rows // 16).bit_length() // 2))
    return Recipe(
        widths=widths,
        loss=cross_entropy if classes else squared_error,
        norm=norm,
        freeze=freeze,
        members=members,
        epochs=epochs,
        batch=batch,
        rate=8e-3,
        # Decay compounds with every step, so a long run gets less of it.
        weight_decay=min(0.5, 600 * batch / (rows * epochs)),
        dropout=dropout,
        loss_noise=loss_noise,
    )


def deal_folds(
    targets: Array, groups: Array, recipe: Recipe, rng: np.random.Generator
) -> list[Array]:
    """The rows that each member is judged on, dealt as whole groups in order of class and size.

    So classes keep their shares. A lone network also keeps a group of each class to train on.
    """
    rows = len(targets)
    if rows < FEWEST_ROWS:
        raise BatchproofError(
            f"Training needs at least {FEWEST_ROWS} rows with a target, not {rows}."
        )
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    classify = recipe.loss is cross_entropy
    classes = _rarest_classes(targets, group_of, sizes) if classify else np.zeros(len(sizes))
    order = rng.permutation(len(sizes))
    if recipe.members > 1:
        step, start = recipe.members, 0
    else:
        step = 5 if rows < 2000 else 10  # A fifth or a tenth is held out.
        if classify:
            _, first_of_each_class = np.unique(classes[order], return_index=True)
            order = np.delete(order, first_of_each_class)
        if not len(order):
            unit = "row" if len(sizes) == rows else "group of rows"
            raise BatchproofError(
                f"Every class has a single {unit}, so none can be held out to validate."
            )
        # A group of over twice the fold's size is trained on, unless all are that large.
        order = order[sizes[order] <= max(2 * rows // step, sizes[order].min())]
        # Starting midway, a lone fold gets neither the smallest groups nor the largest.
        start = min(step, len(order)) // 2 if len(sizes) < rows else 0
    order = order[np.lexsort((sizes[order], classes[order]))]
    folds = (order[start + member :: step] for member in range(recipe.members))
    return [np.flatnonzero(np.isin(group_of, fold)) for fold in folds]


def _rarest_classes(targets: Array, group_of: Array, sizes: Array) -> Array:
    """For each group, the rarest class that it has."""
    classes = targets.astype(int)
    by_group_then_rarity = np.lexsort((np.bincount(classes)[classes], group_of))
    group_starts = np.cumsum(sizes) - sizes
    rarest: Array = classes[by_group_then_rarity[group_starts]]
    return rarest
