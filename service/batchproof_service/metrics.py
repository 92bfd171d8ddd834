"""Prometheus metrics. A label's value comes from the repository or from us, never a request."""

import os
from collections.abc import Iterable
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.multiprocess import MultiProcessCollector

# With several workers, the supervisor names a folder here, through which they add up their counts.
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"

_SECONDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)
_ROWS = tuple(2**power for power in range(11))


class Metrics:
    def __init__(self) -> None:
        self._registry = r = CollectorRegistry()
        by_model = ["model"]
        self._requests = Counter(
            "batchproof_requests", "Predictions asked for.", ["model", "status"], registry=r
        )
        self._errors = Counter(
            "batchproof_errors", "Predictions refused or failed.", ["model", "status"], registry=r
        )
        self.unseen = Counter(
            "batchproof_unseen_categories",
            "Categories that training never saw.",
            ["model", "column"],
            registry=r,
        )
        self.out_of_range = Counter(
            "batchproof_out_of_range_values",
            "Numbers far outside the range that training saw.",
            ["model", "column"],
            registry=r,
        )
        self.batch_rows = Histogram(
            "batchproof_batch_rows", "Rows in a run.", by_model, buckets=_ROWS, registry=r
        )
        self.queue_seconds = Histogram(
            "batchproof_queue_seconds",
            "The longest wait of a run's requests.",
            by_model,
            buckets=_SECONDS,
            registry=r,
        )
        self.compute_seconds = Histogram(
            "batchproof_compute_seconds",
            "The time that a run took.",
            by_model,
            buckets=_SECONDS,
            registry=r,
        )
        self.queue_rows = Gauge(
            "batchproof_queue_rows",
            "Rows waiting or running.",
            by_model,
            multiprocess_mode="livesum",
            registry=r,
        )
        self._counter = cache(self._requests.labels)

    def count(self, model: str, status: int, requests: int = 1) -> None:
        self._counter(model, status).inc(requests)
        if status >= 400:
            self._errors.labels(model, status).inc(requests)

    def collect(self) -> Iterable[Metric]:
        """The counts of every worker."""
        counts = MultiProcessCollector(None) if SHARED_FOLDER in os.environ else self._registry  # type: ignore[no-untyped-call]
        return counts.collect()

    def render(self, current: Iterable[Metric]) -> bytes:
        """The counts, followed by gauges that were worked out for this scrape."""
        return generate_latest(_Listed([*self.collect(), *current]))


class _Listed:
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics
