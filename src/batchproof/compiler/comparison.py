"""Comparing a finished bundle with the original model: its own library, or answers that it gave."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, compress

import numpy as np

from batchproof.bundle.manifest import PASSED, open_axes
from batchproof.bundle.stats import Parity
from batchproof.compiler.arithmetic import LIMITS, NARROW, SOURCE_LIMITS
from batchproof.compiler.frontend.calibration import (
    LOST_CATEGORIES,
    Calibration,
)
from batchproof.compiler.frontend.classes import are_shares, log_shares
from batchproof.compiler.frontend.imported import Library, RawColumns
from batchproof.compiler.ir.evaluate import open_graph, runtime_errors
from batchproof.compiler.stages import Compiled
from batchproof.errors import BatchproofError, InputError, ParityError, brief, counted, first_line
from batchproof.schema import (
    Schema,
    TableInput,
)
from batchproof.schema.answers import class_output, predicted_classes
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, count_rows, cut, take
from batchproof.terminal import aligned

COMPARED_ROWS = 10_000
_WORST_SHOWN = 5
_MOST_SWAPPED, _SWAPPED_ROWS = 24, 16
_NEIGHBOURS, _SEARCHED_ROWS, _SHORTEST_EMBEDDING = 10, 2000, 16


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


def from_columns(names: Sequence[str], columns: Sequence[Array], inputs: Tensors) -> Expected:
    values, origin = np.stack(columns, axis=1), f"the column {', '.join(map(repr, names))}"
    if values.dtype.kind == "O":
        return Expected(origin, inputs, values)
    if not np.isfinite(values).all():
        raise BatchproofError(
            f"Row {np.argwhere(~np.isfinite(values))[0, 0] + 1} has no value in {origin}."
        )
    digits = next((n for n in range(16) if (values.round(n) == values).all()), 16)
    rounding = 0.5 * 10.0**-digits if digits > 2 else 0.0
    return Expected(origin, inputs, values, rounding, of_positive=True)


def from_source(compiled: Compiled, real: Calibration | None) -> list[Expected]:
    """Below full precision, the source's answers: they show what the user gave up."""
    traced, axes = compiled.traced, open_axes(compiled.traced.graph.inputs)
    scores = [spec for spec in traced.outputs if np.dtype(spec.dtype).kind == "f"]
    if compiled.lowered.precision == "full" or not scores or scores[0].is_open:
        return []
    inputs = take(real.inputs, slice(_SEARCHED_ROWS)) if real else cut(traced.rows.sample, axes)
    name = compiled.prediction.output if compiled.prediction else scores[0].name
    run = open_graph(traced.graph.pruned([name]))
    rows = (
        {key: np.array(x[n])[None] for key, x in inputs.items()} for n in range(count_rows(inputs))
    )
    with runtime_errors():
        answers = np.concatenate([run(row)[name] for row in rows])
    origin = f"the source on {'calibration' if real else 'made-up'} rows"
    return [Expected(origin, inputs, answers, original=False)]


def compare(scorer: Scorer, expected: Expected) -> Parity:
    """Raises `ParityError` if any row is further off than the model's arithmetic allows."""
    kind = _kind(scorer)
    if not expected.original:
        expected = _answered(scorer, expected)
    found = _differences(scorer, expected)
    ours, theirs, off, limit = found.ours, found.theirs, found.distances, SOURCE_LIMITS[kind]
    labels, as_text = int(found.changed.sum()), ours.dtype.kind == "O"
    has_labels = bool(as_text or class_output(scorer.output) or are_shares(theirs))
    wrong = found.wrong
    if kind in NARROW and off.mean() > LIMITS[kind]:
        limit = LIMITS[kind]
        wrong = off > limit
    elif not wrong.any() or (kind in NARROW and as_text):
        largest = 0.0 if as_text else float(np.abs(ours - theirs).max())
        return Parity(
            expected.origin,
            len(off),
            float(off.mean()),
            float(off.max()),
            labels,
            largest if expected.original else None,
            _neighbours_kept(ours, theirs) if kind in NARROW and not has_labels else None,
            has_labels,
        )

    table = [("Row", "Expected", "Exported")]
    for row in sorted(np.flatnonzero(wrong).tolist(), key=lambda row: -off[row])[:_WORST_SHOWN]:
        sides = [_shown(theirs[row]), _shown(ours[row])]
        if expected.labels is not None and found.changed[row]:
            sides = [f"{sides[0]} ({expected.labels[row]})", f"{sides[1]} (another class)"]
        table.append((expected.about[row] if expected.about else str(row + 1), sides[0], sides[1]))
    changes = f", and changes {counted(labels, 'label')}" if has_labels else ""
    raise ParityError(
        f"The model differs from {expected.origin} on {wrong.sum():,} of {len(off):,} "
        f"rows{changes}. Nothing was written.",
        *aligned(table),
        next(_likely_causes(scorer, expected, limit, wrong)),
    )


