"""Turning the requests that a model has answered into records."""

import os
import platform
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import msgspec
import onnxruntime

from batchproof.audit.column_filter import ColumnFilter
from batchproof.audit.record import FORMAT, NOT_SENT, Record, manifest_hash
from batchproof.explain.explainer import EXPLAINED, REASONS
from batchproof.schema.answers import Answer
from batchproof.scorer import Scorer
from batchproof.tensors import Tensors, by_row, count_rows, split

_VALUES_A_STEP = 2**16
_SALT_BYTES = 16


class RequestInfo(msgspec.Struct, gc=False):
    """What the log keeps of a request. Each sequence has an item for each row."""

    request_id: str
    rows: int
    sent: Sequence[Any] | None = None  # None if they came as tensors
    row_ids: Sequence[str | int] | None = None
    check: bool = False
    prompt_name: str | None = None
    explained: Sequence[Answer] | None = None  # the answers of `:explain`
    explain_class: str | int | None = None
    in_service: bool = True  # whether the version that answers is the one that gets the traffic


class Recorder:
    """Turns one version's runs into records."""

    def __init__(self, scorer: Scorer, log_columns: Sequence[str] = ()) -> None:
        bundle, manifest = scorer.bundle, scorer.manifest
        self._about = bundle.name, bundle.version, bundle.model_hash, manifest_hash(bundle)
        self._runtime = _runtime(scorer)
        self._filter = ColumnFilter(scorer.schema, log_columns)
        size = sum(spec.size for spec in (*manifest.inputs, *manifest.outputs))
        self._step = max(1, _VALUES_A_STEP // size // (512 if manifest.length else 1))

    def _blank(self, now: str) -> Record:
        """A record with only what all the rows of a run have in common."""
        model, version, model_hash, manifest = self._about
        return Record(
            format=FORMAT,
            time=now,
            request_id="",
            row=0,
            model=model,
            version=version,
            hash=model_hash,
            manifest=manifest,
            runtime=self._runtime,
            outputs={},
        )

    def records(
        self, requests: Sequence[RequestInfo], inputs: Tensors, outputs: Tensors, now: str
    ) -> Iterator[Record]:
        """One object, filled in for each row in turn, so write each before you take the next."""
        record = self._blank(now)
        came_as_tensors = any(info.sent is None for info in requests)
        each_input = self._rows(inputs) if came_as_tensors else repeat(None)
        salts = os.urandom(_SALT_BYTES * count_rows(outputs)).hex(" ", _SALT_BYTES).split()
        rows = zip(each_input, self._rows(outputs), salts, strict=False)
        for info in requests:
            record.request_id, record.check = info.request_id, info.check
            record.in_service, record.prompt_name = info.in_service, info.prompt_name
            record.explain_class = info.explain_class
            record.sent, record.row_id = NOT_SENT, None
            record.reasons = record.explained = None
            for row in range(info.rows):
                record.row = row
                record.inputs, record.outputs, record.salt = next(rows)
                if info.sent:
                    record.sent, record.inputs = self._filter.apply(info.sent[row]), None
                if info.row_ids:
                    record.row_id = info.row_ids[row]
                if info.explained:
                    record.reasons = info.explained[row][REASONS]
                    record.explained = info.explained[row][EXPLAINED]
                yield record

    def _rows(self, tensors: Tensors) -> Iterator[dict[str, Any]]:
        """A few at a time, since Python's numbers take far more memory than their text."""
        return chain.from_iterable(map(by_row, split(tensors, self._step)))


def _runtime(scorer: Scorer) -> str | None:
    """What the bits depend on besides the bundle."""
    if scorer.manifest.arithmetic == "exact":
        return None
    machine = f"{scorer.engine.device} of {platform.node()} ({platform.machine()})"
    return f"onnxruntime {onnxruntime.__version__} on {machine}"
