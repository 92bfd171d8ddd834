"""A model's output tensors as answers: one for each row, or a column for each value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchproof.bundle.manifest import Label, Manifest, TensorSpec
from batchproof.tensors import Array, Tensors

Answer = dict[str, Any]

# A trained model's only output is one of these.
PROBABILITIES = "probabilities"
VALUE = "value"
# The key of an answer whose text was cut.
TRUNCATED = "truncated"
# The key that lists the columns whose numbers are far from training's.
OUT_OF_RANGE = "out_of_range"


class Coded(NamedTuple):
    """A column of labels, with no Python object for a row."""

    indices: Array
    labels: Sequence[Label]


AnswerColumns = dict[str, Array | Coded | list[Any]]


def predicted_classes(probabilities: Array, threshold: tuple[int, float] | None) -> Array:
    """Each row's likeliest class or, of two with a threshold, the one that it decides on."""
    if threshold is None:
        return np.asarray(probabilities.argmax(axis=1))
    positive, least = threshold
    # In float32 the threshold itself would be rounded.
    return np.where(probabilities[:, positive].astype(np.float64) >= least, positive, 1 - positive)


@dataclass(frozen=True)
class ClassOutput:
    classes: Sequence[Label]
    threshold: tuple[int, float] | None

    def answers(self, outputs: Tensors) -> list[Answer]:
        names, probabilities = list(map(str, self.classes)), outputs[PROBABILITIES]
        chosen = predicted_classes(probabilities, self.threshold).tolist()
        return [
            {"prediction": self.classes[index], PROBABILITIES: dict(zip(names, row, strict=True))}
            for index, row in zip(chosen, probabilities.tolist(), strict=True)
        ]

    def columns(self, outputs: Tensors) -> AnswerColumns:
        probabilities = outputs[PROBABILITIES]
        chosen = Coded(predicted_classes(probabilities, self.threshold), self.classes)
        each = zip(self.classes, probabilities.T, strict=True)
        return {"prediction": chosen, **{f"probability_{label}": x for label, x in each}}


class ValueOutput:
    def answers(self, outputs: Tensors) -> list[Answer]:
        return [{"prediction": value} for (value,) in outputs[VALUE].tolist()]

    def columns(self, outputs: Tensors) -> AnswerColumns:
        return {"prediction": outputs[VALUE][:, 0]}


@dataclass(frozen=True)
class TensorOutput:
    """An imported model's outputs, each under its own name. The first is the `prediction`."""

    specs: Sequence[TensorSpec]

    def answers(self, outputs: Tensors) -> list[Answer]:
        columns = {spec.name: _as_lists(outputs[spec.name], spec) for spec in self.specs}
        columns = {"prediction": columns[self.specs[0].name], **columns}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def columns(self, outputs: Tensors) -> AnswerColumns:
        columns: AnswerColumns = {}
        for spec in self.specs:
            columns |= _spread(spec.name if columns else "prediction", outputs[spec.name], spec)
        return columns


Output = ClassOutput | ValueOutput | TensorOutput


def output_for(manifest: Manifest) -> Output:
    table = manifest.table
    if table is None or table.imported:
        return TensorOutput(manifest.outputs)
    return ClassOutput(table.classes, table.threshold) if table.classes else ValueOutput()


def _as_lists(array: Array, spec: TensorSpec) -> Any:
    if array.dtype.kind == "O":
        return [_as_lists(row, spec) for row in array]
    return (np.array(spec.labels)[array] if spec.labels else array).tolist()


def _spread(name: str, array: Array, spec: TensorSpec) -> AnswerColumns:
    """An output of open length stays one column, of lists."""
    if spec.is_open:
        return {name: _as_lists(array, spec)}
    values = array.reshape(len(array), -1).T
    return {
        f"{name}_{i}" if len(values) > 1 else name: Coded(x, spec.labels) if spec.labels else x
        for i, x in enumerate(values)
    }
