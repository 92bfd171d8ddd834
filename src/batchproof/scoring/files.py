"""Scoring a file, a chunk at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchproof.columns.answers import PROBABILITIES
from batchproof.columns.names import match_names
from batchproof.errors import BatchproofError, InputError
from batchproof.scoring.scorer import Scorer
from batchproof.tables.inputs import read_inputs
from batchproof.tables.writers import Columns, write_table


@dataclass
class Tally:
    rows: int = 0
    unseen: Counter[str] = field(default_factory=Counter)
    notices: list[str] = field(default_factory=list)


def score_file(
    scorer: Scorer,
    data: Path,
    out: Path | None,
    keep: Sequence[str],
    progress: Callable[[int], object],
) -> Tally:
    """Write one answer for each row of `data`, in order, after the columns in `keep`."""
    if out is not None and out.exists() and data.exists() and out.samefile(data):
        raise BatchproofError(f"Writing to {out} would replace the data. Choose another --out.")
    tally = Tally()

    def scored() -> Iterator[Columns]:
        for chunk, inputs in read_inputs(data, scorer.codec, keep):
            try:
                answers = scorer.answers(inputs, scorer.run(scorer.check(inputs)))
            except InputError as error:
                raise chunk.locate(error) from None
            columns = _answer_columns(answers, trained=not scorer.codec.imported)
            kept = {name: chunk.columns[name] for name in match_names(keep, chunk.columns)}
            if clash := kept.keys() & columns.keys():
                raise BatchproofError(f"Cannot keep {clash.pop()!r}: the answers use that name.")
            tally.rows += len(answers)
            tally.unseen.update(name for answer in answers for name in answer.get("unseen", ()))
            tally.notices = chunk.notices
            progress(len(answers))
            yield {
                n: c.tolist() if isinstance(c, np.ndarray) else list(c) for n, c in kept.items()
            } | columns

    write_table(scored(), out)
    return tally


def _answer_columns(answers: list[dict[str, Any]], *, trained: bool) -> Columns:
    """Flatten answers to a column for each value."""
    if trained:
        return {"prediction": [answer["prediction"] for answer in answers]} | {
            f"probability_{label}": [answer[PROBABILITIES][label] for answer in answers]
            for label in answers[0].get(PROBABILITIES, ())
        }
    columns: Columns = {}
    for position, name in enumerate(name for name in answers[0] if name != "unseen"):
        if position == 1 and answers[0][name] is answers[0]["prediction"]:
            continue  # the first output, which `prediction` already holds
        values = np.array([answer[name] for answer in answers]).reshape(len(answers), -1).T.tolist()
        columns |= {f"{name}_{i}" if len(values) > 1 else name: v for i, v in enumerate(values)}
    return columns
