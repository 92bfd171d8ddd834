"""Scoring a file, a chunk at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from batchproof.columns.answers import TRUNCATED
from batchproof.columns.arrow import ArrowCells
from batchproof.columns.names import match_names
from batchproof.columns.texts import Tokens
from batchproof.errors import BatchproofError, InputError
from batchproof.scoring.explainer import Explainer
from batchproof.scoring.flat import answer_columns, reason_columns
from batchproof.scoring.scorer import Scorer
from batchproof.tables.inputs import read_inputs
from batchproof.tables.writers import Columns, write_table
from batchproof.tensors import Tensors, count_rows

T = TypeVar("T")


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
    out_of_range: Counter[str] = field(default_factory=Counter)
    notices: list[str] = field(default_factory=list)


def score_file(
    scorer: Scorer,
    data: Path,
    out: Path | None,
    extras: Extras,
    progress: Callable[[int], object],
    *,
    encoding: str | None = None,
) -> Tally:
    """Write one answer for each row of `data`, in order."""
    if out is not None and out.exists() and data.exists() and out.samefile(data):
        raise BatchproofError(f"Writing to {out} would replace the data. Choose another --out.")
    if out is not None and data.is_dir() and out.resolve().is_relative_to(data.resolve()):
        raise BatchproofError(f"Writing to {out} would add to the data. Choose another --out.")
    tally, keep, bundle = Tally(), extras.keep, scorer.bundle
    explainer = Explainer(scorer) if extras.reasons else None
    stamp = {"model_version": bundle.version, "model_hash": bundle.model_hash}

    def answer(inputs: Tensors) -> Columns:
        columns = answer_columns(scorer.manifest, scorer.run(inputs))
        rows = count_rows(inputs)
        if scorer.manifest.tokenizer:
            cut = inputs.truncated if isinstance(inputs, Tokens) else ()
            columns[TRUNCATED] = np.isin(np.arange(rows), list(cut))
            tally.truncated += len(cut)
        added = reason_columns(explainer.explain(inputs), extras.reasons) if explainer else {}
        if extras.stamp:
            added |= {name: ArrowCells(pa.repeat(value, rows)) for name, value in stamp.items()}
        if clash := added.keys() & columns.keys():
            raise BatchproofError(f"Cannot add {clash.pop()!r}: an output has that name.")
        tally.rows += rows
        tally.unseen.update(name for _, name in scorer.rules.unseen(inputs))
        tally.out_of_range.update(name for _, name in scorer.rules.out_of_range(inputs))
        progress(rows)
        return columns | added

    def scored() -> Iterator[Columns]:
        for chunk, inputs in _ahead(read_inputs(data, scorer.codec, keep, encoding=encoding)):
            try:
                columns = answer(scorer.check(inputs))
            except InputError as error:
                raise chunk.locate(error) from None
            kept = {name: chunk.columns[name] for name in match_names(keep, chunk.columns)}
            if clash := kept.keys() & columns.keys():
                raise BatchproofError(f"Cannot keep {clash.pop()!r}: the answers use that name.")
            tally.notices = chunk.notices
            yield kept | columns

    about = {"model_name": bundle.name, **stamp}
    write_table(scored(), out, {f"batchproof.{key}": value for key, value in about.items()})
    return tally


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """Make each item while the one before is in use. Arrow and onnxruntime release the GIL."""
    with ThreadPoolExecutor(1, "reader") as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
