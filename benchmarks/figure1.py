"""Figure 1 of Ioffe and Szegedy (arXiv 1502.03167), with layer norm as a third curve.

Binary MNIST through three sigmoid layers of 100, for 50,000 steps of 60 rows. The paper gives no
learning rate and no scale for its small Gaussian weights, so every curve gets the same ones here.
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from threadpoolctl import threadpool_limits

from batchproof.tensors import Array
from batchproof_training.fit.loop import Examples, minibatches
from batchproof_training.fit.network import (
    Network,
    Norm,
    backward,
    forward,
    initialise,
    starting_statistics,
)
from batchproof_training.fit.norms import MOMENTUM, blend, unbiased
from batchproof_training.fit.optimisation import cross_entropy
from benchmarks.accuracy import read_idx
from benchmarks.tables import print_table

STEPS, EVERY, ROWS, RATE, SCALE = 50_000, 500, 60, 0.5, 0.05
NAMES: dict[Norm, str] = {"none": "no norm", "batch": "batch norm", "layer": "layer norm"}


def curve(norm: Norm, training: Examples, test: Examples) -> Array:
    """At each checkpoint: the step, test accuracy, and three percentiles of one unit's input."""
    rng = np.random.default_rng(0)
    network = Network(initialise([784, 100, 100, 100, 10], norm, rng).layers, norm, "sigmoid")
    for layer in network.layers:
        layer.weights[:] = rng.normal(0, SCALE, layer.weights.shape)
    running, points = starting_statistics(network), []
    batches = (batch for _ in itertools.count() for batch in minibatches(60_000, ROWS, rng))
    for step, batch in zip(range(1, STEPS + 1), batches, strict=False):
        outputs, tape = forward(network, training.x[batch])
        gradients = backward(
            network, tape, cross_entropy(outputs, training.y[batch], training.weights[batch])[1]
        )
        for parameter, gradient in zip(network.parameters(), gradients, strict=True):
            parameter -= RATE * gradient
        running = [
            blend(old, unbiased(new, ROWS), MOMENTUM)
            for old, new in zip(running, tape.moments, strict=False)
        ]
        if step % EVERY == 0:
            outputs, tape = forward(network, test.x, running)
            unit = np.percentile(tape.inputs[-1][:, 0].astype(np.float64), [15, 50, 85])
            accuracy = np.mean(outputs.argmax(axis=1) == test.y)
            points.append([step, accuracy, *np.log(unit / (1 - unit))])  # undoes the sigmoid
    return np.array(points)


def draw(curves: dict[Norm, Array], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "batchproof"}
    figure, (first, *others) = plt.subplots(1, 4, figsize=(11, 2.8), layout="constrained")
    for index, (axis, (norm, points)) in enumerate(zip(others, curves.items(), strict=True)):
        thousands = points[:, 0] / 1000
        first.plot(thousands, points[:, 1], label=NAMES[norm], color=f"C{index}")
        axis.plot(thousands, points[:, 2:], color=f"C{index}")
        axis.set(title=f"One unit's input: {NAMES[norm]}", xlabel="thousands of steps")
        axis.sharey(others[0])
    first.set(title="Test accuracy", xlabel="thousands of steps", ylim=(0.85, 1))
    first.legend()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder of MNIST's four IDX files")
    parser.add_argument("--out", type=Path, default=Path("docs/explanation/figure1.svg"))
    args = parser.parse_args()
    parts = [read_idx(args.mnist, part) for part in ("train", "t10k")]
    training, test = (
        Examples((x > 127).astype(np.float32), y, np.ones(len(y), "f")) for x, y in parts
    )
    with threadpool_limits(1):
        curves = {norm: curve(norm, training, test) for norm in NAMES}
    draw(curves, args.out)
    lines = []
    for norm, points in curves.items():
        scores = [f"{points[step // EVERY - 1, 1]:.4f}" for step in (1000, 5000, STEPS)]
        reached = (f"{step:,.0f}" for step, accuracy in points[:, :2] if accuracy >= 0.96)
        lines.append([NAMES[norm], *scores, next(reached, "never")])
    print_table(["Norm", "After 1,000 steps", "5,000", "50,000", "Steps to 0.96"], lines)
