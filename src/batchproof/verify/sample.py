"""How many rows a verification uses, and reading them from a file."""

from collections.abc import Sequence
from pathlib import Path

from batchproof.bundle.manifest import TensorSpec
from batchproof.columns.codec import Codec
from batchproof.errors import BatchproofError
from batchproof.tables.inputs import read_first_inputs
from batchproof.tensors import Tensors, count_rows


def trial_count(specs: Sequence[TensorSpec]) -> int:
    """64 rows, or as few as 4 when rows are as large as images."""
    return max(4, min(64, 2**19 // sum(spec.size for spec in specs)))


def trial_rows(data: Path, codec: Codec, count: int) -> Tensors:
    inputs = read_first_inputs(data, codec, count)
    if count_rows(inputs) < 2:
        raise BatchproofError(f"{data} has one row, and a batch needs at least two.")
    return inputs
