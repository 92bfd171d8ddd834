"""Scoring a file, a chunk at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchproof.bundle.manifest import Manifest
from batchproof.columns.answers import PROBABILITIES, TRUNCATED
from batchproof.columns.names import match_names
from batchproof.errors import BatchproofError, InputError
from batchproof.scoring.explainer import EXPLAINED, REASONS, Explainer
from batchproof.scoring.scorer import Scorer
from batchproof.tables.inputs import read_inputs
from batchproof.tables.writers import Columns, write_table


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a scored file holds beside the answers."""

    keep: Sequence[str] = ()  # columns of the data, which come first
    reasons: int = 0  # for each row
    stamp: bool = False  # whether the model's version and hash are columns


@dataclass
class Tally:
    rows: int = 0
    truncated: int = 0
    unseen: Counter[str] = field(default_factory=Counter)
    notices: list[str] = field(default_factory=list)


def score_file(
    scorer: Scorer,
    data: Path,
    out: Path | None,
    extras: Extras,
    progress: Callable[[int], object],
) -> Tally:
    """Write one answer for each row of `data`, in order."""
    if out is not None and out.exists() and data.exists() and out.samefile(data):
        raise BatchproofError(f"Writing to {out} would replace the data. Choose another --out.")
    tally, keep, bundle = Tally(), extras.keep, scorer.bundle
    explainer = Explainer(scorer) if extras.reasons else None
    stamp = {"model_version": bundle.version, "model_hash": bundle.model_hash}

    def scored() -> Iterator[Columns]:
        for chunk, inputs in read_inputs(data, scorer.codec, keep):
            try:
                scorer.check(inputs)
                if explainer:
                    answers = explainer.explain(inputs)
                else:
                    answers = scorer.answers(inputs, scorer.run(inputs))
            except InputError as error:
                raise chunk.locate(error) from None
            columns = _answer_columns(answers, scorer.manifest)
            added = _reason_columns(answers, extras.reasons) if explainer else {}
            if extras.stamp:
                added |= {name: [value] * len(answers) for name, value in stamp.items()}
            if clash := added.keys() & columns.keys():
                raise BatchproofError(f"Cannot add {clash.pop()!r}: an output has that name.")
            columns |= added
            kept = {name: chunk.columns[name] for name in match_names(keep, chunk.columns)}
            if clash := kept.keys() & columns.keys():
                raise BatchproofError(f"Cannot keep {clash.pop()!r}: the answers use that name.")
            tally.rows += len(answers)
            tally.truncated += sum(TRUNCATED in answer for answer in answers)
            tally.unseen.update(name for answer in answers for name in answer.get("unseen", ()))
            tally.notices = chunk.notices
            progress(len(answers))
            yield {
                n: c.tolist() if isinstance(c, np.ndarray) else list(c) for n, c in kept.items()
            } | columns

    about = {"model_name": bundle.name, **stamp}
    write_table(scored(), out, {f"batchproof.{key}": value for key, value in about.items()})
    return tally


def _answer_columns(answers: list[dict[str, Any]], manifest: Manifest) -> Columns:
    """Flatten answers to a column for each value. An output of open length stays one, of lists."""
    if manifest.table and not manifest.table.imported:
        return {"prediction": [answer["prediction"] for answer in answers]} | {
            f"probability_{label}": [answer[PROBABILITIES][label] for answer in answers]
            for label in answers[0].get(PROBABILITIES, ())
        }
    columns: Columns = {}
    for spec in manifest.outputs:
        name = spec.name if columns else "prediction"
        cells = [answer[name] for answer in answers]
        values = [cells] if spec.is_open else np.reshape(cells, (len(cells), -1)).T.tolist()
        columns |= {f"{name}_{i}" if len(values) > 1 else name: v for i, v in enumerate(values)}
    if manifest.tokenizer:
        columns[TRUNCATED] = [TRUNCATED in answer for answer in answers]
    return columns


def _reason_columns(answers: list[dict[str, Any]], most: int) -> Columns:
    """Values are written as text, since one rank holds numbers and categories alike."""
    columns: Columns = {
        f"{EXPLAINED}_{key}": [answer[EXPLAINED][key] for answer in answers]
        for key in ("score", "at_row", "at_reference")
    }
    ranks = zip(*(answer[REASONS][:most] for answer in answers), strict=True)
    for rank, reasons in enumerate(ranks, 1):
        columns[f"reason_{rank}"] = [reason["column"] for reason in reasons]
        for key in ("value", "reference"):
            cells = (reason[key] for reason in reasons)
            columns[f"reason_{rank}_{key}"] = [None if c is None else str(c) for c in cells]
        columns[f"reason_{rank}_contribution"] = [reason["contribution"] for reason in reasons]
    return columns
