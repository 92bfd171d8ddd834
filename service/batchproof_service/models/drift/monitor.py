"""Sampling a model's traffic into a long window of sums, and a short one."""

import contextlib
import os
import threading
import time
from collections import deque
from pathlib import Path

import numpy as np

from batchproof.bundle.folder import NORMS, Bundle, sha256
from batchproof.runtime.session import Session, open_session
from batchproof.schema.columns import Columns
from batchproof.schema.scores import ScoreColumns
from batchproof.tensors import Array, Tensors, count_rows, join, ragged, split, take
from batchproof_service.metrics import SHARED_FOLDER
from batchproof_service.models.drift.findings import Drift, judge
from batchproof_service.models.drift.sums import Sums, add, column_sums, norm_sums
from batchproof_service.models.drift.window import Bucket, Window, gather, share

# A small change takes many rows to show. A sudden one is hidden by the many that came before it.
WINDOW_ROWS, LATEST_ROWS = 4096, 256
_LATEST_STEP = LATEST_ROWS // 4
# What one digest takes on, so that the cost stays the same however heavy the traffic.
_VALUES_A_DIGEST = 2**18
_NORM_SECONDS = 0.008
# Time that quiet seconds did not use is saved up to this, so that one burst of rows is judged.
_MOST_NORM_SECONDS = 0.1


class Monitor:
    def __init__(self, bundle: Bundle) -> None:
        self.stats, manifest = bundle.stats(), bundle.manifest
        self._table = manifest.table if self.stats.columns else None
        self._columns = self._table and Columns(manifest.inputs, self._table)
        self._scores = ScoreColumns(manifest)
        self._norms: Session | None = None
        if NORMS in manifest.files:
            self._norms = open_session(bundle.read(NORMS))
        self._kept = [spec.name for spec in manifest.inputs if self._table or self._norms]
        self._open = manifest.open_inputs if self._kept else {}
        longest = manifest.length.longest if manifest.length else 1
        sizes = [spec.at(longest).size for spec in manifest.inputs if self._kept]
        row_size = max(sum(sizes), self._scores.width)
        self._quota = max(1, min(WINDOW_ROWS // 2, _VALUES_A_DIGEST // row_size))
        # Padding would count as traffic, so rows with an open length go through one at a time.
        self._norm_rows = 1 if manifest.length else max(1, min(64, 2**16 // row_size))
        self._room = self._quota if self._kept or self.stats.outputs or self.stats.norms else 0
        self._norm_seconds = _MOST_NORM_SECONDS
        self._pending: deque[tuple[Tensors, Array]] = deque()
        self._window = Window(WINDOW_ROWS, WINDOW_ROWS // 8)
        self._latest = Window(LATEST_ROWS, _LATEST_STEP)
        self._lock = threading.Lock()
        shared = os.environ.get(SHARED_FOLDER)
        key = sha256(f"{bundle.path} {bundle.model_hash}".encode())
        self._shared = Path(shared, f"drift-{key}") if shared else None

    def observe(self, inputs: Tensors, outputs: Tensors) -> None:
        """Set some rows aside, with their scores. This is all that drift costs a run."""
        if self._room > 0:
            rows = count_rows(inputs)
            step = -(-rows // self._room)
            sample = {name: inputs[name][::step].copy() for name in self._kept}
            for name in self._open:  # A row may be a view that keeps its whole request alive.
                sample[name] = ragged(row.copy() for row in sample[name])
            scored = outputs[self._scores.output] if self.stats.outputs else np.empty((rows, 0))
            scores = scored[::step].copy()
            self._room -= len(scores)
            self._pending.append((sample, scores))

    def digest(self) -> None:
        """Turn the rows set aside into sums, and forget them."""
        with self._lock:
            self._norm_seconds = min(self._norm_seconds + _NORM_SECONDS, _MOST_NORM_SECONDS)
            parts = [self._pending.popleft() for _ in range(len(self._pending))]
            if not parts:
                return
            self._room = self._quota
            inputs, scores = zip(*parts, strict=True)
            now = time.time()
            for sums in self._in_steps(join(inputs), np.concatenate(scores)):
                self._window.push(Bucket(now, sums))
                self._latest.push(Bucket(now, sums))
            if self._shared:
                share(self._shared, "window", [Bucket(now, self._window.total())])
                share(self._shared, "latest", self._latest.buckets)

    def report(self) -> Drift:
        self.digest()
        with self._lock:
            whole, latest = self._window.total(), self._latest.total()
        if self._shared:
            whole = add([bucket.sums for bucket in gather(self._shared, "window")])
            latest = Window(LATEST_ROWS, _LATEST_STEP, gather(self._shared, "latest")).total()
        return judge(whole, latest, self.stats, self._table, self._scores.table)

    def _in_steps(self, inputs: Tensors, scores: Array) -> list[Sums]:
        """The sums of the last rows in small steps, and before them, those of the rest in one."""
        ends = range(len(scores), max(0, len(scores) - LATEST_ROWS - 1), -_LATEST_STEP)
        deadline, steps = time.thread_time() + self._norm_seconds, list[Sums]()
        for end, start in zip(ends, [*ends[1:], 0], strict=True):  # The newest first.
            rows, parts = take(inputs, slice(start, end)), [{"rows": np.array(end - start)}]
            if self._table and self._columns:
                features = self._columns.features(rows)
                parts.append(column_sums(features, self._table, self.stats.columns, "columns"))
            if scores.size:
                features = self._scores.features(scores[start:end])
                parts.append(
                    column_sums(features, self._scores.table, self.stats.outputs, "outputs")
                )
            if self._norms and (not steps or time.thread_time() < deadline):
                parts += self._norm_sums(self._norms, rows, deadline)
            steps.append(add(parts))
        self._norm_seconds = max(0.0, deadline - time.thread_time())
        return steps[::-1]

    def _norm_sums(self, norms: Session, inputs: Tensors, deadline: float) -> list[Sums]:
        # Shuffled, so that what fits in the time allowed is a fair sample.
        rows, parts = count_rows(inputs), []
        shuffled = take(inputs, np.random.default_rng(rows).permutation(rows))
        for part in split(shuffled, self._norm_rows):
            plain = part | {name: part[name][0][None] for name in self._open}
            with contextlib.suppress(Exception):  # A row that the model fails on tells nothing.
                parts.append(norm_sums(norms.run(None, plain), self.stats.norms))
            if time.thread_time() > deadline:
                break
        return parts
