"""How good a model is on some rows, beside always giving the same answer."""

import numpy as np

from batchproof.bundle.stats import Score
from batchproof.tensors import Array


def score(
    part: str, predicted: Array, actual: Array, trained_on: Array, *, classify: bool
) -> Score:
    """The baseline answers with the commonest class, or the mean, of the training rows."""
    if classify:
        commonest = np.bincount(trained_on.astype(int)).argmax()
        value, baseline = (float(np.mean(guess == actual)) for guess in (predicted, commonest))
    else:
        value, baseline = (
            float(np.sqrt(np.mean(np.square(guess - actual))))
            for guess in (predicted, trained_on.mean())
        )
    return Score(part, "accuracy" if classify else "rmse", value, baseline, len(actual))
