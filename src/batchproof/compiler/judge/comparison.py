"""Comparing a finished bundle with the original model: its own library, or answers that it gave."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, compress

import numpy as np

from batchproof.bundle.manifest import PASSED
from batchproof.bundle.stats import Parity
from batchproof.compiler.frontend.calibration_rows import (
    LOST_CATEGORIES,
    Calibration,
)
from batchproof.compiler.frontend.classes import are_shares, log_shares
from batchproof.compiler.frontend.imported import Library, RawColumns
from batchproof.compiler.judge.distance import MEAN_LIMITS, NARROW, ROW_LIMITS, distances, rms
from batchproof.errors import BatchproofError, InputError, ParityError, brief, counted, first_line
from batchproof.schema import (
    Schema,
    TableInput,
)
from batchproof.schema.answers import class_output, predicted_classes
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, take
from batchproof.terminal import aligned

COMPARED_ROWS = 10_000
_WORST_SHOWN = 5
# To explain a mismatch, each pair of up to this many columns is swapped, in this many rows.
_MOST_SWAPPED_COLUMNS, _SWAPPED_ROWS = 24, 16
# An embedding's nearest neighbours are looked for among this many rows.
SEARCHED_ROWS = 2000
_NEIGHBOURS, _SHORTEST_EMBEDDING = 10, 16


@dataclass(frozen=True)
class Expected:
    """The original's answers for some rows: scores, or else labels as text."""

    origin: str
    inputs: Tensors
    values: Array  # [rows, ...]
    rounding: float = 0.0  # how far the digits that a file kept may be from the answer
    original: bool = True  # whether they come from the model that the source was converted from
    of_positive: bool = False  # whether a lone score is the positive class's, and not the last's
    labels: Array | None = None  # the classes that the original predicts, beside its scores
    about: Sequence[str] = ()  # what to call each row, if not by its number
    scale: float | None = None  # the RMS of usual answers, if these rows are not usual

    def only(self, kept: Array) -> "Expected":
        """The rows for which `kept` is true."""
        return replace(
            self,
            inputs=take(self.inputs, kept),
            values=self.values[kept],
            labels=None if self.labels is None else self.labels[kept],
            about=list(compress(self.about, kept)),
        )


@dataclass(frozen=True)
class Differences:
    """Each has a row for each row that was compared."""

    ours: Array
    theirs: Array
    distances: Array
    changed: Array  # whether its label differs
    wrong: Array  # whether it is over the limit, or its label differs without a near tie


def expectations(
    schema: Schema, library: Library | None, real: Calibration | None
) -> Iterator[Expected]:
    """The columns that `--expected` names, and a library's answers unless it takes a table."""
    if real and real.expected:
        yield _from_columns(real)
    if library is None or library.takes_table:
        return
    if library.rows:
        rows = dict(zip(schema.names or library.rows, library.rows.values(), strict=True))
        with warnings.catch_warnings(action="ignore"):
            inputs = schema.encode(rows)
        yield Expected(f"{library.name} on made-up rows", inputs, ask_scores(library, rows))
    if real:
        rows = {name: cells[:COMPARED_ROWS] for name, cells in real.raw.items()}
        inputs = take(real.inputs, slice(COMPARED_ROWS))
        yield Expected(library.name, inputs, ask_scores(library, rows))


def _from_columns(real: Calibration) -> Expected:
    values = np.stack(list(real.expected.values()), axis=1)
    origin = f"the column {', '.join(map(repr, real.expected))}"
    if values.dtype.kind == "O":
        return Expected(origin, real.inputs, values)
    if not np.isfinite(values).all():
        raise BatchproofError(
            f"Row {np.argwhere(~np.isfinite(values))[0, 0] + 1} has no value in {origin}."
        )
    digits = next((n for n in range(16) if (values.round(n) == values).all()), 16)
    rounding = 0.5 * 10.0**-digits if digits > 2 else 0.0
    return Expected(origin, real.inputs, values, rounding, of_positive=True)


