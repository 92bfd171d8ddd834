"""How a table is trained on: the network, the optimiser's settings, and the rows held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from batchproof.errors import BatchproofError
from batchproof.options.training import Freeze, Norm
from batchproof.tensors import Array
from batchproof_training.fit.optimisation import Loss, cross_entropy, squared_error

HIDDEN, MEMBER_HIDDEN, MEMBERS = (256, 256), (64, 64), 5
FEWEST_ROWS = 5
_FEWEST_FOR_MEMBERS = 200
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
    chance: float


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
    """Two classes are mostly a faint signal in noise. Small, firmly held members suit that."""
    several = classes == 2 and hidden is None and norm != "layer" and rows >= _FEWEST_FOR_MEMBERS
    widths = [features, *(hidden or (MEMBER_HIDDEN if several else HIDDEN)), classes or 1]
    if sum(a * b for a, b in pairwise(widths)) > _MOST_WEIGHTS:
        raise BatchproofError(f"Layers of {widths} have over {_MOST_WEIGHTS:,} weights, the limit.")
    # Small tables need more passes.
    if several:
        epochs = epochs or (20 if rows < 2000 else 12)
    else:
        epochs = epochs or min(100, max(20, round(160_000 / rows)))
    batch = min(512 if several else 256, max(32, 2 ** (rows // 16).bit_length() // 2))
    return Recipe(
        widths=widths,
        loss=cross_entropy if classes else squared_error,
        norm=norm,
        freeze=freeze,
        members=MEMBERS if several else 1,
        epochs=epochs,
        batch=batch,
        rate=8e-3,
        # Decay compounds with every step, so a long run gets less of it.
        weight_decay=min(0.5, 600 * batch / (rows * epochs)),
        dropout=0.3 if several else 0.15,
        chance=0.2 if several else 1.0 if classes else 0.5,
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
    every = recipe.members if recipe.members > 1 else 5 if rows < 2000 else 10
    classes = np.zeros(len(sizes))
    if recipe.loss is cross_entropy:  # A group counts for the rarest class that it has.
        rarest = np.lexsort((np.bincount(targets.astype(int))[targets.astype(int)], group_of))
        classes = targets[rarest[np.cumsum(sizes) - sizes]]
    order = rng.permutation(len(sizes))
    if recipe.members == 1:
        if recipe.loss is cross_entropy:
            order = np.delete(order, np.unique(classes[order], return_index=True)[1])
        if not len(order):
            unit = "row" if len(sizes) == rows else "group of rows"
            raise BatchproofError(
                f"Every class has a single {unit}, so none can be held out to validate."
            )
        order = order[sizes[order] <= max(2 * rows // every, sizes[order].min())]
    order = order[np.lexsort((sizes[order], classes[order]))]
    # Starting midway, a lone fold gets neither the smallest groups nor the largest.
    start = min(every, len(order)) // 2 if recipe.members == 1 and len(sizes) < rows else 0
    folds = (order[start + member :: every] for member in range(recipe.members))
    return [np.flatnonzero(np.isin(group_of, fold)) for fold in folds]
