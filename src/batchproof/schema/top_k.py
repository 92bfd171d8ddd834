"""A classifier's answers with only the best few classes, best first."""

import numpy as np

from batchproof.errors import InputError, brief
from batchproof.schema.answers import (
    Answer,
    AnswerColumns,
    ClassOutput,
    Coded,
    Output,
    class_output,
    predicted_classes,
)
from batchproof.tensors import Tensors


class TopK:
    """Classes that tie keep the model's order."""

    def __init__(self, output: Output, count: int) -> None:
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"top_k is a whole number from 1, not {brief(count)}.")
        if (classes := class_output(output)) is None:
            raise InputError(
                "top_k keeps the best classes, and this model has none. If it is a classifier, "
                "export it with --classes."
            )
        self._classes: ClassOutput = classes
        self._count = min(int(count), len(classes.classes))

    def answers(self, whole: list[Answer]) -> list[Answer]:
        key, kept = self._classes.key, []
        for answer in whole:
            scores = answer[key]
            best = sorted(scores, key=scores.get, reverse=True)[: self._count]
            kept.append(answer | {key: {name: scores[name] for name in best}})
        return kept

    def columns(self, outputs: Tensors) -> AnswerColumns:
        """The prediction, and for each rank a class and its score."""
        classes, scores = self._classes, outputs[self._classes.output]
        chosen = predicted_classes(scores, classes.threshold)
        columns: AnswerColumns = {"prediction": Coded(chosen, classes.classes)}
        ranked = np.argsort(-scores, axis=1, kind="stable")[:, : self._count]
        for rank, indices in enumerate(ranked.T, 1):
            columns[f"top_{rank}"] = Coded(indices, classes.classes)
            columns[f"top_{rank}_{classes.prefix}"] = scores[np.arange(len(scores)), indices]
        return columns
