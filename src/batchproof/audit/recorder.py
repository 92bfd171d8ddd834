"""Turning the requests that a model has answered into records."""

import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import onnxruntime

from batchproof.audit.columns import ColumnFilter
from batchproof.audit.record import FORMAT, NOT_SENT, Record, manifest_hash
from batchproof.explain.explainer import EXPLAINED, REASONS
from batchproof.schema.answers import Answer
from batchproof.scorer import Scorer
from batchproof.tensors import Tensors, by_row, split

_VALUES_A_STEP = 2**16
_SALT_BYTES = 16


class Asked(msgspec.Struct, gc=False):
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

    def records(
        self, asked: Sequence[Asked], inputs: Tensors, outputs: Tensors, now: str
    ) -> Iterator[Record]:
        model, version, model_hash, manifest = self._about
        tensors = self._rows(inputs) if any(one.sent is None for one in asked) else None
        salts = os.urandom(_SALT_BYTES * sum(one.rows for one in asked)).hex(" ", _SALT_BYTES)
        given = zip(self._rows(outputs), salts.split(), strict=True)
        for one in asked:
            for row in range(one.rows):
                answer, salt = next(given)
                taken = next(tensors) if tensors else None
                record = Record(
                    format=FORMAT,
                    time=now,
                    request_id=one.request_id,
                    row=row,
                    row_id=one.row_ids[row] if one.row_ids else None,
                    check=one.check,
                    model=model,
                    version=version,
                    in_service=one.in_service,
                    hash=model_hash,
                    manifest=manifest,
                    runtime=self._runtime,
                    sent=self._filter.apply(one.sent[row]) if one.sent else NOT_SENT,
                    prompt_name=one.prompt_name,
                    inputs=None if one.sent else taken,
                    outputs=answer,
                    salt=salt,
                )
                if one.explained:
                    record.explain_class = one.explain_class
                    record.reasons = one.explained[row][REASONS]
                    record.explained = one.explained[row][EXPLAINED]
                yield record

    def _rows(self, tensors: Tensors) -> Iterator[dict[str, Any]]:
        """A few at a time, since Python's numbers take far more memory than their text."""
        for part in split(tensors, self._step):
            yield from by_row(part)


def _runtime(scorer: Scorer) -> str | None:
    """What the bits depend on besides the bundle."""
    if scorer.manifest.arithmetic == "exact":
        return None
    machine = f"{scorer.engine.device} of {platform.node()} ({platform.machine()})"
    return f"onnxruntime {onnxruntime.__version__} on {machine}"
