"""One version of a model as it is served: its scorer, its batcher and its drift monitor."""

import collections
from functools import partial
from pathlib import Path

from prometheus_client import Counter

from batchproof.bundle.folder import open_bundle
from batchproof.runtime.engine import Engine
from batchproof.runtime.session import usable_cores
from batchproof.schema import TableInput
from batchproof.scorer import Scorer
from batchproof.serving import DATATYPES, TEXT, Settings
from batchproof.tensors import count_rows
from batchproof_service.logs import log_failure
from batchproof_service.metrics import Metrics
from batchproof_service.models.batcher import Batcher, Run
from batchproof_service.models.decisions import decision_log
from batchproof_service.models.drift.monitor import Monitor


class ServedModel:
    """Creating one loads, checks and warms the model."""

    def __init__(self, path: Path, settings: Settings, metrics: Metrics) -> None:
        bundle = open_bundle(path)
        threads = settings.threads_for(bundle.manifest.arithmetic, usable_cores())
        self.scorer = Scorer(Engine(bundle, device=settings.device, threads=threads))
        self.manifest = bundle.manifest
        self.name, self.version, self.model_hash = bundle.name, bundle.version, bundle.model_hash
        self.device = self.scorer.engine.device
        self.datatypes = {spec.name: DATATYPES[spec.dtype] for spec in self.manifest.outputs}
        self.inputs = {spec.name: spec for spec in self.manifest.inputs}
        self.input_datatypes = {
            name: TEXT if name in self.scorer.schema.text_inputs else DATATYPES[spec.dtype]
            for name, spec in self.inputs.items()
        }
        longest = self.manifest.length.longest if self.manifest.length else 1
        self.output_size = sum(spec.at(longest).size for spec in self.manifest.outputs)
        self.monitor = Monitor(bundle)
        recorder = _Recorder(self.name, self.scorer, self.monitor, metrics)
        decisions = decision_log(settings)
        self.batcher = Batcher(
            self.scorer,
            settings,
            on_run=recorder.record,
            record=partial(decisions.record, decisions.recorder(self.scorer))
            if decisions
            else None,
            on_depth=metrics.queue_rows.labels(self.name).inc,
        )


class _Recorder:
    """The bookkeeping that follows each run. It is done once a run, not once a request."""

    def __init__(self, name: str, scorer: Scorer, monitor: Monitor, metrics: Metrics) -> None:
        self._name, self._schema, self._monitor = name, scorer.schema, monitor
        self._unseen, self._out_of_range = metrics.unseen, metrics.out_of_range
        self._rows = metrics.batch_rows.labels(name)
        self._waited = metrics.queue_seconds.labels(name)
        self._took = metrics.compute_seconds.labels(name)

    def record(self, run: Run) -> None:
        try:
            self._record(run)
        except Exception as error:  # The answers are right all the same.
            log_failure("bookkeeping failed", error, model=self._name)

    def _record(self, run: Run) -> None:
        self._rows.observe(run.rows)
        self._waited.observe(run.waited)
        self._took.observe(run.took)
        if not count_rows(run.traffic):
            return
        self._monitor.observe(run.traffic)
        if isinstance(self._schema, TableInput):
            self._count(self._unseen, self._schema.columns.unseen(run.traffic))
            self._count(self._out_of_range, self._schema.columns.out_of_range(run.traffic))

    def _count(self, metric: Counter, found: list[tuple[int, str]]) -> None:
        if found:
            for column, count in collections.Counter(column for _, column in found).items():
                metric.labels(self._name, column).inc(count)
