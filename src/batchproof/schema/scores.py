"""A model's answers as the columns of a table, so that drift treats them as it does its inputs."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from batchproof.bundle.manifest import PASSED, Column, Manifest, Table
from batchproof.bundle.signature import signature_of
from batchproof.bundle.stats import Stats
from batchproof.schema.answers import class_output, output_for, predicted_classes
from batchproof.schema.columns import column_stats
from batchproof.tensors import Array, Tensors, count_rows, cut, take

# Drift is not judged on fewer rows, and fewer answers are not recorded.
FEWEST_ROWS = 50
# Among more classes, a few hundred rows say too little about each one's share.
_MOST_CLASSES = 20
# A text or an image takes far longer to score than a table's row.
_MOST_TABLE_ROWS, _MOST_TEXTS, _MOST_OTHER_ROWS = 4096, 1024, 256


class ScoreColumns:
    """The score, and a classifier's prediction. A model such as an embedder has neither."""

    def __init__(self, manifest: Manifest) -> None:
        self._classes = named = class_output(output_for(manifest))
        first, columns = manifest.outputs[0], []
        self.output = named.output if named else first.name  # the tensor that `features` takes
        self.width = len(named.classes) if named else 1  # of that tensor
        self._entry: int | None = 0
        if named:
            self._entry = None
            if self.width == 2:  # The class that is decided on, or else the last.
                positive = signature_of(manifest).positive
                self._entry = 1 if positive is None else positive
            whose = "the likeliest class" if self._entry is None else named.classes[self._entry]
            columns.append(Column(f"{named.prefix} of {whose}", "number"))
            if self.width <= _MOST_CLASSES:
                columns.append(Column("prediction", "category", tuple(map(str, named.classes))))
        elif first.size == 1 and not (first.is_open or first.labels):
            columns.append(Column("prediction", "number"))
        self.table = Table(tuple(columns), target="", classes=(), layout=())

    @property
    def is_confidence(self) -> bool:
        """Whether the score is that of each row's likeliest class."""
        return self._entry is None

    def features(self, output: Array) -> Array:
        """[rows, columns]"""
        values = output.reshape(len(output), -1)
        columns = [values.max(axis=1) if self._entry is None else values[:, self._entry]]
        if self._classes and len(self.table.columns) > 1:
            columns.append(predicted_classes(values, self._classes.threshold))
        return np.stack(columns, axis=1, dtype=np.float64)


def with_scores(
    stats: Stats,
    manifest: Manifest,
    run: Callable[[Tensors], Tensors],
    rows: Tensors | None,
    fitted_rows: Tensors | None,
) -> Stats:
    """Record the model's answers to real rows, which are padded if their length is open.

    A small table holds out too few `rows`, so those that the model was fitted to make up the
    number. A model is surer of those than of any others, so they say nothing of its confidence.
    """
    scores, length = ScoreColumns(manifest), manifest.length
    if not rows or not scores.table.columns or (length and not length.padding):
        return stats

    def answers_to(given: Tensors, most: int) -> Array:
        chosen = np.random.default_rng(0).permutation(count_rows(given))[:most]
        outputs = run(cut(take(given, chosen), manifest.open_inputs))
        features = scores.features(outputs[scores.output])
        answered = outputs.get(PASSED, 0) == len(manifest.checks)
        return features[answered & np.isfinite(features).all(axis=1)]

    most = _MOST_TABLE_ROWS if manifest.table else _MOST_TEXTS if length else _MOST_OTHER_ROWS
    held_out = answers = answers_to(rows, most)
    if fitted_rows and count_rows(fitted_rows) and len(held_out) < most:
        answers = np.concatenate([held_out, answers_to(fitted_rows, most - len(held_out))])
    if len(answers) < FEWEST_ROWS:
        return stats
    score, *others = column_stats(scores.table, answers)
    if scores.is_confidence and len(held_out) < len(answers):
        score = replace(column_stats(scores.table, held_out)[0], rows=len(held_out))
    return replace(stats, outputs=(score, *others), output_rows=len(answers))