def differing_rows(scorer: Scorer, expected: Expected) -> Array:
    return _differences(scorer, expected).wrong


def _kind(scorer: Scorer) -> str:
    manifest = scorer.manifest
    return manifest.precision if manifest.arithmetic == "exact" else manifest.arithmetic


@dataclass(frozen=True)
class _Differences:
    """Each has a row for each row that was compared."""

    ours: Array
    theirs: Array
    distances: Array
    changed: Array  # whether its label differs
    wrong: Array  # whether it is over the limit, or its label differs without a near tie


def _differences(scorer: Scorer, expected: Expected) -> _Differences:
    outputs, kind = _run(scorer, expected.inputs), _kind(scorer)
    ours, theirs = _paired(scorer, expected, _scores(scorer, outputs))
    if scorer.manifest.image and are_shares(theirs):
        distances = _distances(log_shares(ours), log_shares(theirs), expected)
        wrong = distances > SOURCE_LIMITS[kind]
        if kind == "full":  # and no probability itself may be further off
            wrong |= np.abs(ours - theirs).max(axis=1) > SOURCE_LIMITS[kind]
    else:
        distances = _distances(ours, theirs, expected)
        wrong = distances > SOURCE_LIMITS[kind]
    if expected.labels is None:
        return _Differences(ours, theirs, distances, _labels_changed(scorer, ours, theirs), wrong)
    predicted = [str(answer["prediction"]) for answer in scorer.output.answers(outputs)]
    changed = np.array(predicted, object) != expected.labels
    if kind not in NARROW and changed.any():
        wrong |= changed & (_margin(scorer, theirs) > SOURCE_LIMITS[kind])
    return _Differences(ours, theirs, distances, changed, wrong)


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
    """Both sides as [rows, values]."""
    theirs, classes = expected.values.reshape(len(scores), -1), class_output(scorer.output)
    names = [str(label) for label in classes.classes] if classes else []
    as_text = np.array(
        [[f"{x:g}" if isinstance(x, float) else x] for x in theirs[:, 0].tolist()], object
    )
    are_labels = theirs.dtype.kind == "O" or set(as_text.flat) <= set(names)
    if classes and theirs.shape[1] == 1 and are_labels and expected.labels is None:
        return np.array(names, object)[predicted_classes(scores, classes.threshold)][
            :, None
        ], as_text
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
    """Each row's RMS difference, relative to the answers' RMS or, if it is larger, to its own."""
    if ours.dtype.kind == "O":
        return np.asarray(ours != theirs, float)[:, 0]
    excess = np.maximum(np.abs(ours - theirs) - expected.rounding, 0)
    usual = expected.scale or np.sqrt(np.mean(theirs**2)) or 1.0
    scale = np.maximum(np.sqrt(np.mean(theirs**2, axis=1)), usual)
    return np.asarray(np.sqrt(np.mean(excess**2, axis=1)) / scale)


def _labels_changed(scorer: Scorer, ours: Array, theirs: Array) -> Array:
    """None is taken to have changed if it is not known that the scores are those of classes."""
    if (classes := class_output(scorer.output)) is None:
        return np.asarray((ours.argmax(1) != theirs.argmax(1)) & are_shares(theirs))
    if ours.dtype.kind == "O":
        return np.asarray(ours != theirs)[:, 0]
    if ours.shape[1] > 1:
        a, b = (predicted_classes(x, classes.threshold) for x in (ours, theirs))
    else:
        cutoff = classes.threshold[1] if classes.threshold else 0.5 * (classes.prefix != "score")
        a, b = ours[:, 0] >= cutoff, theirs[:, 0] >= cutoff
    return np.asarray(a != b)


