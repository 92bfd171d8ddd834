"""The list of models and their statistics, as Triton's clients ask for them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from batchproof_service.models.state import State


def index(state: State, *, only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": name, "version": number, "state": "READY"}
        | ({"state": "UNAVAILABLE", "reason": version.problem} if version.problem else {})
        for name, entry in state.repository.entries.items()
        for number, version in entry.versions.items()
        if not (only_ready and version.problem)
    ]


def statistics(state: State, names: Iterable[str]) -> dict[str, Any]:
    """The metrics count a model's versions together, so `version` is empty."""
    totals = defaultdict[tuple[str, str], float](float)
    for family in state.metrics.collect():
        for sample in family.samples:
            totals[sample.labels["model"], sample.name.removeprefix("batchproof_")] += sample.value

    def of(name: str) -> dict[str, Any]:
        runs, failed = int(totals[name, "batch_rows_count"]), int(totals[name, "errors_total"])
        return {
            "name": name,
            "version": "",
            "inference_count": int(totals[name, "batch_rows_sum"]),
            "execution_count": runs,
            "inference_stats": {
                "success": {"count": int(totals[name, "requests_total"]) - failed},
                "fail": {"count": failed},
                "queue": {"count": runs, "ns": int(totals[name, "queue_seconds_sum"] * 1e9)},
                "compute_infer": {
                    "count": runs,
                    "ns": int(totals[name, "compute_seconds_sum"] * 1e9),
                },
            },
        }

    return {"model_stats": list(map(of, names))}
