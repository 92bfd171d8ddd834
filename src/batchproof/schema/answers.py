"""A model's output tensors as answers: one for each row, or a column for each value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from batchproof.bundle.manifest import Label, Manifest, TensorSpec
from batchproof.bundle.signature import PROBABILITIES, signature_of
from batchproof.errors import InputError, brief
from batchproof.schema.values import name_key
from batchproof.tensors import Array, Tensors

Answer = dict[str, Any]

# What pooling gives.
EMBEDDING = "embedding"
# The key of an answer whose text was cut.
TRUNCATED = "truncated"
# The key of an answer to a lone text, from a model that may be meant for pairs.
UNPAIRED = "unpaired"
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
    output: str
    key: str = PROBABILITIES  # of the scores in an answer
    prefix: str = "probability"  # of their columns

    def answers(self, outputs: Tensors) -> list[Answer]:
        names, scores = list(map(str, self.classes)), outputs[self.output]
        chosen = predicted_classes(scores, self.threshold).tolist()
        return [
            {"prediction": self.classes[index], self.key: dict(zip(names, row, strict=True))}
            for index, row in zip(chosen, scores.tolist(), strict=True)
        ]

    def columns(self, outputs: Tensors) -> AnswerColumns:
        scores = outputs[self.output]
        chosen = Coded(predicted_classes(scores, self.threshold), self.classes)
        each = zip(self.classes, scores.T, strict=True)
        return {"prediction": chosen, **{f"{self.prefix}_{label}": x for label, x in each}}


@dataclass(frozen=True)
class ValueOutput:
    output: str

    def answers(self, outputs: Tensors) -> list[Answer]:
        return [{"prediction": value} for value in outputs[self.output].ravel().tolist()]

    def columns(self, outputs: Tensors) -> AnswerColumns:
        return {"prediction": outputs[self.output].ravel()}


@dataclass(frozen=True)
class TensorOutput:
    """An imported model's outputs, each under its own name. The first is the `prediction`."""

    specs: Sequence[TensorSpec]

    def answers(self, outputs: Tensors) -> list[Answer]:
        columns = {spec.name: _as_lists(outputs[spec.name], spec) for spec in self.specs}
        columns = {"prediction": columns[self.specs[0].name], **columns}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def columns(self, outputs: Tensors, *, first_is_prediction: bool = True) -> AnswerColumns:
        columns: AnswerColumns = {}
        for spec in self.specs:
            name = "prediction" if first_is_prediction and not columns else spec.name
            columns |= _spread(name, outputs[spec.name], spec)
        return columns


@dataclass(frozen=True)
class NamedOutput:
    """An imported model's outputs, and its scores once more by the names of their classes."""

    tensors: TensorOutput
    classes: ClassOutput
    decides: bool  # whether the class is the `prediction`

    def answers(self, outputs: Tensors) -> list[Answer]:
        both = zip(self.tensors.answers(outputs), self.classes.answers(outputs), strict=True)
        return [self._merged(*pair) for pair in both]

    def columns(self, outputs: Tensors) -> AnswerColumns:
        own = self.tensors.columns(outputs, first_is_prediction=not self.decides)
        return self._merged(own, self.classes.columns(outputs))

    def _merged(self, own: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
        if self.decides:  # The class replaces the first output as the prediction, and comes first.
            return {"prediction": None} | own | named
        return own | {key: value for key, value in named.items() if key != "prediction"}


Output = ClassOutput | ValueOutput | TensorOutput | NamedOutput


def output_for(manifest: Manifest) -> Output:
    signature, tensors = signature_of(manifest), TensorOutput(manifest.outputs)
    if signature.form == "tensors" or signature.scores is None:
        return tensors
    if not signature.classes:
        return ValueOutput(signature.scores.name)
    classes = ClassOutput(signature.classes, signature.cutoff, signature.scores.name)
    if signature.form == "alone":
        return classes
    if signature.probabilities:
        classes = replace(classes, key="class_probabilities")
    else:
        classes = replace(classes, key="class_scores", prefix="score")
    return NamedOutput(tensors, classes, decides=signature.form == "first")


def class_output(output: Output) -> ClassOutput | None:
    """Where a model's classes and their scores are, if it has any."""
    found = output.classes if isinstance(output, NamedOutput) else output
    return found if isinstance(found, ClassOutput) else None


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


def class_index(classes: Sequence[Label], wanted: Label) -> int:
    """As it is written or, failing that, in any letter case."""
    for key in (str, name_key):
        if (keys := list(map(key, classes))).count(key(wanted)) == 1:
            return keys.index(key(wanted))
    raise InputError(
        f"There is no class {brief(wanted)}. The model has {brief(list(classes), 200)}."
    )