def _neighbours_kept(ours: Array, theirs: Array) -> float | None:
    """By cosine, among the distinct rows. None if they are too few, or are not embeddings."""
    rows = np.sort(np.unique(theirs, axis=0, return_index=True)[1])[:_SEARCHED_ROWS]
    if len(rows) < 3 * _NEIGHBOURS or theirs.shape[1] < _SHORTEST_EMBEDDING:
        return None

    def nearest(x: Array) -> Array:
        x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)
        return np.argsort(np.diag([np.inf] * len(x)) - x @ x.T, axis=1)[:, :_NEIGHBOURS]

    now, before = nearest(ours[rows]), nearest(theirs[rows])
    return float((now[:, :, None] == before[:, None]).any(axis=2).mean())


def _likely_causes(scorer: Scorer, expected: Expected, limit: float, wrong: Array) -> Iterator[str]:
    def matches(ours: Array, rows: Array | slice = slice(None)) -> bool:
        theirs = expected.values[rows].reshape(len(ours), -1)
        return bool((_distances(ours.reshape(len(ours), -1), theirs, expected) <= limit).all())

    if expected.about:
        yield "Export has misread one of the model's steps or settings. Fit it without that one."
        return
    inputs, schema, classes = expected.inputs, scorer.schema, class_output(scorer.output)
    numeric = expected.values.dtype.kind != "O"
    if classes and numeric and expected.values[0].size == 1:
        for label, scores in zip(
            classes.classes, _scores(scorer, _run(scorer, inputs)).T, strict=True
        ):
            if matches(scores):
                yield f"Those are the scores of the class {label!r}. Pass --positive {label}."
    if not isinstance(schema, TableInput):
        yield "Check that the answers come from this model, with the same length limit and pooling."
        return
    if numeric and len(inputs) == 1 and schema.width <= _MOST_SWAPPED:
        rows = np.flatnonzero(wrong)[:_SWAPPED_ROWS]
        some = Expected(expected.origin, take(inputs, rows), expected.values[rows])
        for a, b in combinations(range(schema.width), 2):
            if (scores := _swapped(scorer, some.inputs, a, b)) is not None and matches(
                _paired(scorer, some, scores)[0], rows
            ):
                names = " and ".join(repr(schema.columns.names[i]) for i in (a, b))
                yield f"It matches with {names} swapped. Give the model's order with --columns."
    if coded := [repr(column.name) for column in schema.table.columns if column.whole]:
        yield f"The model tests {', '.join(coded)} by code. {LOST_CATEGORIES}"
    if np.isnan(schema.columns.features(inputs)[wrong]).any(axis=1).all():
        yield "Each of those rows has a missing value, so the library's rule for one was lost."
    if any(spec.dtype == "float32" for spec in schema.inputs) and not wrong.all():
        yield (
            "The model takes float32. If it was fitted on float64, its converter has narrowed the "
            "thresholds. Export its own file, or pass the fitted object to batchproof.export."
        )
    yield "Check that the answers come from this model, and that its columns are in this order."


def _swapped(scorer: Scorer, inputs: Tensors, a: int, b: int) -> Array | None:
    ((name, values),) = inputs.items()
    flat = values.reshape(len(values), -1).copy()
    flat[:, [a, b]] = flat[:, [b, a]]
    try:
        return _scores(scorer, _run(scorer, {name: flat.reshape(values.shape)}))
    except BatchproofError:
        return None


def _shown(values: Array) -> str:
    first = ", ".join(f"{x:.7g}" if isinstance(x, float) else brief(x) for x in values[:3].tolist())
    return first + ", ..." * (len(values) > 3)


def expectations(
    schema: Schema, library: Library | None, real: Calibration | None
) -> Iterator[Expected]:
    if real and real.expected:
        yield from_columns(list(real.expected), list(real.expected.values()), real.inputs)
    if library is None or library.takes_table:  # The judge asks a model of tables.
        return
    if library.rows:
        rows = dict(zip(schema.names or library.rows, library.rows.values(), strict=True))
        with warnings.catch_warnings(action="ignore"):
            inputs = schema.encode(rows)
        yield Expected(
            f"{library.name} on made-up rows", inputs, ask(library.name, library.scores, rows)
        )
    if real:
        rows = {name: cells[:COMPARED_ROWS] for name, cells in real.raw.items()}
        yield Expected(
            library.name,
            take(real.inputs, slice(COMPARED_ROWS)),
            ask(library.name, library.scores, rows),
        )


def ask(name: str, method: Callable[[RawColumns], Array], rows: RawColumns) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"):
            return method(rows)
    except Exception as error:  # It is the user's library, and may raise anything.
        raise BatchproofError(
            f"{name} fails on the rows to compare on: {first_line(error)}."
        ) from error
