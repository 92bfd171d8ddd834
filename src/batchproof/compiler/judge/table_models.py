"""A model of tables against its original, from end to end.

Both get the same raw rows: the bundle as `Model.predict` takes them, and the original as its own
library does. Where the original raises, the bundle must refuse the row or list it under `unseen`.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Label
from batchproof.bundle.stats import Parity
from batchproof.compiler.frontend.calibration_rows import Calibration
from batchproof.compiler.frontend.imported import Library, plain_labels
from batchproof.compiler.judge import made_up
from batchproof.compiler.judge.comparison import (
    COMPARED_ROWS,
    Expected,
    ask,
    ask_scores,
    compare,
    differences,
)
from batchproof.compiler.judge.distance import rms
from batchproof.compiler.judge.made_up import Rows
from batchproof.errors import BatchproofError, InputError, ParityError, counted
from batchproof.schema import TableInput
from batchproof.schema.answers import class_output
from batchproof.schema.values import Markers, name_key
from batchproof.scorer import Scorer
from batchproof.tensors import Array, count_rows, join, take

# A value with no more digits than this is one that people type, so it must fall on the right side.
_TYPED_DIGITS = {"float32": 5, "float64": 11}
# Any other may fall on the wrong side within this share of its column's range from a threshold.
_NEAR_A_THRESHOLD = {"exact": 1e-6, "float32": 1e-4}


def compare_on_tables(
    scorer: Scorer, library: Library, real: Calibration | None, landmarks: Sequence[Any]
) -> tuple[list[Parity], list[str]]:
    """The figures to record, and notes for the user. Raises `ParityError` at any difference."""
    assert isinstance(scorer.schema, TableInput)
    columns = scorer.schema.table.columns
    figures, notes = [], []
    given, scale = None, None
    if real:
        raw = {name: np.asarray(cells[:COMPARED_ROWS]) for name, cells in real.raw.items()}
        expected, _ = _expected(scorer, library, raw, [str(n + 1) for n in range(count_rows(raw))])
        figures.append(compare(scorer, replace(expected, origin=library.name)))
        if (ties := figures[0].labels_changed) and scorer.manifest.precision == "full":
            notes.append(
                f"Warning: on {counted(ties, 'row')} to calibrate with, the scores tie within a "
                "rounding error, and the predicted class is not the original's."
            )
        given = made_up.as_arrays(raw, columns)
        if not library.only_labels:
            scale = rms(expected.values)

    mixed = made_up.mixed_rows(given, columns, landmarks)
    mixed = take(mixed, _answered(scorer, mixed))
    base = given or mixed
    if not count_rows(base):
        raise BatchproofError("The model refuses all the made-up rows. Pass some as `calibrate`.")
    jumps = made_up.find_jumps(base, columns, lambda rows: _scores_or_nan(library, rows))
    changed, changes = made_up.with_one_change(base, columns)
    rows = join([jumps.rows, changed, mixed])
    about = [f"{name!r} is {rows[name][row]}" for row, name in enumerate(jumps.columns)]
    about += changes + ["mixed from others"] * count_rows(mixed)
    expected, kept = _on_made_up(scorer, library, rows, about, scale)

    at_a_jump = kept < len(jumps.columns)
    suspects = kept[at_a_jump & differences(scorer, expected).wrong]
    excused = _agree_when_nudged(scorer, library, jumps, suspects, base, scale)
    figures.append(compare(scorer, expected.only(~np.isin(kept, excused))))
    if len(excused):
        names = ", ".join(dict.fromkeys(repr(jumps.columns[row]) for row in excused))
        notes.append(
            f"A value of {names} within a rounding error of one of the model's thresholds may take "
            "the other branch than in the original, since a sum comes before that threshold."
        )
    return figures, notes


def _on_made_up(
    scorer: Scorer, library: Library, rows: Rows, about: Sequence[str], scale: float | None
) -> tuple[Expected, Array]:
    """As `_expected`, but the bundle may refuse some, such as the logarithm of a far value."""
    answered = np.flatnonzero(_answered(scorer, rows))
    about = [about[row] for row in answered.tolist()]
    expected, kept = _expected(scorer, library, take(rows, answered), about)
    return replace(expected, scale=scale), answered[kept]


def _answered(scorer: Scorer, rows: Rows) -> Array:
    """Which rows the bundle answers."""
    count = count_rows(rows)
    try:
        if count:
            scorer.run(scorer.schema.encode(rows))
    except InputError:
        if count == 1:
            return np.zeros(1, bool)
        halves = slice(count // 2), slice(count // 2, None)
        return np.concatenate([_answered(scorer, take(rows, half)) for half in halves])
    return np.ones(count, bool)


def _expected(
    scorer: Scorer, library: Library, rows: Rows, about: Sequence[str]
) -> tuple[Expected, Array]:
    """The original's answers, and which rows they are for: it may raise at an unseen category."""
    assert isinstance(scorer.schema, TableInput)
    inputs = scorer.schema.encode(rows)
    rows = _without_markers(rows, scorer.schema.table.missing)
    first_unseen = dict(reversed(scorer.schema.columns.unseen(inputs)))
    groups: dict[str | None, list[int]] = defaultdict(list)
    for row in range(count_rows(rows)):
        groups[first_unseen.get(row)].append(row)
    kept, scores, labels = [], [], []
    for unseen, group in groups.items():
        try:
            group_scores, group_labels = _answers(library, take(rows, group))
        except BatchproofError as error:
            if unseen is not None:
                continue
            row = group[_first_failing(library, take(rows, group))]
            raise ParityError(
                f"{error} The exported model answers that row ({about[row]}). Nothing was written."
            ) from error
        kept += group
        scores.append(group_scores)
        labels += group_labels
    if not kept:
        raise BatchproofError(f"{library.name} fails on all the rows, at an unseen category.")
    values, names = np.concatenate(scores), None
    if library.classes and (ours := class_output(scorer.output)):
        places = _places(library.classes, ours.classes)
        if values.shape[1:] == (len(places),):
            values = values[:, np.argsort(places)]
        if labels:
            renamed = dict(zip(library.classes, places, strict=True))
            names = np.array([str(ours.classes[renamed[label]]) for label in labels], object)
        if library.only_labels and names is not None:
            values, names = names, None
    origin, about = f"{library.name} on made-up rows", [about[row] for row in kept]
    return Expected(origin, take(inputs, kept), values, labels=names, about=about), np.array(kept)


