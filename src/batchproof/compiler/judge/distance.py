"""How far one set of answers lies from another, and how far it may."""

import numpy as np

from batchproof.tensors import Array

# Each is an RMS difference, relative to the RMS of the right answers. The key is an exact model's
# precision, or else "float32".
MEAN_LIMITS = {"full": 1e-5, "int16": 5e-3, "int8": 0.15, "float32": 1e-3}
ROW_LIMITS = {"full": 1e-4, "int16": 2.5e-2, "int8": 0.75, "float32": 1e-3}  # for the worst row
# At these, a label may change, and the limits above apply to the share of labels that do.
NARROW = ("int16", "int8")


def distances(ours: Array, theirs: Array, usual: float = 0.0, rounding: float = 0.0) -> Array:
    """Each row's RMS difference, relative to the `usual` RMS or, if it is larger, to the row's own.

    Only the part of a difference that exceeds `rounding` counts.
    """
    excess = np.maximum(np.abs(ours.astype(np.float64) - theirs) - rounding, 0)
    scale = np.maximum(_row_rms(theirs), usual)
    return np.asarray(_row_rms(excess) / np.where(scale == 0, 1.0, scale))


def rms(values: Array) -> float:
    return float(_row_rms(values[None])[0])


def _row_rms(values: Array) -> Array:
    """Each row is divided by its largest value first, so that no square overflows."""
    rows = values.reshape(len(values), -1).astype(np.float64)
    largest = np.abs(rows).max(axis=1, initial=0)
    scaled = rows / np.where(largest == 0, 1.0, largest)[:, None]
    return np.asarray(largest * np.sqrt(np.square(scaled).sum(axis=1) / max(1, rows.shape[1])))
