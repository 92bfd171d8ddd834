"""What export prepares for reasons: the reference rows, and the terms that make them exact."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchproof.bundle.basis import Basis, Terms
from batchproof.bundle.folder import sha256
from batchproof.bundle.manifest import TensorSpec
from batchproof.bundle.stats import Input
from batchproof.compiler.analysis.additive_terms import find_terms
from batchproof.compiler.origin import file_input
from batchproof.compiler.stages import Compiled
from batchproof.errors import BatchproofError, InputError
from batchproof.explain.additive import Additive
from batchproof.explain.explainer import Explainer, named_table, score_output
from batchproof.explain.reference import typical_row
from batchproof.schema import Schema, TableInput
from batchproof.scorer import Scorer
from batchproof.tables.inputs import read_inputs
from batchproof.tensors import Array, Tensors, count_rows, join, take

# A reason's cost grows with the reference rows. SHAP takes as many by default.
MOST_REFERENCE_ROWS = 100


@dataclass(frozen=True)
class Reference:
    rows: Tensors
    source: Input
    notes: list[str]


def read_reference(data: Any, schema: Schema) -> Reference:
    """`data` is a path, or whatever `Model.predict` takes."""
    table = named_table(schema)
    if isinstance(data, Path):
        total = sum(count_rows(inputs) for _, inputs in read_inputs(data, table))
        source, rows = file_input("reference", data, total), _from_file(data, table, _spread(total))
    else:
        try:
            rows = table.encode(data)
        except InputError as error:
            raise BatchproofError(f"Cannot read the reference rows. {error}") from None
        total, digest = count_rows(rows), sha256(b"".join(x.tobytes() for x in rows.values()))
        source, rows = Input("reference", None, digest, total), take(rows, _spread(total))
    notes = [
        f"Warning: the reference has a category in {name!r} that the model does not know."
        for name in dict.fromkeys(name for _, name in table.columns.unseen(rows))
    ]
    if total > MOST_REFERENCE_ROWS:
        notes.append(f"The reference is {count_rows(rows)} of the {total:,} rows, evenly spaced.")
    return Reference(rows, source, notes)


def _spread(total: int) -> Array:
    if not total:
        raise BatchproofError("There are no rows to take as the reference.")
    kept = min(total, MOST_REFERENCE_ROWS)
    return np.arange(kept) * total // kept


def _from_file(data: Path, schema: TableInput, wanted: Array) -> Tensors:
    parts = []
    for chunk, inputs in read_inputs(data, schema):
        here = np.isin(chunk.start + np.arange(count_rows(inputs)), wanted)
        try:
            parts.append(take(schema.check(inputs), here))
        except InputError as error:
            raise chunk.locate(error) from None
    return join(parts)


def find_basis(compiled: Compiled, schema: Schema, reference: Reference | None) -> Basis | None:
    """None if the model gives no reasons, or takes its reference from training's statistics."""
    try:
        table = named_table(schema)
        output = score_output(compiled.traced.outputs, compiled.prediction)
    except BatchproofError:
        if reference:
            raise
        return None
    if reference:
        rows, count = reference.rows, count_rows(reference.rows)
        about = f"the mean over {count} given rows" if count > 1 else "the given row"
    elif table.table.imported and compiled.traced.rows.real and compiled.stats.columns:
        # Calibration rows too few for statistics would show through their typical row too.
        rows = typical_row(table, compiled.traced.source.options.rows or {})
        about = "each column at its typical value in calibration"
    else:
        return None
    terms = _terms(compiled, output, table.width) if table.table.imported else None
    return Basis(about, rows, typical_row(table, rows), terms)


def describe_reasons(scorer: Scorer, *, asked: bool) -> str:
    """A model that refuses its reference still predicts, so that only stops one who `asked`."""
    try:
        explainer = Explainer(scorer)
    except BatchproofError as error:
        if asked:
            raise
        return str(error)
    return f"Reasons: {explainer.method}. Their reference is {explainer.basis.about}."


def _terms(compiled: Compiled, output: TensorSpec, width: int) -> Terms | None:
    """The model's terms, if it has any and they give its answers."""
    traced, rows = compiled.traced, compiled.traced.rows.sample
    if not (terms := find_terms(traced.graph, output, rows)):
        return None
    with np.errstate(all="ignore"):
        ours = Additive(terms, take(rows, [0]), width).scores(rows)
        if terms.scale == "log-odds":
            ours = 1 / (1 + np.exp(-ours))
        elif terms.scale == "margin":
            ours = np.exp(ours - np.logaddexp.reduce(ours, axis=1, keepdims=True))
        elif terms.scale == "log":
            ours = np.exp(ours)
    truth = compiled.answers[output.name].reshape(ours.shape)
    return terms if np.allclose(ours, truth, 1e-4, 1e-5 * np.abs(truth).max()) else None