def ask_scores(library: Library, rows: RawColumns) -> Array:
    scores = ask(library.name, library.scores, rows)
    if not np.isfinite(scores).all():  # No distance from it would be over a limit.
        raise BatchproofError(f"{library.name} gives an answer that is not a finite number.")
    return scores


def ask(name: str, method: Callable[[RawColumns], Array], rows: RawColumns) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"):
            return method(rows)
    except Exception as error:  # It is the user's library, and may raise anything.
        raise BatchproofError(
            f"{name} fails on the rows to compare on: {first_line(error)}."
        ) from error


def compare(scorer: Scorer, expected: Expected) -> Parity:
    """Raises `ParityError` if any row is further off than the model's arithmetic allows."""
    kind = _kind(scorer)
    if not expected.original:
        expected = _answered(scorer, expected)
    found = differences(scorer, expected)
    only_labels = found.ours.dtype.kind == "O"
    has_labels = bool(only_labels or class_output(scorer.output) or are_shares(found.theirs))
    if kind in NARROW and found.distances.mean() > MEAN_LIMITS[kind]:
        found = replace(found, wrong=found.distances > MEAN_LIMITS[kind])
        raise _mismatch(scorer, expected, found, MEAN_LIMITS[kind], has_labels)
    if found.wrong.any() and not (kind in NARROW and only_labels):
        raise _mismatch(scorer, expected, found, ROW_LIMITS[kind], has_labels)

    largest = 0.0 if only_labels else float(np.abs(found.ours - found.theirs).max())
    may_be_embeddings = kind in NARROW and not has_labels
    return Parity(
        against=expected.origin,
        rows=len(found.distances),
        mean=float(found.distances.mean()),
        worst=float(found.distances.max()),
        labels_changed=int(found.changed.sum()),
        largest=largest if expected.original else None,
        neighbours_kept=_neighbours_kept(found.ours, found.theirs) if may_be_embeddings else None,
        has_labels=has_labels,
    )


def differences(scorer: Scorer, expected: Expected) -> Differences:
    outputs, kind = _run(scorer, expected.inputs), _kind(scorer)
    limit = ROW_LIMITS[kind]
    ours, theirs = _paired(scorer, expected, _scores(scorer, outputs))
    if scorer.manifest.image and are_shares(theirs):
        found = _distances(log_shares(ours), log_shares(theirs), expected)
        wrong = found > limit
        if kind == "full":  # and no probability itself may be further off
            wrong |= np.abs(ours - theirs).max(axis=1) > limit
    else:
        found = _distances(ours, theirs, expected)
        wrong = found > limit
    if expected.labels is None:
        return Differences(ours, theirs, found, _labels_changed(scorer, ours, theirs), wrong)
    predicted = [str(answer["prediction"]) for answer in scorer.output.answers(outputs)]
    changed = np.array(predicted, object) != expected.labels
    if kind not in NARROW and changed.any():
        wrong |= changed & (_margin(scorer, theirs) > limit)
    return Differences(ours, theirs, found, changed, wrong)


def _kind(scorer: Scorer) -> str:
    """The key of the model's limits."""
    manifest = scorer.manifest
    return manifest.precision if manifest.arithmetic == "exact" else manifest.arithmetic


def _margin(scorer: Scorer, scores: Array) -> Array:
    """How far each row's scores are from giving another label."""
    classes = class_output(scorer.output)
    if scores.shape[1] == 1:
        return np.asarray(np.abs(scores[:, 0]))
    if classes and classes.threshold:
        positive, cutoff = classes.threshold
        return np.asarray(np.abs(scores[:, positive] - cutoff))
    ranked = np.sort(scores, axis=1)
    return np.asarray(ranked[:, -1] - ranked[:, -2])


def _answered(scorer: Scorer, expected: Expected) -> Expected:
    """Without the rows that the source has no answer for, or that the model refuses."""
    kept = np.asarray(np.isfinite(expected.values.reshape(len(expected.values), -1)).all(axis=1))
    if checks := scorer.manifest.checks:
        kept &= scorer.engine.run(expected.inputs)[PASSED] == len(checks)
    return expected.only(kept)


