"""Answers as a table, with a column for each value."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchproof.bundle.manifest import Label, Manifest, TensorSpec
from batchproof.columns.answers import PROBABILITIES, VALUE, Answer
from batchproof.columns.arrow import ArrowCells
from batchproof.columns.values import Cells
from batchproof.scoring.explainer import EXPLAINED, REASONS
from batchproof.tables.writers import Columns
from batchproof.tensors import Array, Tensors


def answer_columns(manifest: Manifest, outputs: Tensors) -> Columns:
    """What `to_answers` gives, with no Python object for a row."""
    table = manifest.table
    if table is None or table.imported:
        columns: Columns = {}
        for spec in manifest.outputs:
            columns |= _spread(spec.name if columns else "prediction", outputs[spec.name], spec)
        return columns
    if not table.classes:
        return {"prediction": _widened(outputs[VALUE][:, 0])}
    probabilities = outputs[PROBABILITIES]
    return {"prediction": _labelled(_chosen(probabilities, table.threshold), table.classes)} | {
        f"probability_{label}": _widened(column)
        for label, column in zip(table.classes, probabilities.T, strict=True)
    }


def reason_columns(answers: list[Answer], most: int) -> Columns:
    """Values are written as text, since one rank holds numbers and categories alike."""
    columns: Columns = {
        f"{EXPLAINED}_{key}": [answer[EXPLAINED][key] for answer in answers]
        for key in ("score", "at_row", "at_reference")
    }
    ranks = zip(*(answer[REASONS][:most] for answer in answers), strict=True)
    for rank, reasons in enumerate(ranks, 1):
        columns[f"reason_{rank}"] = [reason["column"] for reason in reasons]
        for key in ("value", "reference"):
            cells = (reason[key] for reason in reasons)
            columns[f"reason_{rank}_{key}"] = [None if c is None else str(c) for c in cells]
        columns[f"reason_{rank}_contribution"] = [reason["contribution"] for reason in reasons]
    return columns


def _chosen(probabilities: Array, threshold: tuple[int, float] | None) -> Array:
    if threshold is None:
        return np.asarray(probabilities.argmax(axis=1))
    rarer, least = threshold
    # In float32 the threshold itself would be rounded.
    return np.where(probabilities[:, rarer].astype(np.float64) >= least, rarer, 1 - rarer)


def _spread(name: str, array: Array, spec: TensorSpec) -> Columns:
    """An output of open length stays one column, of lists."""
    if spec.is_open:
        return {name: [(np.take(spec.labels, r) if spec.labels else r).tolist() for r in array]}
    values = array.reshape(len(array), -1).T
    return {
        f"{name}_{i}" if len(values) > 1 else name: (
            _labelled(column, spec.labels) if spec.labels else _widened(column)
        )
        for i, column in enumerate(values)
    }


def _labelled(indices: Array, labels: Sequence[Label]) -> Cells:
    return ArrowCells(pa.array(labels).take(indices))


def _widened(values: Array) -> Cells:
    """In 64 bits, like the numbers of an answer in Python or JSON."""
    if values.dtype.kind == "f":
        return values.astype(np.float64)
    return ArrowCells(pa.array(values.astype(np.int64) if values.dtype.kind == "i" else values))
