"""What a model predicts, in one form, whether it was trained here or imported.

A manifest stores this in its `table` for a trained model, in its `prediction` for an imported one,
and not at all if export was told nothing of the outputs. The model's hash covers those fields, so
they stay as they are stored, and are read into a `Signature` here.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from batchproof.bundle.manifest import Label, Manifest, Table, TensorSpec

# A trained model's only output is one of these.
PROBABILITIES = "probabilities"
VALUE = "value"


@dataclass(frozen=True, kw_only=True)
class Signature:
    # The form of an answer: one of `Prediction`'s, or "tensors" for the outputs as they are.
    form: Literal["alone", "first", "beside", "tensors"]
    scores: TensorSpec | None  # the output with a score for each class, or with the value
    label: TensorSpec | None = None  # the output with a class that the graph itself chose
    target: str | None = None  # the column that it was trained on here
    classes: tuple[Label, ...] = ()
    probabilities: bool = False  # whether the scores are known to be the classes' probabilities
    positive: int | None = None  # the index of the class that is decided on
    positive_named: bool = False  # whether the user chose that class. If not, it was the rarer.
    threshold: float | None = None  # the probability from which that class is predicted

    @property
    def cutoff(self) -> tuple[int, float] | None:
        """The positive class and its threshold, if there is one."""
        if self.positive is None or self.threshold is None:
            return None
        return self.positive, self.threshold


def signature_of(manifest: Manifest) -> Signature:
    if manifest.table and not manifest.table.imported:
        return trained_signature(manifest.table)

    floats = [spec for spec in manifest.outputs if np.dtype(spec.dtype).kind == "f"]
    labels = [spec for spec in manifest.outputs if spec not in floats and spec.size == 1]
    tensors = Signature(
        form="tensors", scores=floats[0] if floats else None, label=labels[0] if labels else None
    )
    prediction = manifest.prediction
    if prediction is None:
        return tensors
    return replace(
        tensors,
        form=prediction.form,
        scores=next(spec for spec in manifest.outputs if spec.name == prediction.output),
        classes=prediction.classes,
        probabilities=bool(prediction.classes) and prediction.probabilities,
        positive=prediction.positive,
        positive_named=prediction.positive is not None,
        threshold=prediction.threshold,
    )


def trained_signature(table: Table) -> Signature:
    positive, threshold = table.threshold or (table.positive, None)
    return Signature(
        form="alone",
        scores=trained_output(table),
        target=table.target,
        classes=table.classes,
        probabilities=bool(table.classes),
        positive=positive,
        positive_named=table.positive is not None,
        threshold=threshold,
    )


def trained_output(table: Table) -> TensorSpec:
    if table.classes:
        return TensorSpec(PROBABILITIES, "float32", (len(table.classes),))
    return TensorSpec(VALUE, "float32", (1,))
