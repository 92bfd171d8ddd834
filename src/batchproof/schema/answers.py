"""A model's output tensors as an answer for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Manifest, Table, TensorSpec
from batchproof.tensors import Array, Tensors

Answer = dict[str, Any]

# A trained model's only output is one of these.
PROBABILITIES = "probabilities"
VALUE = "value"
# The key of an answer whose text was cut.
TRUNCATED = "truncated"
# The key that lists the columns whose numbers are far from training's.
OUT_OF_RANGE = "out_of_range"


def to_answers(manifest: Manifest, outputs: Tensors) -> list[Answer]:
    table = manifest.table
    if table is None or table.imported:
        return _every_output(manifest.outputs, outputs)
    if table.classes:
        return _classes(table, outputs)
    return [{"prediction": value} for (value,) in outputs[VALUE].tolist()]


def _chosen(row: list[float], threshold: tuple[int, float] | None) -> int:
    """The likeliest class or, of two with a threshold, the one that it decides on."""
    if threshold is None:
        return row.index(max(row))
    rarer, least = threshold
    return rarer if row[rarer] >= least else 1 - rarer


def _classes(table: Table, outputs: Tensors) -> list[Answer]:
    names = list(map(str, table.classes))
    return [
        {
            "prediction": table.classes[_chosen(row, table.threshold)],
            PROBABILITIES: dict(zip(names, row, strict=True)),
        }
        for row in outputs[PROBABILITIES].tolist()
    ]


def _every_output(specs: Sequence[TensorSpec], outputs: Tensors) -> list[Answer]:
    """Every output under its own name, and the first one as `prediction` too."""
    columns = {spec.name: _as_lists(outputs[spec.name], spec) for spec in specs}
    columns = {"prediction": columns[specs[0].name], **columns}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _as_lists(array: Array, spec: TensorSpec) -> Any:
    if array.dtype.kind == "O":
        return [_as_lists(row, spec) for row in array]
    return (np.array(spec.labels)[array] if spec.labels else array).tolist()
