"""Generated rows, for checks that have no real ones and for probes that must not hold any."""

import math
from collections.abc import Sequence

import numpy as np

from batchproof.bundle.manifest import Column, Length, TensorSpec, open_axes
from batchproof.bundle.stats import ColumnStats
from batchproof.schema.cells import UNSEEN
from batchproof.schema.columns import Columns
from batchproof.tensors import Array, Tensors, cut

_MOST_LEAVES = 300


def tensor_rows(specs: Sequence[TensorSpec], count: int, seed: int = 0) -> Tensors:
    """Normal floats, and any pixels. Other integers are 0 or 1, so as to be an index or a mask."""
    rng = np.random.default_rng(seed)

    def draw(spec: TensorSpec) -> Array:
        shape = (count, *spec.shape)
        if spec.holds_pixels:
            return np.array([made_up_picture(rng, spec.shape) for _ in range(count)]).reshape(shape)
        floating = np.dtype(spec.dtype).kind == "f"
        return rng.standard_normal(shape) if floating else rng.integers(0, 2, shape)

    return {spec.name: draw(spec).astype(spec.dtype) for spec in specs}


def ragged_rows(specs: Sequence[TensorSpec], length: Length, count: int, seed: int = 0) -> Tensors:
    """Rows of mixed lengths. They are short, to be quick, and leave room for padding."""
    high = max(length.shortest, min(length.longest * 3 // 4, length.shortest + 23))
    rows = tensor_rows([spec.at(high) for spec in specs], count, seed)
    axes = open_axes(specs)
    for name, (axis,) in axes.items():
        if name in length.masks:
            rows[name][...] = 1
        elif rows[name].dtype.kind != "f":  # It may be a mask, which must keep some place.
            np.moveaxis(rows[name], axis + 1, 0)[0] = 1
    return cut(rows, axes, np.random.default_rng(seed).integers(length.shortest, high + 1, count))


def fit_to_columns(
    rows: Tensors, columns: Columns, stats: Sequence[ColumnStats], seed: int = 0
) -> Tensors:
    """Redraw the columns of which something is known, with some values missing and some unseen."""
    rng, fitted = np.random.default_rng(seed), {}
    by_name = {seen.name: seen for seen in stats}
    for spec in columns.inputs:
        values, own = rows[spec.name].reshape(-1, spec.size).copy(), columns.of(spec)
        for place, column in enumerate(own):
            values[:, place] = _draw(rng, column, by_name.get(column.name), values[:, place])
        if values.dtype.kind == "f":
            takes_missing = np.array([column.missing for column in own])
            values[(rng.random(values.shape) < 0.03) & takes_missing] = np.nan
        fitted[spec.name] = values.reshape(-1, *spec.shape)
    return fitted


def _draw(
    rng: np.random.Generator, column: Column, seen: ColumnStats | None, plain: Array
) -> Array:
    count = len(plain)
    if column.kind == "code":
        return np.array(column.categories)[rng.integers(0, len(column.categories), count)]
    if column.kind != "number":
        # An imported model may refuse an unseen text, also in a step after the one that reads it.
        known = (column.kind == "text" or column.closed) and column.categories
        return rng.integers(0 if known else UNSEEN, len(column.categories), count)
    if column.index_into:
        return rng.integers(0, column.index_into, count)
    if column.whole:
        return rng.integers(0, 2 + int(seen.high if seen else 8), count)
    if seen is None:
        return plain
    values = rng.normal(seen.mean, seen.std, count).clip(seen.low, seen.high)
    # The largest int64 rounds up in float64, to a number that does not fit.
    return values if plain.dtype.kind == "f" else np.rint(values).clip(-(2.0**62), 2.0**62)


def made_up_picture(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Discs of all sizes that hide one another: the "dead leaves" model of a photograph.

    A network's values grow with contrast and sharp edges, and independent pixels have too little of
    either: real photographs would be far outside what export measured.
    """
    height, width, channels = shape
    y, x = np.ogrid[:height, :width]
    pixels = np.zeros(shape, np.int64)
    for leaf in range(1, min(_MOST_LEAVES, 4 + height * width // 128)):
        radius = max(height, width) // math.isqrt(4 * leaf) // rng.integers(1, 5)
        inside = (y - rng.integers(height)) ** 2 + (x - rng.integers(width)) ** 2 <= radius**2
        pixels[inside] = rng.integers(-64, 320) + rng.integers(-96, 97, channels)
    return np.asarray(pixels + rng.integers(-8, 9, shape)).clip(0, 255)
