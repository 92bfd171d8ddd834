"""Several networks as one, whose raw outputs are the average of theirs.

The members' units sit side by side. All read the inputs, none reads another's units, and the last
layer adds them up. A batch norm works on each unit alone, so it folds as it would in one member.
"""

from collections.abc import Sequence

import numpy as np

from batchproof.compiler.ir.portable import average
from batchproof.tensors import Array
from batchproof_training.fit.network import Layer, Network
from batchproof_training.fit.norms import Moments


def merge(
    members: Sequence[Network], statistics: Sequence[list[Moments]]
) -> tuple[Network, list[Moments]]:
    """Layer norm spans its units, so it allows only one member."""
    *hidden, last = zip(*(member.layers for member in members), strict=True)
    layers = []
    for index, alike in enumerate(hidden):  # `alike` has this layer of each member.
        blocks = [layer.weights for layer in alike]
        gamma = np.hstack([layer.gamma for layer in alike])
        beta = np.hstack([layer.beta for layer in alike])
        layers.append(
            Layer(np.hstack(blocks) if index == 0 else _block_diagonal(blocks), gamma, beta)
        )
    weights = np.vstack([layer.weights for layer in last]) / len(members)
    layers.append(Layer(weights, last[0].gamma, average(np.stack([layer.beta for layer in last]))))
    moments = [
        Moments(np.hstack([m.mean for m in alike]), np.hstack([m.variance for m in alike]))
        for alike in zip(*statistics, strict=True)
    ]
    return Network(layers, members[0].norm), moments


def _block_diagonal(blocks: Sequence[Array]) -> Array:
    count, zeros = len(blocks), np.zeros_like(blocks[0])
    return np.block([[blocks[i] if i == j else zeros for j in range(count)] for i in range(count)])
