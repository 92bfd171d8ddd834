"""Signs in the calibration rows that they do not mean what the model takes them to mean."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper
from scipy.optimize import linear_sum_assignment

from batchproof.bundle.manifest import Table
from batchproof.compiler.ir.graph import Node
from batchproof.errors import BatchproofError
from batchproof.tensors import Array

_MOST_LANDMARKS = 64


def check_order(table: Table, features: Array, landmarks: Sequence[Sequence[float]]) -> None:
    """Refuse names from a header if another order of the columns fits the model far better.

    `landmarks` has, for each of the model's columns, values within its range in training.
    """
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(features), np.fmax.reduce(features)
    margin = (high - low) / 10
    # The share of a model column's landmarks that lie in the range of each column of the rows.
    fit = np.zeros((len(landmarks), len(low)))
    for place, values in enumerate(landmarks):
        own = np.unique([value for value in values if abs(value) < 1e30])
        own = own[:: 1 + len(own) // _MOST_LANDMARKS, None]
        if len(own) and low[place] < high[place] and table.columns[place].kind == "number":
            fit[place] = ((own >= low - margin) & (own <= high + margin)).mean(axis=0)
            fit[place] *= min(1.0, len(own) / 3)  # One or two say less.
    _, best = linear_sum_assignment(fit + 0.01 * np.eye(len(fit)), maximize=True)
    gains = fit[np.arange(len(fit)), best] - fit.diagonal()
    contradicted = np.flatnonzero((fit.diagonal() < 0.25) & (gains > 0.3))
    if len(contradicted) and gains.sum() > 0.6:
        place = contradicted[0]
        usual = np.median([value for value in landmarks[place] if abs(value) < 1e30])
        raise BatchproofError(
            "The model has no column names, and the rows to calibrate with seem to be in another "
            f"order. Its column {place + 1} was fitted on values around {usual:.4g}, but "
            f"{table.columns[place].name!r} runs from {low[place]:.4g} to {high[place]:.4g}. "
            f"{table.columns[best[place]].name!r} would fit. List the columns in the model's order "
            "with --columns a,b,c."
        )


def landmarks_in(model: onnx.ModelProto, width: int) -> list[list[float]]:
    """The thresholds and means of the trees and scalers that read an ONNX file's only input."""
    landmarks: list[list[float]] = [[] for _ in range(width)]
    inputs = {value.name for value in model.graph.input}
    inputs -= {tensor.name for tensor in model.graph.initializer}
    if len(inputs) > 1:
        return landmarks
    for node in (Node.from_proto(n) for n in model.graph.node if n.input and n.input[0] in inputs):
        attrs = node.attrs
        if node.op in ("Cast", "Identity", "Imputer"):
            inputs.add(node.output)
        elif node.op == "Scaler" and len(attrs.get("offset", ())) == width and any(attrs["offset"]):
            scales = np.broadcast_to(attrs.get("scale", 1.0), width)
            for own, mean, scale in zip(landmarks, attrs["offset"], scales, strict=True):
                own += [mean + step / (scale or 1.0) for step in (-0.5, 0, 0.5)]
        elif "nodes_featureids" in attrs and isinstance(attrs.get("nodes_modes"), list):
            tensor = attrs.get("nodes_values_as_tensor")
            values = numpy_helper.to_array(tensor) if tensor else attrs.get("nodes_values", ())
            splits = zip(attrs["nodes_featureids"], attrs["nodes_modes"], values, strict=False)
            for column, mode, value in splits:
                if mode != b"LEAF" and 0 <= column < width:
                    landmarks[column].append(float(value))
    return landmarks


def check_markers(table: Table, features: Array) -> None:
    """Stop at a value that looks like a marker for a missing one, which the model has forgotten."""
    for column, values in zip(table.columns, features.T, strict=True):
        if column.kind != "number":
            continue
        distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        if len(distinct) < 2:
            continue
        for end, rest in ((0, distinct[1:]), (-1, distinct[:-1])):
            repeated = counts[end] > 1 or (features == distinct[end]).sum() > 1
            if repeated and _is_far_off(float(distinct[end]), rest):
                marker = f"{distinct[end]:.9g}"
                raise BatchproofError(
                    f"{column.name!r} repeats the value {marker}, which is far from its others. "
                    "XGBoost does not save what stood for a missing value. If the model was fitted "
                    f'with missing={marker}, pass --missing={marker}. If not, pass --missing "".'
                )


def _is_far_off(value: float, rest: Array) -> bool:
    """As -999 is among ages or among incomes, and -1 among counts."""
    if len(rest) < 3:
        return abs(value) >= 99 * max(1, *np.abs(rest))
    gap = max(rest[0] - value, value - rest[-1])
    only_negative = value < 0 <= rest[0] and value.is_integer()
    return bool(only_negative or gap > 3 * (rest[-1] - rest[0]))
