"""Sampling a model's traffic into a window of recent sums."""

import contextlib
import os
import threading
import time
from collections import deque
from pathlib import Path

import msgspec
import numpy as np

from batchproof.bundle.folder import NORMS, Bundle, sha256
from batchproof.runtime.session import Session, open_session
from batchproof.schema.columns import Columns
from batchproof.tensors import Tensors, count_rows, join, ragged, split, take
from batchproof_service.metrics import SHARED_FOLDER
from batchproof_service.models.drift.findings import Drift, compare
from batchproof_service.models.drift.sums import Sums, add, column_sums, norm_sums

WINDOW_ROWS = 4096
_BUCKET_ROWS = WINDOW_ROWS // 8
# What one digest takes on, so that the cost stays the same however heavy the traffic.
_VALUES_A_DIGEST = 2**18
_NORM_SECONDS = 0.008
# Another worker's window no longer counts as recent if it is this much older than the newest.
_STALE_SECONDS = 600


class Monitor:
    def __init__(self, bundle: Bundle) -> None:
        self.stats = bundle.stats()
        self._table = bundle.manifest.table if self.stats.columns else None
        self._columns = self._table and Columns(bundle.manifest.inputs, self._table)
        self._norms: Session | None = None
        if NORMS in bundle.manifest.files:
            self._norms = open_session(bundle.read(NORMS))
        length, self._open = bundle.manifest.length, bundle.manifest.open_inputs
        longest = length.longest if length else 1
        row_size = sum(spec.at(longest).size for spec in bundle.manifest.inputs)
        self._quota = max(1, min(WINDOW_ROWS // 2, _VALUES_A_DIGEST // row_size))
        # Padding would count as traffic, so rows with an open length go through one at a time.
        self._norm_rows = 1 if length else max(1, min(64, 2**16 // row_size))
        self._room = self._quota if self._table or self._norms else 0
        self._pending: deque[Tensors] = deque()
        self._buckets: deque[Sums] = deque()
        self._lock = threading.Lock()
        shared = os.environ.get(SHARED_FOLDER)
        key = sha256(f"{bundle.path} {bundle.model_hash}".encode())
        self._shared = Path(shared, f"drift-{key}") if shared else None

    def observe(self, inputs: Tensors) -> None:
        """Set some rows aside. This is all that drift costs a run."""
        if self._room > 0:
            step = -(-count_rows(inputs) // self._room)
            sample = {name: array[::step].copy() for name, array in inputs.items()}
            for name in self._open:  # A row may be a view that keeps its whole request alive.
                sample[name] = ragged(row.copy() for row in sample[name])
            self._room -= count_rows(sample)
            self._pending.append(sample)

    def digest(self) -> None:
        """Turn the rows set aside into sums, and forget them."""
        with self._lock:
            parts = [self._pending.popleft() for _ in range(len(self._pending))]
            if not parts:
                return
            self._room = self._quota
            sums = self._sums(join(parts))
            if self._buckets and self._buckets[-1]["rows"] < _BUCKET_ROWS:
                sums = add([self._buckets.pop(), sums])
            self._buckets.append(sums)
            while sum(b["rows"] for b in self._buckets) - self._buckets[0]["rows"] >= WINDOW_ROWS:
                self._buckets.popleft()
            if self._shared:
                _write_window(self._shared, add(self._buckets))

    def report(self) -> Drift:
        self.digest()
        with self._lock:
            sums = add(_read_windows(self._shared) if self._shared else self._buckets)
        return compare(sums, self.stats, self._table)

    def _sums(self, inputs: Tensors) -> Sums:
        rows = count_rows(inputs)
        parts = [{"rows": np.array(rows)}]
        if self._table and self._columns:
            parts.append(
                column_sums(self._columns.features(inputs), self._table, self.stats.columns)
            )
        if self._norms:
            # Shuffled, so that what fits in the time allowed is a fair sample.
            shuffled = take(inputs, np.random.default_rng(rows).permutation(rows))
            deadline = time.thread_time() + _NORM_SECONDS
            for part in split(shuffled, self._norm_rows):
                plain = part | {name: part[name][0][None] for name in self._open}
                with contextlib.suppress(Exception):  # A row that the model fails on tells nothing.
                    parts.append(norm_sums(self._norms.run(None, plain), self.stats.norms))
                if time.thread_time() > deadline:
                    break
        return add(parts)


def _write_window(folder: Path, sums: Sums) -> None:
    folder.mkdir(exist_ok=True)
    draft = folder / f"{os.getpid()}.draft"
    draft.write_bytes(
        msgspec.msgpack.encode({name: value.tolist() for name, value in sums.items()})
    )
    draft.replace(draft.with_suffix(".window"))


def _read_windows(folder: Path) -> list[Sums]:
    """The recent windows of all workers."""
    written = {path: path.stat().st_mtime for path in folder.glob("*.window")}
    recent = [
        path for path, when in written.items() if when > max(written.values()) - _STALE_SECONDS
    ]
    windows = (msgspec.msgpack.decode(path.read_bytes()) for path in recent)
    return [{name: np.array(value) for name, value in window.items()} for window in windows]
