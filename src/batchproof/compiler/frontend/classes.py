"""The names of a model's classes, and which of its outputs scores them."""

from collections.abc import Sequence

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

from batchproof.bundle.manifest import Label, Prediction, TensorSpec
from batchproof.compiler.frontend.classic import classes_of
from batchproof.compiler.frontend.imported import plain_labels
from batchproof.compiler.ir.graph import Node
from batchproof.errors import BatchproofError
from batchproof.schema.answers import PROBABILITIES, class_index
from batchproof.tensors import Tensors


def classes_in(model: onnx.ModelProto) -> tuple[Label, ...]:
    """As converters write them: a ZipMap's keys, a `classes` constant, or a classifier's labels."""
    nodes = model.graph.node
    maps = [node for node in nodes if node.op_type == "ZipMap"]
    stored = [t for t in model.graph.initializer if t.name == "classes" and len(t.dims) == 1]
    if stored and len(maps) != 1:
        return plain_labels(numpy_helper.to_array(stored[0]))
    found = maps or [node for node in nodes if node.op_type.endswith("Classifier")]
    labels = [a for node in found for a in node.attribute if a.name.startswith("classlabels")]
    if len(found) != 1 or not any(a.ints or a.strings for a in labels):
        return ()
    return plain_labels(
        classes_of(Node("", [], [], {a.name: [*a.ints, *a.strings] for a in labels}))
    )


def find_prediction(
    specs: Sequence[TensorSpec],
    answers: Tensors,
    known: Sequence[Label],
    *,
    alone: bool,
    classes: Sequence[Label],
    positive: Label | None,
    threshold: float | None,
) -> Prediction | None:
    """`answers` are the outputs for some rows, and `known` is what the model calls its classes."""
    asked = bool(classes) or positive is not None or threshold is not None
    floats = [spec for spec in specs if np.dtype(spec.dtype).kind == "f"]
    names = tuple(classes or known)
    if asked and not names and (widths := [s.size for s in floats if len(s.shape) == 1 < s.size]):
        names = tuple(range(widths[0]))
    if len(set(map(str, names))) < len(names) or "" in names:
        raise BatchproofError("Each class must be named once, and no name may be empty.")
    scores = next((spec for spec in floats if len(names) > 1 and spec.shape == (len(names),)), None)
    if scores is None:
        if asked:
            shapes = ", ".join(f"{spec.name!r} is {list(spec.shape)}" for spec in specs)
            wanted = f"each of {len(names)} classes" if names else "each class"
            raise BatchproofError(f"No output has a score for {wanted}: {shapes}.")
        lone = alone and len(specs) == 1 and specs[0].size == 1
        return Prediction(specs[0].name, "alone") if lone else None

    values = answers[scores.name]
    shares = values.min() >= 0 and np.abs(values.sum(axis=1) - 1).max() < 1e-3
    shares = bool(shares) or (alone and scores.name == PROBABILITIES)
    index = None if positive is None else class_index(names, positive)
    if threshold is not None:
        if not (len(names) == 2 and shares and 0 < threshold < 1):
            raise BatchproofError(
                "A threshold is between 0 and 1, for a model that gives the probabilities of two "
                f"classes. This is {threshold}, and {scores.name!r} has "
                f"{len(names)} {'probabilities' if shares else 'scores of another kind'}."
            )
        if index is None:
            raise BatchproofError(
                f"Say whose probability the threshold is for: --positive {names[0]} or {names[1]}."
            )
    found = Prediction(scores.name, "first" if asked else "beside", names, shares, index, threshold)
    return replace(found, form="alone") if alone and shares else found
