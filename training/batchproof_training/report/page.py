"""`report.html`: one file, with no script and no outside asset."""

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from batchproof.bundle.manifest import PROMISES
from batchproof.bundle.summary import origin_lines
from batchproof.tensors import Array
from batchproof_training.data.columns import Reading
from batchproof_training.export.draft import Draft
from batchproof_training.fit.loop import Fitted
from batchproof_training.report.charts import chart

_MOST_CLASSES = 20
_MOST_POINTS = 1000


def render_report(
    draft: Draft,
    fitted: Fitted,
    readings: list[Reading],
    notices: list[str],
    predicted: Array,
    actual: Array,
) -> str:
    """`predicted` and `actual` are those of the validation rows."""
    assert draft.table
    classes, history = draft.table.classes, fitted.history
    curves = chart(
        [epoch.number for epoch in history],
        {
            "training": [epoch.training_loss for epoch in history],
            "validation": [epoch.validation_loss for epoch in history],
        },
    )
    confusion = residuals = None
    if classes:
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (actual.astype(int), predicted), 1)
        shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:_MOST_CLASSES])
        confusion = [(classes[i], counts[i, shown].tolist(), int(counts[i].sum())) for i in shown]
    else:
        some = slice(None, None, -(-len(actual) // _MOST_POINTS))
        residuals = chart(
            predicted[some].tolist(), {"validation": (actual - predicted)[some].tolist()}
        )

    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["figure"] = lambda value: f"{value:.4g}"
    return environment.get_template("report.html").render(
        draft=draft,
        table=draft.table,
        stats=draft.stats,
        promise=PROMISES[draft.arithmetic],
        origin=origin_lines(draft.stats),
        fitted=fitted,
        readings=readings,
        notices=[*notices, *draft.notes],
        curves=curves,
        confusion=confusion,
        residuals=residuals,
    )
