"""Answers with their reasons: how far each column moved the score from the reference's."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from batchproof.bundle import folder
from batchproof.bundle.basis import Basis
from batchproof.bundle.manifest import Label, Prediction, TensorSpec
from batchproof.errors import BatchproofError, InputError, brief
from batchproof.explain import shapley
from batchproof.explain.additive import Additive
from batchproof.explain.estimate import Estimated
from batchproof.explain.main_reasons import Reason, above_rounding, all_slight, main_reasons
from batchproof.explain.mixtures import Mixtures, Planned, mix
from batchproof.explain.reference import basis_from_stats
from batchproof.explain.shapley import Attribution
from batchproof.schema import Schema, SequenceInput, TableInput
from batchproof.schema.answers import Answer, class_index, class_output, predicted_classes
from batchproof.scorer import Scorer
from batchproof.tensors import Array, Tensors, count_rows, take

REASONS = "reasons"
EXPLAINED = "explained"
SUMMARY = "reasons_summary"

_EVERY_ORDER = "Shapley values over every order of the columns"
# Rows that are explained together. An estimate holds up to a megabyte for each.
_ROWS_AT_ONCE, _ESTIMATES_AT_ONCE = 256, 32


class Explainer:
    """Creating one raises, with the remedy, for a model that cannot give reasons."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, manifest = scorer, scorer.manifest
        self._schema = named_table(scorer.schema)
        self._output = score_output(manifest.outputs, manifest.prediction)
        self._class_output = class_output(scorer.output)
        self._is_probability = (
            self._class_output is not None and self._class_output.prefix == "probability"
        )
        self.basis = basis = _basis(scorer, self._schema)
        (self._typical,) = self._schema.decode(basis.typical)
        # Bundles of formats 1 and 2 keep the reasons that they gave, and their keys too.
        self._before_format_3 = manifest.format < 3
        try:
            outputs = scorer.run(scorer.schema.check(basis.reference))
        except InputError as error:
            raise BatchproofError(
                f"This model cannot give reasons, since it refuses its reference: {basis.about}. "
                f"{error.problem} Export it with other rows as --reference DATA."
            ) from None
        self._scale = basis.terms.scale if basis.terms else "output"
        # Rounding grows with a score's size. On the other scales, 1 is a change by a factor of e.
        self._score_size = 1.0
        if self._scale == "output":
            self._score_size = float(np.abs(outputs[self._output.name]).max())
        self._reference_spread = float(outputs[self._output.name].std(axis=0).max())
        self.estimates = not basis.terms and self._schema.width > shapley.MOST_ENUMERATED
        self.states_errors = self.estimates and not self._before_format_3
        self.method, self._method = self._choose_method()
        self.made_up_rows = self._method.made_up_rows  # for each row, before any doubling

    def explain(self, inputs: Tensors, explain_class: Label | None = None) -> list[Answer]:
        """For checked rows. The class to explain is the one given, or else the one that training
        was told is positive, or else each row's predicted one.
        """
        return list(self.each(inputs, explain_class))

    def each(self, inputs: Tensors, explain_class: Label | None) -> Iterator[Answer]:
        """The same answers, as they are worked out."""
        chosen = self.entry_of(explain_class)
        total = count_rows(inputs)
        if not total:
            return
        outputs = self._scorer.run(inputs)
        answers = self._scorer.answers(inputs, outputs)
        entries = self._predicted(outputs) if chosen is None else np.full(total, chosen)
        step = _ESTIMATES_AT_ONCE if self.estimates else _ROWS_AT_ONCE
        for start in range(0, total, step):
            part = slice(start, start + step)
            try:
                found = self._method.attribute(take(inputs, part), entries[part])
            except InputError as error:
                raise error.shifted(start) from None
            rows = self._schema.decode(take(inputs, part))
            for answer, row, entry, attribution in zip(
                answers[part], rows, entries[part].tolist(), found, strict=True
            ):
                answer[REASONS] = self._reasons(row, attribution)
                answer[EXPLAINED] = self._explained(entry, attribution)
                yield answer

    def entry_of(self, explain_class: Label | None) -> int | None:
        """The index in the output to explain, or None for each row's predicted class.

        If an output has several values and no classes, its indices stand for classes.
        """
        if explain_class is None:
            return self._schema.table.positive
        if self._output.size == 1:
            raise InputError(f"There is no class {brief(explain_class)}: the model gives a value.")
        classes = self._class_output.classes if self._class_output else range(self._output.size)
        return class_index(classes, explain_class)

    def real_reasons(self, answer: Answer) -> list[Reason]:
        """An explained answer's reasons, without those that are 0 or only rounding."""
        about = answer[EXPLAINED]
        size = max(self._score_size, abs(about["at_row"]), abs(about["at_reference"]))
        return above_rounding(answer[REASONS], size)

    def summarize(
        self, inputs: Tensors, answers: list[Answer], explain_class: Label | None
    ) -> None:
        """Add what can truly be said of each explained answer in a sentence."""
        chosen = self.entry_of(explain_class)
        if not answers:
            return
        predicted = self._predicted(self._scorer.run(inputs)).tolist()
        for row, answer in enumerate(answers):
            entry = predicted[row] if chosen is None else chosen
            answer[SUMMARY] = self._summary(take(inputs, [row]), entry, answer)

    def _summary(self, row: Tensors, entry: int, answer: Answer) -> dict[str, Any]:
        def agreement(reason: Reason) -> float:
            """Positive if the value moves the output the way that its contribution says."""
            change = self._change_from_typical(row, entry, reason["column"])
            return float(change * reason["contribution"])

        def credible(reason: Reason) -> bool:
            """A column can raise a class's margin, and another's so much more that it loses."""
            contradicted = self._scale == "margin" and agreement(reason) < 0
            return not contradicted

        def comparable(reason: Reason) -> bool:
            """Against several rows, a value can count one way, and against the typical another."""
            differs = reason["value"] != reason["reference"]
            return differs and (count_rows(self.basis.reference) == 1 or agreement(reason) > 0)

        real = self.real_reasons(answer)
        if all_slight(real, self._noticeable_change(answer[EXPLAINED])):
            real = []
        main = main_reasons(real, of_class=self._class_output is not None, credible=credible)
        return {
            "class": self._class_output.classes[entry] if self._class_output else None,
            "estimate": answer[EXPLAINED].get("estimate", self.estimates),
            "counted": [reason["column"] for reason in real],
            "main": [reason["column"] for reason in main],
            "comparable": [reason["column"] for reason in main if comparable(reason)],
        }

    def _noticeable_change(self, explained: Answer) -> float:
        """A change of score that anyone would notice: 1 in log-odds, or a value's usual spread."""
        if self._scale != "output":
            return 1.0
        if self._is_probability:
            return float(max(p * (1 - p) for p in (explained["at_row"], explained["at_reference"])))
        return self._usual_spread

    @cached_property
    def _usual_spread(self) -> float:
        recorded = self._scorer.bundle.stats().outputs
        return recorded[0].std if recorded else self._reference_spread

    def _change_from_typical(self, row: Tensors, entry: int, column: str) -> float:
        """How far the model's output lies above what it gives with the typical value there."""
        kept = np.ones((2, self._schema.width), bool)
        kept[1, self._schema.names.index(column)] = False
        try:
            outputs = self._scorer.run(mix(self._schema, row, self.basis.typical, kept))
        except InputError:  # The model refuses such a row, so nothing is known.
            return math.nan
        own, typical = outputs[self._output.name].reshape(2, -1)[:, entry].tolist()
        return float(own - typical)

    def _choose_method(self) -> tuple[str, Additive | Planned | Estimated]:
        basis, width = self.basis, self._schema.width
        if terms := basis.terms:
            source = "trees" if terms.trees else "coefficients"
            return f"Shapley values from the {source}", Additive(terms, basis.reference, width)
        mixtures = Mixtures(self._scorer, self._schema, self._output, basis.reference)
        if not self.estimates:
            return _EVERY_ORDER, Planned(mixtures, shapley.every_order(width))
        if self._before_format_3:
            pairs = shapley.FIRST_PAIRS
            fixed = Planned(mixtures, shapley.paired_orders(shapley.orders(width, range(pairs))))
            return f"Shapley values over {2 * pairs} fixed orders of the columns", fixed
        estimated = Estimated(mixtures, self._weigh, probabilities=self._is_probability)
        return "Shapley values estimated from some orders of the columns", estimated

    def _predicted(self, outputs: Tensors) -> Array:
        """Which entry of the output each row's score is: its class's, or else the largest."""
        scores = outputs[self._output.name].reshape(-1, self._output.size)
        return predicted_classes(
            scores, self._class_output.threshold if self._class_output else None
        )

    def _weigh(self, contributions: Array) -> Array:
        """What speaks most for the class comes first. For a value, what moves it most."""
        return np.abs(contributions) if self._output.size == 1 else contributions

    def _reasons(self, row: dict[str, Any], found: Attribution) -> list[dict[str, Any]]:
        reasons = [
            {
                "column": name,
                "value": value,
                "reference": self._typical[name],
                "contribution": effect,
            }
            for (name, value), effect in zip(row.items(), found.contributions.tolist(), strict=True)
        ]
        if found.errors is not None:
            for reason, error in zip(reasons, found.errors.tolist(), strict=True):
                reason["error"] = error
        ranked = np.argsort(-self._weigh(found.contributions), kind="stable")
        return [reasons[index] for index in ranked.tolist()]

    def _explained(self, entry: int, found: Attribution) -> dict[str, Any]:
        about: dict[str, Any] = {
            "score": self._score_name(entry),
            "at_row": found.at_row,
            "at_reference": found.at_reference,
            "reference": self.basis.about,
            "method": self.method,
        }
        if self._before_format_3:
            return about
        if self._class_output:
            about["class"] = self._class_output.classes[entry]
        about["estimate"] = found.errors is not None
        if about["estimate"]:
            about |= {"orders": found.orders, "settled": found.settled}
        elif self.estimates:
            about["method"] = _EVERY_ORDER
        return about

    def _score_name(self, entry: int) -> str:
        scale = self._scale
        if self._class_output:
            kind = self._class_output.prefix if scale == "output" else scale
            return f"{kind} of {self._class_output.classes[entry]}"
        name = self._output.name
        if self._output.size > 1:
            name += f"[{entry}]"
        return name if scale == "output" else f"{scale} of {name}"


