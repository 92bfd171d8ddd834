from dataclasses import replace

import numpy as np
import pytest

from batchproof_training.fit import loop
from batchproof_training.fit.loop import Examples, fit, minibatches, population_statistics
from batchproof_training.fit.network import Layer, Network, backward, forward, initialise
from batchproof_training.fit.norms import OVER_BATCH, OVER_ROW, moments, normalise
from batchproof_training.fit.optimisation import cross_entropy, squared_error
from batchproof_training.fit.recipe import choose_recipe

ROWS = np.array([[*row] for row in str.split("315 647 428 334 852 512 238 848 167 142")], float)


def in_float64(widths, norm, activation="relu"):
    rng = np.random.default_rng(0)
    shapes = initialise(widths, norm, rng).layers
    drawn = [[rng.normal(size=a.shape) for a in (x.weights, x.gamma, x.beta)] for x in shapes]
    return Network([Layer(*arrays) for arrays in drawn], norm, activation)


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.parametrize("norm", ["batch", "layer", "none"])
@pytest.mark.parametrize(("loss", "outputs"), [(cross_entropy, 3), (squared_error, 1)])
def test_gradients_match_finite_differences(norm, activation, loss, outputs):
    rng = np.random.default_rng(1)
    network, x = in_float64([4, 5, 6, outputs], norm, activation), rng.normal(size=(7, 4))
    y, masks = rng.integers(0, 3, 7), [2.0 * (rng.random((7, n)) > 0.2) for n in (5, 6)]
    weights = rng.uniform(0, 2, 7)
    result, tape = forward(network, x, masks=masks)
    gradients = backward(network, tape, loss(result, y, weights)[1])
    for parameter, gradient in zip(network.parameters(), gradients, strict=True):
        for index in np.ndindex(parameter.shape):
            sides = []
            for step in (1e-6, -2e-6, 1e-6):
                parameter[index] += step
                sides.append(loss(forward(network, x, masks=masks)[0], y, weights)[0])
            slope = (sides[0] - sides[1]) / 2e-6
            assert gradient[index] == pytest.approx(slope, rel=1e-5, abs=1e-7)


def test_batch_norm_reproduces_the_worked_example():
    batches = np.split(ROWS, 5)
    means = [moments(batch, OVER_BATCH).mean[0].tolist() for batch in batches]
    assert means == [[4.5, 2.5, 6], [3.5, 2.5, 6], [6.5, 3, 2], [5, 3.5, 8], [1, 5, 4.5]]
    normal = normalise(batches[2], moments(batches[2], OVER_BATCH))  # Its last column is constant.
    expected = [1.5 / np.sqrt(2.25 + 1e-5), 2 / np.sqrt(4 + 1e-5), 0]
    np.testing.assert_allclose(normal, [expected, np.negative(expected)], rtol=1e-12)


def test_layer_norm_reproduces_the_worked_example():
    found = moments(ROWS, OVER_ROW)
    means = [3, 5.667, 4.667, 3.333, 5, 2.667, 4.333, 6.667, 4.667, 2.333]
    variances = [2.667, 1.556, 6.222, 0.222, 6, 2.889, 6.889, 3.556, 6.889, 1.556]
    assert found.mean.ravel().round(3).tolist() == means
    assert found.variance.ravel().round(3).tolist() == variances
    np.testing.assert_allclose(normalise(ROWS, found)[4], [3, 0, -3] / np.sqrt(6 + 1e-5))


def test_a_row_depends_on_its_batch_in_training_mode_and_not_once_frozen():
    network = in_float64([3, 4, 2], "batch")
    one, other = ROWS[[0, 1, 2, 3]], ROWS[[0, 7, 8, 9]]
    assert np.abs(forward(network, one)[0][0] - forward(network, other)[0][0]).max() > 0.1

    frozen = population_statistics(network, ROWS, 5, np.random.default_rng(0))
    before = [(m.mean.tobytes(), m.variance.tobytes()) for m in frozen]
    answers = [forward(network, batch, frozen)[0][0].tobytes() for batch in (one, other)]
    assert answers[0] == answers[1]
    assert [(m.mean.tobytes(), m.variance.tobytes()) for m in frozen] == before


def test_the_pass_after_training_is_algorithm_2():
    network = in_float64([3, 4, 2], "batch")
    (found,) = population_statistics(network, ROWS, 2, np.random.default_rng(0))
    batches = minibatches(10, 2, np.random.default_rng(0))
    inputs = [ROWS[batch] @ network.layers[0].weights for batch in batches]
    np.testing.assert_allclose(found.mean[0], np.mean([z.mean(0) for z in inputs], 0))
    np.testing.assert_allclose(found.variance[0], 2 * np.mean([z.var(0) for z in inputs], 0))


def test_the_running_statistics_are_pytorchs():
    """Each batch adds a tenth of its mean and of its unbiased variance, starting from 0 and 1."""
    x, y, weights = ROWS.astype(np.float32), np.arange(10) % 2, np.ones(10, np.float32)
    recipe = choose_recipe(9, 3, 2, hidden=[4], norm="batch", freeze="running", epochs=1)
    still = replace(recipe, rate=0.0, batch=3, dropout=0.0)  # so that the weights stay as they are
    seen, deal = [], loop.minibatches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "minibatches", lambda *given: seen.extend(deal(*given)) or seen)
        fitted = fit(Examples(x, y, weights), [np.array([9])], still, np.random.default_rng(0), str)
    mean, variance = 0, 1
    for batch in seen:
        z = ROWS[batch] @ fitted.network.layers[0].weights
        mean, variance = 0.9 * mean + 0.1 * z.mean(0), 0.9 * variance + 0.1 * z.var(0, ddof=1)
    assert len(seen) == 3
    np.testing.assert_allclose(fitted.statistics[0].mean[0], mean, rtol=1e-4)
    np.testing.assert_allclose(fitted.statistics[0].variance[0], variance, rtol=1e-4)


@pytest.mark.parametrize("rows", [2, 33, 65, 257])
def test_no_minibatch_is_a_single_row(rows):
    batches = list(minibatches(rows, 32, np.random.default_rng(0)))
    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert min(map(len, batches)) > 1
