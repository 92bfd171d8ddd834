"""From a dataset to a frozen network, as ONNX with its norms still in place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from batchproof.bundle.manifest import Table
from batchproof.compiler.ir.portable import average, deviation, exp, total
from batchproof.options.training import TrainingOptions
from batchproof.tensors import Array
from batchproof_training.data.dataset import Dataset
from batchproof_training.fit.features import learn_features
from batchproof_training.fit.loop import Epoch, Examples, Fitted, fit
from batchproof_training.fit.recipe import choose_recipe, deal_folds
from batchproof_training.fit.to_onnx import source_model


@dataclass(frozen=True)
class Learned:
    model: onnx.ModelProto
    fitted: Fitted
    trained_rows: Array  # those that some member was fitted to
    held_rows: Array  # those held out from some member, in the order of `fitted.held_out`

    @property
    def probabilities(self) -> Array:
        """For each held-out row, from the member that was not fitted to it."""
        logits = self.fitted.held_out
        exponentials = exp(logits - logits.max(axis=1, keepdims=True))
        shares: Array = exponentials / total(exponentials, 1, keep=True)
        return shares


def learn(
    table: Table,
    dataset: Dataset,
    groups: Array,
    options: TrainingOptions,
    on_epoch: Callable[[Epoch], object],
) -> Learned:
    rng = np.random.default_rng(options.seed)
    features = learn_features(table, dataset.features)
    x, y = features.apply(dataset.features), dataset.target
    recipe = choose_recipe(
        len(x),
        x.shape[1],
        len(table.classes),
        hidden=options.hidden,
        norm=options.norm,
        freeze=options.freeze,
        epochs=options.epochs,
    )
    folds = deal_folds(y, groups, recipe, rng)
    mean, spread = float(average(y)), deviation(y) or 1.0
    y = y.astype(int) if table.classes else ((y - mean) / spread).astype(np.float32)
    weights = (dataset.weights / average(dataset.weights)).astype(np.float32)
    fitted = fit(Examples(x, y, weights), folds, recipe, rng, on_epoch)
    trained = np.arange(len(x))
    if len(folds) == 1:
        trained = np.setdiff1d(trained, folds[0])
    model = source_model(fitted, features, table, (mean, spread))
    return Learned(model, fitted, trained, np.concatenate(folds))