def named_table(schema: Schema) -> TableInput:
    if isinstance(schema, SequenceInput):
        raise BatchproofError(
            "Reasons are given by column, and this model takes texts or rows of an open length."
        )
    if not (isinstance(schema, TableInput) and schema.names):
        raise BatchproofError(
            "This model cannot give reasons, since it has no column names. Export it again with "
            "--calibrate DATA, and with --columns a,b,c if that file's header does not name them."
        )
    return schema


def score_output(outputs: Sequence[TensorSpec], prediction: Prediction | None) -> TensorSpec:
    for spec in outputs:
        if spec.name in (REASONS, EXPLAINED):
            raise BatchproofError(
                f"This model cannot give reasons, since they would replace its output "
                f"{spec.name!r}. Rename that output, and export the model again."
            )
    for spec in outputs:
        chosen = prediction is None or prediction.output == spec.name
        if chosen and np.dtype(spec.dtype).kind == "f" and spec.size:
            return spec
    raise BatchproofError(
        "This model cannot give reasons, since it has no output of floats to explain. Convert it "
        "with its probabilities or scores as an output, and export that."
    )


def _basis(scorer: Scorer, schema: TableInput) -> Basis:
    if folder.REASONS in scorer.manifest.files:
        return Basis.from_bytes(scorer.bundle.read(folder.REASONS))
    stats = scorer.bundle.stats().columns
    if [seen.name for seen in stats] != schema.names:
        raise BatchproofError(
            "This model cannot give reasons, since it has no statistics to take a reference row "
            "from. Export it again with --reference DATA, or with more rows as --calibrate DATA."
        )
    return basis_from_stats(schema, stats)
