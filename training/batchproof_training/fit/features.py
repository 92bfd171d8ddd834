"""Scaling, imputation and one-hot coding: learned from the training rows, written as ONNX nodes.

Training runs these same nodes, so there is no second copy to disagree with the served one.
"""

from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.compiler.ir.builder import Builder, Value, integers
from batchproof.compiler.ir.execute import run_graph
from batchproof.compiler.ir.graph import Graph
from batchproof.compiler.ir.portable import deviation
from batchproof.schema.table_input import FEATURES
from batchproof.tensors import Array

# A scaled number is held within this many spreads of its median. Ramps take over from there.
LIMIT = 6.0
_MOST_DOUBLINGS = 8
# Rare values get few steps of training, so their ramps are steep.
_TAIL_HEIGHT = 10.0
_MOST_RAMPS = 48
# With this many numeric columns the table is an image or an embedding, and ramps only add noise.
_TOO_WIDE_FOR_RAMPS = 48
_ROWS_PER_RAMP = 125


@dataclass(frozen=True)
class Ramp:
    """`clip((x - start) / width, low, high)` of one column, with `fill` for a missing x."""

    column: int
    fill: float
    start: float
    width: float
    low: float
    high: float


@dataclass(frozen=True)
class Features:
    width: int  # of the `features` tensor
    ramps: list[Ramp]
    flagged: list[int]  # columns that get a 0 or 1 for being missing
    one_hot: list[tuple[int, int]]  # column, category

    def new_graph(self) -> tuple[Builder, Value]:
        """A graph that has these features so far, and the tensor that holds them."""
        graph = Graph([TensorSpec(FEATURES, "float32", (self.width,))], [], taken={FEATURES})
        builder = Builder(graph, np.float32)
        raw = Value(builder, FEATURES)

        def columns(indices: list[int]) -> Value:
            if indices == list(range(self.width)):
                return raw
            return raw.op("Gather", integers(indices), axis=1)

        parts = []
        if self.ramps:
            x = columns([ramp.column for ramp in self.ramps])
            fill, start, width, low, high = np.array(
                [(r.fill, r.start, r.width, r.low, r.high) for r in self.ramps]
            ).T
            filled = x.op("IsNaN").op("Where", fill, x)
            parts.append(((filled - start) / width).clip(low, high))
        if self.flagged:
            parts.append(columns(self.flagged).op("IsNaN").cast(np.float32))
        if self.one_hot:
            indices, categories = zip(*self.one_hot, strict=True)
            parts.append(
                columns(list(indices)).op("Equal", np.array(categories, float)).cast(np.float32)
            )
        return builder, builder.concat(parts, axis=1)

    def apply(self, features: Array) -> Array:
        builder, encoded = self.new_graph()
        builder.name_output(encoded, "encoded")
        return run_graph(builder.graph, {FEATURES: features}, run_rows=4096)["encoded"]


def learn_features(table: Table, features: Array) -> Features:
    ramps, flagged, one_hot = [], [], []
    numbers = [index for index, column in enumerate(table.columns) if column.kind == "number"]
    wide = len(numbers) >= _TOO_WIDE_FOR_RAMPS
    for index, column in enumerate(table.columns):
        # Adding zero removes -0, which sorts before or after 0 as the processor likes.
        values = features[:, index].astype(np.float64) + 0.0
        present = values[~np.isnan(values)]
        if len(present) < len(values):
            flagged.append(index)
        if column.kind == "category":
            one_hot += [(index, int(category)) for category in np.unique(present)]
        else:
            count = 0 if wide else min(_MOST_RAMPS, len(present) // _ROWS_PER_RAMP)
            ramps += _ramps(index, present if len(present) else np.zeros(1), count)
    return Features(len(table.columns), ramps, flagged, one_hot)


def _ramps(column: int, values: Array, count: int) -> list[Ramp]:
    """The scaled number itself and, to give the network a tree's sharp steps, `count` quantiles."""
    median = float(np.median(values))
    if values.min() == values.max():
        return [Ramp(column, median, median, 1.0, 0.0, 0.0)]
    # Outliers must not set the scale, and nor must a column that is nearly always one value.
    trimmed = values.clip(*np.quantile(values, [0.01, 0.99]))
    others = np.abs(values[values != median] - median)
    spread = max(deviation(trimmed), float(np.median(others)) / 2)
    ramps = [Ramp(column, median, median, _within_float32(spread), -LIMIT, LIMIT)]
    ramps += _tails(column, median, spread, values)
    # Quantiles of the distinct part too, or a mostly-zero column would get none.
    if count > 1:
        edges = np.quantile(
            values[values != median], np.linspace(0, 1, count + 1), method="nearest"
        )
        edges = np.union1d(edges, [median])
        if len(edges) > 2:
            ramps += [
                Ramp(column, median, (a + b) / 2, _within_float32(b - a), -0.5, 0.5)
                for a, b in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)
            ]
    return ramps


def _tails(column: int, median: float, spread: float, values: Array) -> list[Ramp]:
    """A ramp for each doubling of the distance from the median, as far out as training goes."""
    ramps = []
    for sign, furthest in ((1, values.max() - median), (-1, median - values.min())):
        starts = (spread * LIMIT / 2 * 2**power for power in range(_MOST_DOUBLINGS))
        ramps += [
            Ramp(
                column,
                median,
                median + sign * start,
                sign * _within_float32(start / _TAIL_HEIGHT),
                0.0,
                _TAIL_HEIGHT,
            )
            for start in starts
            if furthest > max(start, LIMIT * spread) and abs(median) + start < 1e38
        ]
    return ramps


def _within_float32(width: float) -> float:
    return min(max(width, 1e-37), 1e38)
