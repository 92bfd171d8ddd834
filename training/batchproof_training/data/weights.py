"""How much each row counts."""

import numpy as np

from batchproof.errors import InputError, brief
from batchproof.schema.values import Cells, Notation, to_numbers
from batchproof.tensors import Array


def read_weights(cells: Cells, notation: Notation, used: Array) -> Array:
    """A weight for every row. Only those of the `used` rows need to be there."""
    weights = to_numbers(cells, notation)
    if (bad := used & ~(weights >= 0)).any():
        row = int(bad.argmax())
        given = "missing" if np.isnan(weights[row]) else brief(weights[row].item())
        raise InputError(f"The weight is {given}. A weight is a number, 0 or more.", row)
    if not weights[used].any():
        raise InputError("Every weight is 0, so no row would count.")
    return weights
