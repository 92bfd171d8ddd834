"""All the models at a glance: metrics for Prometheus, their drift, and the page for people."""

from collections.abc import Iterator

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.core import GaugeMetricFamily

from batchproof_service.http.routes.schemas import Body
from batchproof_service.models.drift.changes import Verdict
from batchproof_service.models.repository import Repository
from batchproof_service.models.state import State
from batchproof_service.page import PAGE, PAGE_HEADERS

_DRIFT = {
    "shift": "How far the mean has moved, in training's standard deviations.",
    "spread_ratio": "The standard deviation over training's.",
    "missing_rate": "The share of rows with no value.",
    "unseen_rate": "The share of rows with a category that training never saw.",
    "distance": "The share of rows that would have to change category to match training.",
    "capped": "1 if the shift and the spread ratio are only lower bounds.",
    "flagged": "1 if traffic differs from training by a margin, and by more than chance. "
    "0 if such a change would have been seen, and otherwise absent.",
}


class ModelDrift(Body):
    model_name: str
    model_version: str
    verdict: Verdict
    summary: str


class DriftList(Body):
    models: list[ModelDrift]


def add_routes(api: FastAPI, state: State) -> None:
    @api.get("/metrics", response_class=PlainTextResponse, tags=["server"])
    def metrics() -> PlainTextResponse:
        current = [*_model_gauges(state.repository), *_drift_gauges(state.repository)]
        return PlainTextResponse(state.metrics.render(current), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @api.get("/v1/drift", tags=["models"])
    def drift() -> DriftList:
        """The verdict on each version that takes traffic. A model's `stats` have the findings."""
        verdicts = []
        for name, entry in state.repository.entries.items():
            if model := entry.current:
                found = model.monitor.report()
                verdicts.append(
                    ModelDrift(
                        model_name=name,
                        model_version=model.version,
                        verdict=found.verdict,
                        summary=found.summary,
                    )
                )
        return DriftList(models=verdicts)

    @api.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(
            PAGE, headers={name.decode(): value.decode() for name, value in PAGE_HEADERS}
        )


def _model_gauges(repository: Repository) -> Iterator[GaugeMetricFamily]:
    labels = ["model", "version", "hash", "arithmetic", "device"]
    info = GaugeMetricFamily(
        "batchproof_model_info", "The version that takes traffic.", labels=labels
    )
    broken = GaugeMetricFamily(
        "batchproof_broken_versions", "Versions that failed to load.", labels=["model"]
    )
    for name, entry in repository.entries.items():
        broken.add_metric([name], len(entry.problems))
        if model := entry.current:
            info.add_metric(
                [name, model.version, model.model_hash, model.manifest.arithmetic, model.device], 1
            )
    yield from (info, broken)


def _drift_gauges(repository: Repository) -> Iterator[GaugeMetricFamily]:
    rows = GaugeMetricFamily(
        "batchproof_drift_rows", "Recent rows that drift is measured on.", labels=["model"]
    )
    gauges = {
        figure: GaugeMetricFamily(
            f"batchproof_drift_{figure}", meaning, labels=["model", "kind", "name"]
        )
        for figure, meaning in _DRIFT.items()
    }
    for name, entry in repository.entries.items():
        if entry.current is None:
            continue
        drift = entry.current.monitor.report()
        rows.add_metric([name], drift.rows)
        kinds = {"column": drift.columns, "output": drift.outputs, "norm": drift.norms}
        for kind, findings in kinds.items():
            for finding in findings:
                for figure, gauge in gauges.items() if finding.rows else ():
                    unjudged = figure == "flagged" and finding.verdict == "not judged"
                    if not unjudged and (value := getattr(finding, figure)) is not None:
                        gauge.add_metric([name, kind, finding.name], float(value))
    yield from (rows, *gauges.values())
