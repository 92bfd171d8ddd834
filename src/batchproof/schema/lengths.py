"""What rows of an open length must satisfy."""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import Length, TensorSpec, open_axes
from batchproof.errors import InputError
from batchproof.tensors import Tensors


def check_lengths(inputs: Tensors, specs: Sequence[TensorSpec], length: Length) -> None:
    axes = open_axes(specs)
    each = ([row.shape[axis] for row in inputs[name]] for name, (axis, *_) in axes.items())
    for index, sizes in enumerate(zip(*each, strict=True)):
        if not length.shortest <= max(sizes) <= length.longest:
            raise InputError(
                f"The row has a length of {max(sizes)}, and the model takes {length.shortest} to "
                f"{length.longest}.",
                index,
            )
        if min(sizes) != max(sizes):
            found = ", ".join(f"{name!r} has {n}" for name, n in zip(axes, sizes, strict=True))
            raise InputError(f"A row's inputs must have one length: {found}.", index)
    # A row that is masked whole attends to everything alike, and so to its padding.
    for name in length.masks:
        for index, row in enumerate(inputs[name]):
            if not np.count_nonzero(row if row.dtype.kind == "f" else row > 0):
                wanted = "other than" if row.dtype.kind == "f" else "above"
                problem = f"The row is all padding. It needs a value {wanted} zero here."
                raise InputError(problem, index, name)
