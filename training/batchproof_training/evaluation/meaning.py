"""Setting a model's outputs beside the true answers.

The signature says which output is which. Where export was not told what they hold, the values
show it: whether scores are probabilities or logits, and which classes whole numbers stand for.
"""

from collections.abc import Sequence

import numpy as np

from batchproof.bundle.signature import Signature
from batchproof.errors import BatchproofError
from batchproof.schema.values import PLAIN
from batchproof.tensors import Array
from batchproof_training.data.raw_column import RawColumn, listed
from batchproof_training.data.target import encode_target
from batchproof_training.evaluation.labelled import Scored
from batchproof_training.evaluation.outcomes import Outcomes, positive_class

_TRUTHS = {"false": "0", "true": "1", "0": "false", "1": "true"}
_SUM_TOLERANCE = 1e-3


def gives_classes(signature: Signature) -> bool:
    if signature.form != "tensors":
        return bool(signature.classes)
    if signature.label:
        return True
    if signature.scores is None:
        raise BatchproofError("The model gives no label, probabilities or value to evaluate.")
    return signature.scores.size > 1


def interpret(signature: Signature, scored: Scored) -> tuple[Outcomes, list[str]]:
    """Also returns notices for the user."""
    if not gives_classes(signature):
        return _from_values(signature, scored)
    if signature.scores is None or not signature.probabilities:
        return _from_labels_or_scores(signature, scored)
    classes, probabilities = signature.classes, scored.outputs[signature.scores.name]
    actual, notices = _indices(scored.targets, list(map(str, classes)))
    outcomes = Outcomes.of(
        probabilities, actual, scored.weights, classes, signature.positive, signature.cutoff
    )
    return outcomes, notices


def _from_values(signature: Signature, scored: Scored) -> tuple[Outcomes, list[str]]:
    """An imported model's one number is a probability if it can be one, of a target of 0 and 1."""
    assert signature.scores
    name, actual = signature.scores.name, scored.targets
    values = scored.outputs[name].reshape(-1).astype(np.float64)
    could_be_probability = np.isin(actual, (0, 1)).all() and ((values >= 0) & (values <= 1)).all()
    if signature.target is not None or not could_be_probability:
        return Outcomes(values, actual, scored.weights), []
    outcomes = Outcomes.of(np.stack([1 - values, values], axis=1), actual, scored.weights, (0, 1))
    return outcomes, [f"Read the output {name!r} as the probability of 1."]


def _from_labels_or_scores(signature: Signature, scored: Scored) -> tuple[Outcomes, list[str]]:
    label, scores = signature.label, signature.scores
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
        classes = list(map(str, signature.classes or range(probabilities.shape[1])))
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
    positive = positive_class(len(classes), signature.positive, actual)
    outcomes = Outcomes(predicted, actual, scored.weights, probabilities, classes, positive)
    return outcomes, [*notices, *unknown]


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
    respelled = [_TRUTHS.get(text.casefold(), text) for text in texts]
    as_written = encode_target(RawColumn("", texts, PLAIN, missing=()), classes)
    as_truths = encode_target(RawColumn("", respelled, PLAIN, missing=()), classes)
    places = np.where(as_written >= 0, as_written, np.where(as_truths >= 0, as_truths, -1))
    found = dict(zip(texts, places.astype(int).tolist(), strict=True))
    actual = np.array([found[text] for text in targets])
    unknown = listed([text for text in texts if found[text] < 0], 10)
    if (actual < 0).all():
        raise BatchproofError(
            f"The target holds {unknown}, and none of the model's classes: "
            f"{listed(list(classes), 10)}. Check --target, or write the labels as the model does."
        )
    if count := int((actual < 0).sum()):
        return actual, [f"Counted {count:,} of the rows as wrong: the model has no {unknown}."]
    return actual, []