def _run(scorer: Scorer, inputs: Tensors) -> Tensors:
    try:
        return scorer.run(inputs)
    except InputError as error:
        raise BatchproofError(f"The exported model refuses a row to compare on. {error}") from None


def _scores(scorer: Scorer, outputs: Tensors) -> Array:
    prediction, specs = scorer.manifest.prediction, scorer.manifest.outputs
    floats = [spec for spec in specs if np.dtype(spec.dtype).kind == "f"] or specs
    if floats[0].is_open:
        raise BatchproofError("An output with an open length cannot be compared. Add --pooling.")
    return outputs[prediction.output if prediction else floats[0].name].astype(np.float64)


def _paired(scorer: Scorer, expected: Expected, scores: Array) -> tuple[Array, Array]:
    """Both sides as [rows, values]. If the expected values are labels, both are text."""
    theirs = expected.values.reshape(len(scores), -1)
    classes = class_output(scorer.output)
    if classes and theirs.shape[1] == 1 and expected.labels is None:
        names = np.array([str(label) for label in classes.classes], object)
        labels = [f"{x:g}" if isinstance(x, float) else x for x in theirs[:, 0].tolist()]
        if theirs.dtype.kind == "O" or set(labels) <= set(names):
            ours = names[predicted_classes(scores, classes.threshold)]
            return ours[:, None], np.array(labels, object)[:, None]
    if theirs.dtype.kind == "O":
        raise BatchproofError(f"There is text in {expected.origin}, and the model has no classes.")
    prediction = scorer.manifest.prediction if expected.of_positive else None
    positive = prediction.positive if prediction and prediction.positive is not None else -1
    for ours in (scores, scores[..., positive]):
        if ours.size == theirs.size:
            return ours.reshape(theirs.shape), theirs.astype(np.float64)
    raise BatchproofError(
        f"The model gives {scores[0].size} values a row, and {expected.origin} {theirs.shape[1]}. "
        "Repeat --expected for each."
    )


def _distances(ours: Array, theirs: Array, expected: Expected) -> Array:
    """Labels that differ are 1 apart."""
    if ours.dtype.kind == "O":
        return np.asarray(ours != theirs, float)[:, 0]
    return distances(ours, theirs, expected.scale or rms(theirs) or 1.0, expected.rounding)


def _labels_changed(scorer: Scorer, ours: Array, theirs: Array) -> Array:
    """No label is taken to have changed unless the scores are known to be those of classes."""
    classes = class_output(scorer.output)
    if classes is None:
        return np.asarray((ours.argmax(1) != theirs.argmax(1)) & are_shares(theirs))
    if ours.dtype.kind == "O":
        return np.asarray(ours != theirs)[:, 0]
    if ours.shape[1] > 1:
        our_classes = predicted_classes(ours, classes.threshold)
        return np.asarray(our_classes != predicted_classes(theirs, classes.threshold))
    if classes.threshold:
        _, cutoff = classes.threshold
    else:
        cutoff = 0.0 if classes.prefix == "score" else 0.5
    return np.asarray((ours[:, 0] >= cutoff) != (theirs[:, 0] >= cutoff))


def _neighbours_kept(ours: Array, theirs: Array) -> float | None:
    """By cosine, among the distinct rows. None if they are too few, or are not embeddings."""
    rows = np.sort(np.unique(theirs, axis=0, return_index=True)[1])[:SEARCHED_ROWS]
    if len(rows) < 3 * _NEIGHBOURS or theirs.shape[1] < _SHORTEST_EMBEDDING:
        return None

    def nearest(x: Array) -> Array:
        x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)
        return np.argsort(np.diag([np.inf] * len(x)) - x @ x.T, axis=1)[:, :_NEIGHBOURS]

    now, before = nearest(ours[rows]), nearest(theirs[rows])
    return float((now[:, :, None] == before[:, None]).any(axis=2).mean())


