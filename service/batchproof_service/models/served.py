"""One version of a model as it is served: its scorer, its batcher and its drift monitor."""

from collections import Counter
from collections.abc import Collection
from itertools import chain
from pathlib import Path

import numpy as np

from batchproof.bundle.folder import MODEL, Bundle, open_bundle
from batchproof.bundle.manifest import Manifest, TensorSpec
from batchproof.runtime.cores import usable_cores
from batchproof.runtime.engine import Engine, has_few_columns
from batchproof.schema.answers import OUT_OF_RANGE, Answer, class_output
from batchproof.schema.image_input import IMAGE
from batchproof.scorer import Scorer
from batchproof.serving import DATATYPES, TEXT, Settings
from batchproof.tensors import Array, count_rows, take
from batchproof_service.metrics import Metrics
from batchproof_service.models.batcher import Batcher
from batchproof_service.models.decision_log import decision_log
from batchproof_service.models.drift.monitor import Monitor
from batchproof_service.models.queue import Job, Part, Run

# Up to this size, a narrow table's operators are too quick to be worth sharing between threads.
_TINY_BYTES = 2**18


class ServedModel:
    """Creating one loads, checks and warms the model."""

    def __init__(self, path: Path, settings: Settings, metrics: Metrics) -> None:
        bundle = open_bundle(path)
        tiny = _is_tiny(bundle)
        whole_runs = tiny or bundle.manifest.arithmetic == "float32"
        threads = settings.threads_for(usable_cores(), whole_runs=whole_runs)
        engine = Engine(bundle, device=settings.device, threads=threads, bulk=tiny)
        self.scorer = Scorer(engine, most_pixels=settings.max_image_pixels)
        self.manifest = bundle.manifest
        self.name, self.version, self.model_hash = bundle.name, bundle.version, bundle.model_hash
        self.device = self.scorer.engine.device
        self.datatypes = {spec.name: DATATYPES[spec.dtype] for spec in self.manifest.outputs}
        self.inputs = {spec.name: spec for spec in self.manifest.inputs}
        self.input_datatypes = {
            name: TEXT if name in self.scorer.schema.text_inputs else DATATYPES[spec.dtype]
            for name, spec in self.inputs.items()
        }
        # What metadata lists, with each datatype. A model of images takes its graph's input too.
        self.listed_inputs = [(spec, self.input_datatypes[n]) for n, spec in self.inputs.items()]
        if self.manifest.image:
            self.listed_inputs = [(TensorSpec(IMAGE, "object", ()), TEXT)]
        self.numeric_input = _numeric_input(self.manifest)
        longest = self.manifest.length.longest if self.manifest.length else 1
        self.output_size = sum(spec.at(longest).size for spec in self.manifest.outputs)
        # No wire format takes more than this for a row's answer, reasons and documents aside.
        named = class_output(self.scorer.output)
        labels = chain(named.classes if named else (), *(s.labels for s in self.manifest.outputs))
        words = max((len(str(label).encode()) for label in labels), default=0)
        self.most_row_bytes = (64 + 2 * words) * (self.output_size + 2)
        self.monitor = Monitor(bundle)
        decisions = decision_log(settings)
        self.batcher = Batcher(
            self.scorer,
            settings,
            on_run=_Bookkeeper(self.name, self.scorer, self.monitor, metrics).note,
            record=decisions.recorder(self.scorer, settings.log_column) if decisions else None,
            on_depth=metrics.queue_rows.labels(self.name).inc,
        )


def _is_tiny(bundle: Bundle) -> bool:
    return has_few_columns(bundle.manifest) and len(bundle.read(MODEL)) <= _TINY_BYTES


def _numeric_input(manifest: Manifest) -> TensorSpec | None:
    """The only input, if it is float32 of one shape and a row is nothing but its numbers."""
    spec, *others = manifest.inputs
    if others or spec.dtype != "float32" or manifest.length or manifest.image:
        return None
    columns = manifest.table.columns if manifest.table else ()
    return spec if all(column.kind in ("number", "code") for column in columns) else None


class _Bookkeeper:
    """The metrics and drift of each run."""

    def __init__(self, name: str, scorer: Scorer, monitor: Monitor, metrics: Metrics) -> None:
        self._name, self._scorer, self._monitor = name, scorer, monitor
        self._doubts = {"unseen": metrics.unseen, OUT_OF_RANGE: metrics.out_of_range}
        self._rows = metrics.batch_rows.labels(name)
        self._waited = metrics.queue_seconds.labels(name)
        self._took = metrics.compute_seconds.labels(name)

    def note(self, parts: list[Part], run: Run, waited: float, took: float) -> None:
        inputs, outputs, doubts = run.inputs, run.outputs, run.doubts(self._scorer)
        self._rows.observe(count_rows(inputs))
        self._waited.observe(waited)
        self._took.observe(took)
        # A check asks about the server, so its rows say nothing of what the model meets in use.
        if any(info.check for job, _, _ in parts for info in job.requests):
            traffic = np.concatenate([_is_traffic(*part) for part in parts])
            inputs, outputs = take(inputs, traffic), take(outputs, traffic)
            doubts = {row: keys for row, keys in doubts.items() if traffic[row]}
        if count_rows(inputs):
            self._monitor.observe(inputs, outputs)
        if doubts:
            self._count_doubts(doubts.values())

    def _count_doubts(self, rows: Collection[Answer]) -> None:
        for key, metric in self._doubts.items():
            columns = Counter(column for row in rows for column in row.get(key, ()))
            for column, count in columns.items():
                metric.labels(self._name, column).inc(count)


def _is_traffic(job: Job, start: int, end: int) -> Array:
    """For each of these rows of a job, whether its request was no check."""
    each = [not info.check for info in job.requests]
    return np.repeat(each, [info.rows for info in job.requests])[start:end]
