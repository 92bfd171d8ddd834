"""The invariance check that every test and every negative control shares."""

import numpy as np
from hypothesis import strategies as st

from batchproof.tensors import changed_rows, join, split, take


def batchings(count, largest=40):
    """Batches of row numbers: any sizes, any order, with repeats."""
    batch = st.lists(st.integers(0, count - 1), min_size=1, max_size=largest)
    return st.lists(batch, min_size=1, max_size=6)


def alone(run, rows):
    return join([run(row) for row in split(rows, 1)])


def changed(run, rows, batches=None, expected=None):
    """How many rows get other bytes in these batches than alone. By default, one batch of all."""
    expected = expected or alone(run, rows)
    batches = batches or [np.arange(len(next(iter(rows.values()))))]
    return sum(int(changed_rows(run(take(rows, b)), take(expected, b)).sum()) for b in batches)
