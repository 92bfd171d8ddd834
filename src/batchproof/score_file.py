"""Scoring a file, a chunk at a time. Its answers are a table, with a column for each value."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from batchproof.errors import BatchproofError
from batchproof.explain.explainer import EXPLAINED, REASONS, Explainer
from batchproof.schema import ImageInput, TableInput, TextInput
from batchproof.schema.answers import TRUNCATED, Answer, Coded
from batchproof.schema.names import match_names
from batchproof.schema.text_input import Tokens
from batchproof.schema.top_k import TopK
from batchproof.schema.values import Cells
from batchproof.scorer import Scorer
from batchproof.tables.arrow import ArrowCells
from batchproof.tables.chunk import Chunk
from batchproof.tables.image_files import FILE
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
    truncated: int = 0  # texts
    unpaired: int = 0  # lone texts, given to a model that may be meant for pairs
    unsettled: int = 0  # rows with an estimated reason that may be out of place
    unseen: Counter[str] = field(default_factory=Counter)  # rows, by column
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

    keep = [FILE] if images else extras.keep
    chunks = read_inputs(data, scorer.schema.prompted(prompt_name), keep, encoding=encoding)
    chunk_scorer = _ChunkScorer(scorer, extras, keep, progress)
    scored = (chunk_scorer.score(chunk, inputs) for chunk, inputs in _read_ahead(chunks))
    about = {"model_name": scorer.bundle.name, **chunk_scorer.stamp}
    write_table(scored, out, {f"batchproof.{key}": value for key, value in about.items()})
    return chunk_scorer.counts


class _ChunkScorer:
    """Makes the output's columns for each chunk, and counts what the user should be told."""

    def __init__(
        self, scorer: Scorer, extras: Extras, keep: Sequence[str], progress: Callable[[int], object]
    ) -> None:
        self._scorer, self._extras, self._keep, self._progress = scorer, extras, keep, progress
        self._output = scorer.output if extras.top_k is None else TopK(scorer.output, extras.top_k)
        self._explainer = Explainer(scorer) if extras.reasons else None
        if self._explainer:  # An unknown class is refused now, so that no row is blamed for it.
            self._explainer.entry_of(extras.explain_class)
        bundle = scorer.bundle
        self.stamp = {"model_version": bundle.version, "model_hash": bundle.model_hash}
        self.counts = FileCounts()

    def score(self, chunk: Chunk, inputs: Tensors) -> CellsByName:
        with chunk.locating_errors():
            inputs = self._scorer.schema.check(inputs)
            answers = self._answers(inputs)
            added = self._reasons(self._explainer, inputs) if self._explainer else {}
        rows = count_rows(inputs)
        if self._extras.stamp:
            added |= {name: ArrowCells(pa.repeat(text, rows)) for name, text in self.stamp.items()}
        if clash := added.keys() & answers.keys():
            raise BatchproofError(f"Cannot add {clash.pop()!r}: an output has that name.")
        answers |= added
        kept = {name: chunk.columns[name] for name in match_names(self._keep, chunk.columns)}
        if clash := kept.keys() & answers.keys():
            raise BatchproofError(f"Cannot keep {clash.pop()!r}: the answers use that name.")

        self._count(chunk, inputs)
        if not self._explainer:  # Reasons are slow, so they report each row as it is done.
            self._progress(rows)
        return kept | answers

    def _answers(self, inputs: Tensors) -> CellsByName:
        columns = self._output.columns(self._scorer.run(inputs))
        answers = {name: _as_cells(values) for name, values in columns.items()}
        if isinstance(self._scorer.schema, TextInput):
            truncated = list(inputs.truncated) if isinstance(inputs, Tokens) else []
            answers[TRUNCATED] = np.isin(np.arange(count_rows(inputs)), truncated)
        return answers

    def _reasons(self, explainer: Explainer, inputs: Tensors) -> CellsByName:
        answers, most = [], self._extras.reasons
        for answer in explainer.each(inputs, self._extras.explain_class):
            real = {reason["column"] for reason in explainer.real_reasons(answer)}
            answer[REASONS] = [r if r["column"] in real else _NO_REASON for r in answer[REASONS]]
            answers.append(answer)
            self._progress(1)
        columns = _reason_columns(answers, most, errors=explainer.states_errors)
        if explainer.estimates:
            settled = columns.get(f"{EXPLAINED}_settled", [0] * len(answers))
            shown = min(most, self._scorer.schema.width)
            self.counts.unsettled += sum(count < shown for count in settled)
        return columns

    def _count(self, chunk: Chunk, inputs: Tensors) -> None:
        counts, schema = self.counts, self._scorer.schema
        counts.rows += count_rows(inputs)
        counts.notices = chunk.notices  # The last chunk has them all.
        if isinstance(inputs, Tokens):
            counts.truncated += len(inputs.truncated)
            counts.unpaired += len(inputs.unpaired)
        if isinstance(schema, TableInput):
            counts.unseen.update(name for _, name in schema.columns.unseen(inputs))
            counts.out_of_range.update(name for _, name in schema.columns.out_of_range(inputs))


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Make each item while the one before is in use. Arrow and onnxruntime release the GIL."""
    with ThreadPoolExecutor(1, "reader") as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item


def _reason_columns(answers: list[Answer], most: int, *, errors: bool) -> CellsByName:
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
        columns[f"reason_{rank}_contribution"] = [reason["contribution"] for reason in reasons]
        if errors:
            columns[f"reason_{rank}_error"] = [reason.get("error", 0.0) for reason in reasons]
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
