"""How many rows a verification uses, and where they come from."""

from collections.abc import Sequence
from pathlib import Path

from batchproof.bundle.manifest import Length, TensorSpec
from batchproof.bundle.stats import ColumnStats
from batchproof.columns.codec import Codec
from batchproof.columns.samples import model_rows, ragged_rows
from batchproof.errors import BatchproofError
from batchproof.tables.inputs import read_first_inputs
from batchproof.tensors import Tensors, count_rows

_TYPICAL_LENGTH = 32


def trial_count(specs: Sequence[TensorSpec]) -> int:
    """64 rows, or as few as 4 when rows are as large as images."""
    return max(4, min(64, 2**19 // sum(spec.at(_TYPICAL_LENGTH).size for spec in specs)))


def assumed_length(longest: int | None) -> Length:
    """For a model that does not say: not very short rows, which a window might not fit."""
    longest = longest or 2 * _TYPICAL_LENGTH
    return Length(max(1, min(longest // 2, 16)), longest, padding=True, masks=(), run_places=1)


def trial_rows(
    data: Path | None, codec: Codec, count: int, stats: Sequence[ColumnStats]
) -> Tensors:
    if data is None:
        if codec.length:
            return ragged_rows(codec.inputs, codec.length, count, 1)
        return model_rows(codec, stats, count, 1)
    inputs = read_first_inputs(data, codec, count)
    if count_rows(inputs) < 2:
        raise BatchproofError(f"{data} has one row, and a batch needs at least two.")
    return inputs
