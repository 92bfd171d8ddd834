"""The one measure of how far two sets of answers lie apart."""

import numpy as np
import pytest

from batchproof.compiler.judge.distance import distances


@pytest.mark.parametrize("size", [1e-200, 1.0, 1e200])
def test_a_row_is_measured_against_the_usual_size_or_its_own_if_larger(size):
    theirs = size * np.array([[0.0, 0.0], [1.0, -1.0], [100.0, 100.0]])
    found = distances(theirs + size, theirs, usual=10 * size)
    np.testing.assert_allclose(found, [0.1, 0.1, 0.01])


def test_only_what_exceeds_a_files_rounding_counts():
    found = distances(np.array([[1.004], [1.015]]), np.ones((2, 1)), rounding=0.005)
    np.testing.assert_allclose(found, [0, 0.01])
