"""`report.html`: one file, with no script and no outside asset."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from batchproof.bundle.manifest import PROMISES, Table
from batchproof.bundle.stats import Score
from batchproof.bundle.summary import origin_lines
from batchproof.compiler.stages import Compiled
from batchproof_training.data.guesses import Reading
from batchproof_training.evaluation.bootstrap import metric_intervals
from batchproof_training.evaluation.figures import figure, percent
from batchproof_training.evaluation.outcomes import Outcomes
from batchproof_training.evaluation.per_class import by_class, by_cutoff, calibration, confusion
from batchproof_training.fit.loop import Epoch, Fitted
from batchproof_training.report.charts import Axis, Chart, chart

_MOST_CLASSES = 20  # in the confusion matrix
_MOST_POINTS = 1000
_FEWEST_TO_RESAMPLE = 30

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters |= {"figure": figure, "percent": percent, "commas": "{:,}".format}


@dataclass(frozen=True)
class Part:
    """Rows that the model was scored on, and its outputs for them."""

    name: str
    outcomes: Outcomes
    fair: bool = True  # whether none of them was trained on


def judged_part(parts: list[Part]) -> int:
    """The verdict and the details are those of the last part that was not trained on."""
    return max(index for index, part in enumerate(parts) if part.fair)


def render_report(
    compiled: Compiled,
    fitted: Fitted,
    readings: list[Reading],
    notices: list[str],
    parts: list[Part],
    *,
    name: str,
    version: str | int,
) -> str:
    """`parts` go with the bundle's scores."""
    table, stats = compiled.table, compiled.stats
    assert table
    judged = judged_part(parts)
    outcomes, score = parts[judged].outcomes, stats.scores[judged]
    return _TEMPLATES.get_template("report.html").render(
        name=name,
        version=version,
        compiled=compiled,
        table=table,
        stats=stats,
        verdict=stats.verdict,
        judged=score,
        unfair=[part.name for part in parts if not part.fair],
        intervals=_intervals(score, outcomes),
        weighted=outcomes.weighted,
        grouped=outcomes.grouped,
        promise=PROMISES[compiled.lowered.arithmetic],
        origin=origin_lines(stats),
        fitted=fitted,
        readings=readings,
        notices=[*notices, *compiled.notes],
        curves=_curves(fitted.history),
        **(_of_classes(outcomes, table) if table.classes else _of_values(outcomes)),
    )


def _intervals(score: Score, outcomes: Outcomes) -> dict[str, tuple[float, float]]:
    """By the score's fields. Resampling says nothing of a few rows, or of a perfect score."""
    if outcomes.effective_rows(np.ones(score.rows, bool)) < _FEWEST_TO_RESAMPLE:
        return {}
    found = metric_intervals(outcomes)
    return {
        "value" if name == score.metric else name: (low, high)
        for name, (low, high) in found.items()
        if high - low > 1e-9 * high
    }


def _curves(history: list[Epoch]) -> Chart:
    numbers = [epoch.number for epoch in history]
    return chart(
        numbers,
        {
            "training": [epoch.training_loss for epoch in history],
            "validation": [epoch.validation_loss for epoch in history],
        },
        Axis.covering(numbers, whole=True),
    )


def _of_classes(outcomes: Outcomes, table: Table) -> dict[str, Any]:
    findings = by_class(outcomes, len(table.classes))
    shown = np.sort(np.argsort([-f.actual for f in findings], kind="stable")[:_MOST_CLASSES])
    bands = calibration(outcomes)
    stated, observed = [100 * b.stated for b in bands], [100 * b.observed.value for b in bands]
    lows, highs = [100 * b.observed.low for b in bands], [100 * b.observed.high for b in bands]
    both = Axis.covering([0, 1, *stated, *highs])
    in_use = outcomes.threshold or 0.5
    return {
        "findings": findings,
        "labels": [table.classes[index] for index in shown],
        "confusion": confusion(outcomes, shown).tolist(),
        "bands": bands,
        "calibration": chart(stated, {"validation": observed}, both, both),
        "whiskers": chart(stated, {"low": lows, "high": highs}, both, both).series,
        "positive": outcomes.positive_name,
        "cutoffs": {} if outcomes.positive is None else by_cutoff(outcomes, in_use),
        "in_use": in_use,
    }


def _of_values(outcomes: Outcomes) -> dict[str, Any]:
    step = math.ceil(len(outcomes.actual) / _MOST_POINTS)
    predicted, actual = outcomes.predicted[::step], outcomes.actual[::step]
    return {"residuals": chart(predicted.tolist(), {"validation": (actual - predicted).tolist()})}