def _without_markers(rows: Rows, markers: Sequence[str] | None) -> Rows:
    """The user has said that these numbers mean a missing value. The original may not know."""
    among = Markers.of(markers).among
    return {
        name: np.where(among(cells), np.nan, cells) if cells.dtype.kind == "f" else cells
        for name, cells in rows.items()
    }


def _answers(library: Library, rows: Rows) -> tuple[Array, list[Label]]:
    scores = ask_scores(library, rows)
    if library.labels is None:
        return scores, []
    labels = plain_labels([*ask(library.name, library.labels, rows)])
    by_text = {str(label): label for label in library.classes}
    return scores, [by_text.get(str(label), label) for label in labels]


def _first_failing(library: Library, rows: Rows) -> int:
    def fails_by(last: int) -> bool:
        try:
            _answers(library, take(rows, slice(last + 1)))
        except BatchproofError:
            return True
        return False

    return bisect_left(range(count_rows(rows) - 1), True, key=fails_by)


def _places(theirs: Sequence[Label], ours: Sequence[Label]) -> list[int]:
    """Where each of the original's classes is among ours: by name, unless they were renamed."""
    for key in (str, name_key):
        keys = list(map(key, ours))
        if len(set(keys)) == len(keys) and set(keys) == set(map(key, theirs)):
            return [keys.index(key(label)) for label in theirs]
    return list(range(len(theirs)))


def _scores_or_nan(library: Library, rows: Rows) -> Array:
    try:
        return ask(library.name, library.scores, rows)
    except BatchproofError:  # The search ends. The comparison says which rows it fails on.
        return np.full(count_rows(rows), np.nan)


def _agree_when_nudged(
    scorer: Scorer,
    library: Library,
    jumps: made_up.Jumps,
    suspects: Array,
    base: Rows,
    scale: float | None,
) -> Array:
    """Those of the rows at a jump that agree when all their numbers move a little, either way.

    A sum, as in PCA, has no one value to the last bit, even in its own library.
    """
    assert isinstance(scorer.schema, TableInput)
    typed = [_could_be_typed(jumps.rows[jumps.columns[row]][row]) for row in suspects]
    excused, share = suspects[~np.array(typed, bool)], _NEAR_A_THRESHOLD[scorer.manifest.arithmetic]
    for direction in (-1, 1):
        if not len(excused):
            break
        rows = take(jumps.rows, excused)
        for name, values in made_up.distinct_values(base, scorer.schema.table.columns).items():
            step = np.maximum(share * (values[-1] - values[0]), 4 * np.abs(np.spacing(rows[name])))
            rows[name] = rows[name] + direction * step
        about = ["beside a threshold"] * len(excused)
        expected, kept = _on_made_up(scorer, library, rows, about, scale)
        excused = excused[kept[~differences(scorer, expected).wrong]]
    return np.asarray(excused)


def _could_be_typed(value: Any) -> bool:
    digits = _TYPED_DIGITS.get(value.dtype.name, 3)
    return float(f"{value:.{digits}g}") == float(str(value))
