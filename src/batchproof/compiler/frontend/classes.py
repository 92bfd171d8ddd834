"""The names of a model's classes, and which of its outputs scores them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper

from batchproof.bundle.decision import NO_CUTOFF, Decision
from batchproof.bundle.manifest import Label, Prediction, TensorSpec
from batchproof.bundle.signature import PROBABILITIES
from batchproof.compiler.frontend.classic import classes_of
from batchproof.compiler.frontend.imported import Imported, plain_labels
from batchproof.compiler.ir.graph import OPSET, Node
from batchproof.compiler.onnx_file import read_onnx
from batchproof.compiler.origin import source_inputs
from batchproof.errors import BatchproofError, brief
from batchproof.options.exporting import ExportOptions
from batchproof.schema.answers import class_index
from batchproof.schema.values import name_key
from batchproof.tensors import Array, Tensors

_BOTH = "class_probabilities"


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


def decide(
    known: Sequence[Label], own: tuple[int, float] | None, options: ExportOptions
) -> Decision:
    """The classes, the positive one and its cutoff: as the user says, or else as the model does."""
    classes, positive, cutoff = _named(known, options.classes), options.positive, options.cutoff
    if positive is not None and classes:
        class_index(classes, positive)  # It raises, before the slow work.
    if own and options.threshold != NO_CUTOFF:
        own_class = classes[own[0]]
        if cutoff is None and positive is not None and class_index(classes, positive) != own[0]:
            raise BatchproofError(
                f"The model has a threshold of its own, {own[1]}, for the class {own_class!r}. To "
                f"decide on {positive!r}, give a --threshold for it, or --threshold none."
            )
        positive = own_class if positive is None else positive
        cutoff = own[1] if cutoff is None else cutoff
    if cutoff is not None and not 0 < cutoff < 1:
        raise BatchproofError(f"A threshold is between 0 and 1. This is {cutoff}.")
    return Decision(classes, positive, cutoff)


def _named(known: Sequence[Label], given: Sequence[Label]) -> Sequence[Label]:
    """Names that the model has itself keep their meaning, in whatever order they are given."""
    if len(set(map(str, given))) < len(given) or "" in given:
        raise BatchproofError("Each class must be named once, and no name may be empty.")
    if not (known and given):
        return given or known
    if len(given) != len(known):
        raise BatchproofError(
            f"--classes has {len(given)} names for the classes {brief([*known], 200)}."
        )
    for key in (str, name_key):
        by_key = {key(name): name for name in given}
        if len(by_key) == len(given) and by_key.keys() == set(map(key, known)):
            return [by_key[key(name)] for name in known]
    own = list(map(name_key, known))
    # Codes may be shifted, as from 0, 1, 2 to 1, 2, 3.
    for name, old in zip(given, known, strict=True):
        if isinstance(old, str) and name_key(name) != name_key(old) and name_key(name) in own:
            raise BatchproofError(
                f"--classes gives the name {name!r} to the model's class {old!r}, and another "
                f"class has that name. The order is {brief([*known], 200)}."
            )
    return given


def with_both_classes(imported: Imported) -> Imported:
    """If a model's only output is one probability p, one that gives [1 - p, p] instead."""
    file = imported.file
    model = read_onnx(file) if isinstance(file, Path) else file
    output, *others = model.graph.output
    kind = output.type.tensor_type
    row = [axis.dim_value for axis in kind.shape.dim][1:]
    floating = kind.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
    if others or not (floating and kind.shape.dim and row in ([], [1])) or imported.options:
        return imported

    shape, one, last, first = (f"{_BOTH}.{part}" for part in ("shape", "one", "last", "first"))
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1, 1]), shape))
    model.graph.initializer.append(helper.make_tensor(one, kind.elem_type, [], [1]))
    model.graph.node.append(helper.make_node("Reshape", [output.name, shape], [last]))
    model.graph.node.append(helper.make_node("Sub", [one, last], [first]))
    model.graph.node.append(helper.make_node("Concat", [first, last], [_BOTH], axis=1))
    output.CopyFrom(helper.make_tensor_value_info(_BOTH, kind.elem_type, [None, 2]))
    if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", OPSET))
    inputs = imported.inputs or source_inputs(Path(str(file)))
    return dataclasses.replace(imported, file=model, inputs=inputs, answers_alone=True)


def are_shares(x: Array) -> bool:
    """Whether each row looks like the probabilities of some classes."""
    return bool(x.dtype.kind == "f" and x.min() >= 0 and np.abs(x.sum(axis=1) - 1).max() < 1e-3)


def log_shares(x: Array) -> Array:
    """What the probabilities of a model of images are judged by.

    The limits are for errors relative to a network's outputs. A softmax turns the absolute error of
    a logit into the relative error of a probability, and with a thousand classes that is about ten
    times as large. The logarithms have the logits' scale again, and even a rare class counts.
    """
    return np.log(np.maximum(x.astype(np.float64), 1e-30))


def find_prediction(
    specs: Sequence[TensorSpec],
    answers: Tensors,
    decision: Decision,
    *,
    alone: bool,
    asked: bool,
) -> Prediction | None:
    """`answers` are the outputs for some rows. `asked` is whether an option calls for a class."""
    floats = [spec for spec in specs if np.dtype(spec.dtype).kind == "f"]
    names, positive, threshold = tuple(decision.classes), decision.positive, decision.cutoff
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
    shares = are_shares(values) or (alone and scores.name == PROBABILITIES)
    if scores.name == _BOTH and alone and not shares:
        low, high = values[:, 1].min(), values[:, 1].max()
        raise BatchproofError(
            f"The model gives one value, from {low:.3g} to {high:.3g}, which is no class's "
            "probability. If it is a logit, add a sigmoid to the model."
        )
    index = None if positive is None else class_index(names, positive)
    if threshold is not None:
        if not (len(names) == 2 and shares):
            raise BatchproofError(
                "A threshold is for a model that gives the probabilities of two classes, and "
                f"{scores.name!r} has {len(names)} "
                f"{'probabilities' if shares else 'scores of another kind'}."
            )
        if index is None:
            raise BatchproofError(
                f"Say whose probability the threshold is for: --positive {names[0]} or {names[1]}."
            )
    found = Prediction(scores.name, "first" if asked else "beside", names, shares, index, threshold)
    return replace(found, form="alone") if alone and shares else found