def _mismatch(
    scorer: Scorer, expected: Expected, found: Differences, limit: float, has_labels: bool
) -> ParityError:
    table = [("Row", "Expected", "Exported")]
    wrong_rows = np.flatnonzero(found.wrong).tolist()
    for row in sorted(wrong_rows, key=lambda row: -found.distances[row])[:_WORST_SHOWN]:
        theirs, ours = _shown(found.theirs[row]), _shown(found.ours[row])
        if expected.labels is not None and found.changed[row]:
            theirs += f" ({expected.labels[row]})"
            ours += " (another class)"
        table.append((expected.about[row] if expected.about else str(row + 1), theirs, ours))
    changes = f", and changes {counted(int(found.changed.sum()), 'label')}" if has_labels else ""
    return ParityError(
        f"The model differs from {expected.origin} on {len(wrong_rows):,} of "
        f"{len(found.wrong):,} rows{changes}. Nothing was written.",
        *aligned(table),
        _likely_cause(scorer, expected, limit, found.wrong),
    )


def _likely_cause(scorer: Scorer, expected: Expected, limit: float, wrong: Array) -> str:
    if expected.about:
        return "Export has misread one of the model's steps or settings. Fit it without that one."
    inputs, schema, classes = expected.inputs, scorer.schema, class_output(scorer.output)
    numeric = expected.values.dtype.kind != "O"
    if classes and numeric and expected.values[0].size == 1:
        by_class = _scores(scorer, _run(scorer, inputs)).T
        for label, scores in zip(classes.classes, by_class, strict=True):
            if _matches(scores, expected, limit):
                return f"Those are the scores of the class {label!r}. Pass --positive {label}."
    if not isinstance(schema, TableInput):
        return (
            "Check that the answers come from this model, with the same length limit and pooling."
        )
    if numeric and len(inputs) == 1 and schema.width <= _MOST_SWAPPED_COLUMNS:
        rows = np.flatnonzero(wrong)[:_SWAPPED_ROWS]
        some = Expected(
            expected.origin, take(inputs, rows), expected.values[rows], expected.rounding
        )
        for a, b in combinations(range(schema.width), 2):
            scores = _scores_if_swapped(scorer, some.inputs, a, b)
            if scores is not None and _matches(_paired(scorer, some, scores)[0], some, limit):
                names = " and ".join(repr(schema.columns.names[i]) for i in (a, b))
                return f"It matches with {names} swapped. Give the model's order with --columns."
    if coded := [repr(column.name) for column in schema.table.columns if column.whole]:
        return f"The model tests {', '.join(coded)} by code. {LOST_CATEGORIES}"
    if np.isnan(schema.columns.features(inputs)[wrong]).any(axis=1).all():
        return "Each of those rows has a missing value, so the library's rule for one was lost."
    if any(spec.dtype == "float32" for spec in schema.inputs) and not wrong.all():
        return (
            "The model takes float32. If it was fitted on float64, its converter has narrowed the "
            "thresholds. Export its own file, or pass the fitted object to batchproof.export."
        )
    return "Check that the answers come from this model, and that its columns are in this order."


def _matches(ours: Array, expected: Expected, limit: float) -> bool:
    ours, theirs = ours.reshape(len(ours), -1), expected.values.reshape(len(ours), -1)
    return bool((_distances(ours, theirs, expected) <= limit).all())


def _scores_if_swapped(scorer: Scorer, inputs: Tensors, a: int, b: int) -> Array | None:
    ((name, values),) = inputs.items()
    flat = values.reshape(len(values), -1).copy()
    flat[:, [a, b]] = flat[:, [b, a]]
    try:
        return _scores(scorer, _run(scorer, {name: flat.reshape(values.shape)}))
    except BatchproofError:
        return None


def _shown(values: Array) -> str:
    shown = [f"{x:.7g}" if isinstance(x, float) else brief(x) for x in values[:3].tolist()]
    if len(values) > 3:
        shown.append("...")
    return ", ".join(shown)
