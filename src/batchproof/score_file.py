"""Scoring a file, a chunk at a time. Its answers are a table, with a column for each value."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from batchproof.errors import BatchproofError, InputError
from batchproof.explain.explainer import EXPLAINED, REASONS, Explainer
from batchproof.schema import ImageInput, TableInput, TextInput
from batchproof.schema.answers import TRUNCATED, Answer, Coded
from batchproof.schema.names import match_names
from batchproof.schema.text_input import Tokens
from batchproof.schema.top_k import TopK
from batchproof.schema.values import Cells
from batchproof.scorer import Scorer
from batchproof.tables.arrow import ArrowCells
from batchproof.tables.images import FILE
from batchproof.tables.inputs import read_inputs
from batchproof.tables.readers import check_encoding_is_used
from batchproof.tables.writers import CellsByName, write_table
from batchproof.tensors import Array, Tensors, count_rows

T = TypeVar("T")

# In place of a column that moved the score by nothing, or only by rounding.
_NO_REASON = {"column": None, "value": None, "reference": None, "contribution": 0.0}


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a scored file holds beside the answers."""

    keep: Sequence[str] = ()  # columns of the data, which come first
    top_k: int | None = None  # how many of the best classes stand in for them all
    reasons: int = 0  # for each row
    explain_class: str | None = None
    stamp: bool = False  # whether the model's version and hash are columns


@dataclass
class FileCounts:
    rows: int = 0
    truncated: int = 0
    unpaired: int = 0
    unsettled: int = 0  # rows with an estimated reason that may be out of place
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
    prompt_name: str | None = None,
) -> FileCounts:
    """Write one answer for each row of `data`, in order."""
    if out is not None and out.exists() and data.exists() and out.samefile(data):
        raise BatchproofError(f"Writing to {out} would replace the data. Choose another --out.")
    images = isinstance(scorer.schema, ImageInput)
    if images and (extras.keep or encoding):
        raise BatchproofError("--keep and --encoding are for a table, and the model takes images.")
    if out and not images and data.is_dir() and out.resolve().is_relative_to(data.resolve()):
        raise BatchproofError(f"Writing to {out} would add to the data. Choose another --out.")
    check_encoding_is_used(encoding, data)
    tally, keep, bundle = FileCounts(), [FILE] if images else extras.keep, scorer.bundle
    schema = scorer.schema.prompted(prompt_name)
    output = scorer.output if extras.top_k is None else TopK(scorer.output, extras.top_k)
    explainer = Explainer(scorer) if extras.reasons else None
    if explainer:
        explainer.entry_of(extras.explain_class)  # An unknown class is no fault of the data's.
    stamp = {"model_version": bundle.version, "model_hash": bundle.model_hash}

    def reasons(explainer: Explainer, inputs: Tensors) -> CellsByName:
        answers, shown = list[Answer](), extras.reasons
        for answer in explainer.each(inputs, extras.explain_class):
            real = {reason["column"] for reason in explainer.real_reasons(answer)}
            answer[REASONS] = [r if r["column"] in real else _NO_REASON for r in answer[REASONS]]
            answers.append(answer)
            progress(1)
        columns = reason_columns(answers, shown, errors=explainer.states_errors)
        if explainer.estimates:
            settled = columns.get(f"{EXPLAINED}_settled", [0] * len(answers))
            tally.unsettled += int((np.array(settled) < min(shown, schema.width)).sum())
        return columns

    def answer(inputs: Tensors) -> CellsByName:
        columns = {name: _as_cells(x) for name, x in output.columns(scorer.run(inputs)).items()}
        rows = count_rows(inputs)
        if isinstance(schema, TextInput):
            cut = inputs.truncated if isinstance(inputs, Tokens) else ()
            columns[TRUNCATED] = np.isin(np.arange(rows), list(cut))
            tally.truncated += len(cut)
            tally.unpaired += len(inputs.unpaired) if isinstance(inputs, Tokens) else 0
        added = reasons(explainer, inputs) if explainer else {}
        if extras.stamp:
            added |= {name: ArrowCells(pa.repeat(value, rows)) for name, value in stamp.items()}
        if clash := added.keys() & columns.keys():
            raise BatchproofError(f"Cannot add {clash.pop()!r}: an output has that name.")
        tally.rows += rows
        if isinstance(schema, TableInput):
            tally.unseen.update(name for _, name in schema.columns.unseen(inputs))
            tally.out_of_range.update(name for _, name in schema.columns.out_of_range(inputs))
        progress(0 if explainer else rows)
        return columns | added

    def scored() -> Iterator[CellsByName]:
        for chunk, inputs in _ahead(read_inputs(data, schema, keep, encoding=encoding)):
            try:
                columns = answer(scorer.schema.check(inputs))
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


def reason_columns(answers: list[Answer], most: int, *, errors: bool) -> CellsByName:
    """Values are written as text, since one rank holds numbers and categories alike."""
    columns: CellsByName = {
        f"{EXPLAINED}_{key}": [answer[EXPLAINED][key] for answer in answers]
        for key in ("score", "at_row", "at_reference")
    }
    if errors:  # A row's exact values have no error, and are all in their place.
        settled = [answer[EXPLAINED].get("settled", len(answer[REASONS])) for answer in answers]
        columns[f"{EXPLAINED}_settled"] = settled
    ranks = zip(*(answer[REASONS][:most] for answer in answers), strict=True)
    for rank, reasons in enumerate(ranks, 1):
        columns[f"reason_{rank}"] = [reason["column"] for reason in reasons]
        for key in ("value", "reference"):
            cells = (reason[key] for reason in reasons)
            columns[f"reason_{rank}_{key}"] = [None if c is None else str(c) for c in cells]
        for key in ("contribution", "error")[: 1 + errors]:
            columns[f"reason_{rank}_{key}"] = [reason.get(key, 0.0) for reason in reasons]
    return columns


def _as_cells(values: Array | Coded | list[Any]) -> Cells:
    """Numbers get 64 bits, like those of an answer in Python or JSON."""
    if isinstance(values, Coded):
        return ArrowCells(pa.array(values.labels).take(values.indices))
    if isinstance(values, list):
        return values
    if values.dtype.kind == "f":
        return values.astype(np.float64)
    return ArrowCells(pa.array(values.astype(np.int64) if values.dtype.kind == "i" else values))
