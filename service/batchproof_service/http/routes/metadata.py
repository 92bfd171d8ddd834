"""What can be asked about a model."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI

from batchproof.bundle.manifest import PROMISES, TensorSpec
from batchproof.serving import TEXT
from batchproof_service.errors import HttpError
from batchproof_service.http.routes import triton
from batchproof_service.http.routes.schemas import (
    IndexRequest,
    ListedModel,
    ModelList,
    ModelMetadata,
    OpenAiModel,
    TensorMetadata,
    errors,
)
from batchproof_service.models.served import ServedModel
from batchproof_service.models.state import State

_PLATFORM = "onnxruntime_onnx"


def add_routes(api: FastAPI, state: State) -> None:
    async def current(name: str) -> ServedModel:
        return await state.repository.find(name, None)

    async def named(name: str, version: str) -> ServedModel:
        return await state.repository.find(name, version)

    @api.post("/v2/repository/index", tags=["models"])
    async def index(request: IndexRequest | None = None) -> list[dict[str, str]]:
        """Every version of every model or, with `ready`, those that are not known to be broken."""
        return triton.index(state, only_ready=bool(request and request.ready))

    @api.get("/v2/models/stats", tags=["models"])
    async def all_statistics() -> Any:
        """Triton's statistics for every model, unless a model has this name."""
        if "stats" in state.repository.entries:
            return _metadata(await current("stats"), state)
        return triton.statistics(state, state.repository.entries)

    _add_model_routes(api, state, "/models/{name}", current)
    _add_model_routes(api, state, "/models/{name}/versions/{version}", named)

    @api.get("/v1/models", tags=["models"])
    async def list_models() -> ModelList:
        """Every model, which version is promoted, which wait, and why any version is not served."""
        return ModelList(
            models=[
                ListedModel(
                    name=name,
                    serving=_metadata(entry.current, state) if entry.current else None,
                    promoted=entry.promoted,
                    waiting=entry.waiting,
                    problems=entry.problems,
                )
                for name, entry in state.repository.entries.items()
            ],
            data=[
                OpenAiModel(id=name) for name, x in state.repository.entries.items() if x.current
            ],
        )


def _add_model_routes(
    api: FastAPI, state: State, path: str, find: Callable[..., Awaitable[ServedModel]]
) -> None:
    options: dict[str, Any] = {"responses": errors(404, 503), "tags": ["models"]}
    found = Depends(find)

    @api.get(f"/v2{path}", **options)
    async def metadata(model: Annotated[ServedModel, found]) -> ModelMetadata:
        return _metadata(model, state)

    @api.get(f"/v1{path}", **options)
    @api.head(f"/v2{path}/ready", include_in_schema=False)
    @api.get(f"/v2{path}/ready", **options)
    async def ready(model: Annotated[ServedModel, found]) -> dict[str, str | bool]:
        """The model's name and readiness, as both of KServe's protocols have them."""
        if reason := state.why_not_answering(model):
            raise HttpError(503, reason)
        return {"name": model.name, "ready": True}

    @api.get(f"/v2{path}/config", **options)
    async def config(model: Annotated[ServedModel, found]) -> dict[str, Any]:
        """The model as Triton's configuration would describe it."""
        return {
            "name": model.name,
            "platform": _PLATFORM,
            "backend": "onnxruntime",
            "max_batch_size": state.settings.max_rows,
            "input": [_configured(spec, datatype) for spec, datatype in model.listed_inputs],
            "output": [_configured(s, model.datatypes[s.name]) for s in model.manifest.outputs],
            "dynamic_batching": {},
            "tokenizer": model.manifest.tokenizer,
            **(
                {"length": msgspec.to_builtins(length)} if (length := model.manifest.length) else {}
            ),
        }

    @api.get(f"/v2{path}/stats", **options)
    async def statistics(model: Annotated[ServedModel, found]) -> dict[str, Any]:
        """Triton's statistics, for all the model's versions together."""
        return triton.statistics(state, [model.name])

    @api.get(f"/v1{path}/stats", **options)
    async def stats(model: Annotated[ServedModel, found]) -> dict[str, Any]:
        """The frozen statistics, and how recent traffic compares with them."""
        drift = await asyncio.to_thread(model.monitor.report)
        return {
            "model_name": model.name,
            "model_version": model.version,
            "model_hash": model.model_hash,
            **msgspec.to_builtins(model.monitor.stats),
            "drift": msgspec.to_builtins(drift),
        }


def _metadata(model: ServedModel, state: State) -> ModelMetadata:
    entry, manifest = state.repository.entries.get(model.name), model.manifest
    return ModelMetadata(
        name=model.name,
        versions=[number for number, v in entry.versions.items() if not v.problem] if entry else [],
        platform=_PLATFORM,
        inputs=[_tensor(spec, datatype) for spec, datatype in model.listed_inputs],
        outputs=[_tensor(spec, model.datatypes[spec.name]) for spec in manifest.outputs],
        model_version=model.version,
        model_hash=model.model_hash,
        arithmetic=manifest.arithmetic,
        precision=manifest.precision,
        promise=PROMISES[manifest.arithmetic],
        device=model.device,
        notes=model.scorer.engine.notes,
        table=msgspec.to_builtins(manifest.table),
        prediction=msgspec.to_builtins(manifest.prediction),
        text=msgspec.to_builtins(manifest.text),
        image=msgspec.to_builtins(manifest.image),
    )


def _tensor(spec: TensorSpec, datatype: str) -> TensorMetadata:
    return TensorMetadata(name=spec.name, datatype=datatype, shape=[-1, *spec.shape])


def _configured(spec: TensorSpec, datatype: str) -> dict[str, Any]:
    kind = "STRING" if datatype == TEXT else datatype
    # Triton allows no empty `dims`, so there a row of one bare value is a list of one, reshaped.
    shape = {"dims": spec.shape} if spec.shape else {"dims": [1], "reshape": {"shape": []}}
    return {"name": spec.name, "data_type": f"TYPE_{kind}", **shape}
