"""What a model's outputs say about the target. An imported model shows it only by their form."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from batchproof.bundle.manifest import Manifest, TensorSpec
from batchproof.errors import BatchproofError
from batchproof.schema.answers import TensorOutput, class_output, output_for
from batchproof.schema.values import PLAIN
from batchproof.tensors import Array
from batchproof_training.data.raw_column import RawColumn, listed
from batchproof_training.data.target import encode_target
from batchproof_training.evaluation.labelled import Scored
from batchproof_training.evaluation.scores import Outcomes, positive_class

_TRUTHS = {"false": "0", "true": "1", "0": "false", "1": "true"}
_SUM_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Meaning:
    outcomes: Outcomes
    notices: Sequence[str] = ()


def gives_classes(manifest: Manifest) -> bool:
    if not isinstance(output := output_for(manifest), TensorOutput):
        return class_output(output) is not None
    label, scores = _roles(manifest)
    return label is not None or (scores is not None and scores.size > 1)


def interpret(manifest: Manifest, scored: Scored) -> Meaning:
    output = output_for(manifest)
    if (named := class_output(output)) is None or named.prefix != "probability":
        if manifest.table and not manifest.table.imported:
            (values,) = scored.outputs.values()
            return Meaning(Outcomes(values[:, 0], scored.targets, scored.weights))
        return _imported_classes(manifest, scored) if gives_classes(manifest) else _lone(scored)
    classes, probabilities = list(map(str, named.classes)), scored.outputs[named.output]
    actual, notices = _indices(scored.targets, classes)
    outcomes = Outcomes.of(
        probabilities, actual, scored.weights, classes, manifest.positive, named.threshold
    )
    return Meaning(outcomes, notices)


def _roles(manifest: Manifest) -> tuple[TensorSpec | None, TensorSpec | None]:
    """The first output that can be a label, and the first that can be scores or a value."""
    floats = [spec for spec in manifest.outputs if np.dtype(spec.dtype).kind == "f"]
    labels = [spec for spec in manifest.outputs if spec not in floats and spec.size == 1]
    if not labels and not floats:
        raise BatchproofError("The model gives no label, probabilities or value to evaluate.")
    return next(iter(labels), None), next(iter(floats), None)


def _lone(scored: Scored) -> Meaning:
    """One number a row: a value, unless it can be the probability of a target of 0 and 1."""
    name, output = next(item for item in scored.outputs.items() if item[1].dtype.kind == "f")
    values, actual = output.reshape(-1).astype(np.float64), scored.targets
    if not (np.isin(actual, (0, 1)).all() and ((values >= 0) & (values <= 1)).all()):
        return Meaning(Outcomes(values, actual, scored.weights))
    both = np.stack([1 - values, values], axis=1)
    outcomes = Outcomes.of(both, actual, scored.weights, (0, 1))
    return Meaning(outcomes, [f"Read the output {name!r} as the probability of 1."])


def _imported_classes(manifest: Manifest, scored: Scored) -> Meaning:
    label, scores = _roles(manifest)
    rows, notices, probabilities = len(scored.targets), [], None
    if scores and scores.size > 1:
        probabilities = scored.outputs[scores.name].reshape(rows, -1).astype(np.float64)
        if probabilities.min() < 0 or abs(probabilities.sum(axis=1) - 1).max() > _SUM_TOLERANCE:
            raised = np.exp(probabilities - probabilities.max(axis=1, keepdims=True))
            probabilities = raised / raised.sum(axis=1, keepdims=True)
            notices.append(f"The output {scores.name!r} is not probabilities. Read it as logits.")

    if label is None:
        assert probabilities is not None
        predicted = probabilities.argmax(axis=1)
        named = manifest.prediction.classes if manifest.prediction else ()
        width = probabilities.shape[1]
        classes = list(map(str, named if len(named) == width else range(width)))
    elif label.labels:
        predicted, classes = scored.outputs[label.name].reshape(rows), list(label.labels)
    else:
        given = scored.outputs[label.name].reshape(rows).astype(np.int64)
        codes = _codes(given, probabilities, scored.targets)
        predicted, classes = np.searchsorted(codes, given), list(map(str, codes))

    actual, unknown = _indices(scored.targets, classes)
    if probabilities is None or probabilities.shape[1] != len(classes):
        probabilities = None
        notices = ["Found no probability for each class, so only the model's labels are judged."]
    positive = positive_class(len(classes), manifest.positive, actual)
    outcomes = Outcomes(predicted, actual, scored.weights, probabilities, classes, positive)
    return Meaning(outcomes, [*notices, *unknown])


def _codes(given: Array, probabilities: Array | None, targets: Array) -> list[int]:
    """The classes of a model whose labels are whole numbers, which its manifest does not list.

    Converters sort them. They are those that the model answers with, and if it never answers with
    some, those of the file too, or else the places of its probabilities.
    """
    answered = set(given.tolist())
    in_file = {int(t) for t in set(targets) if t.removeprefix("-").isdecimal() and len(t) < 19}
    if probabilities is not None:
        width, likeliest = probabilities.shape[1], probabilities.argmax(axis=1)
        if len(answered) == width:
            return sorted(answered)
        for codes in (sorted(answered | in_file), list(range(width))):
            if len(codes) == width and np.array_equal(np.array(codes)[likeliest], given):
                return codes
    return sorted(answered | in_file)


def _indices(targets: Array, classes: Sequence[str]) -> tuple[Array, list[str]]:
    """Each label's class, or -1, with a notice of those."""
    texts = sorted(set(targets))
    as_written, as_truths = (
        encode_target(RawColumn("", cells, PLAIN, missing=()), classes)
        for cells in (texts, [_TRUTHS.get(text.casefold(), text) for text in texts])
    )
    places = np.where(as_written >= 0, as_written, np.where(as_truths >= 0, as_truths, -1))
    found = dict(zip(texts, places.astype(int).tolist(), strict=True))
    actual = np.array([found[text] for text in targets])
    strangers = listed([text for text in texts if found[text] < 0], 10)
    if (actual < 0).all():
        raise BatchproofError(
            f"The target holds {strangers}, and none of the model's classes: "
            f"{listed(list(classes), 10)}. Check --target, or write the labels as the model does."
        )
    if count := int((actual < 0).sum()):
        return actual, [f"Counted {count:,} of the rows as wrong: the model has no {strangers}."]
    return actual, []
