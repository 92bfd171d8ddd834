"""The ASGI application."""

import os
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from batchproof import __version__, serving
from batchproof.errors import brief
from batchproof_service.errors import HttpError
from batchproof_service.http.exchange import Service
from batchproof_service.http.gateway import Gateway
from batchproof_service.http.routes import health, metadata, overview, predictions
from batchproof_service.models.state import State


def create_app(
    models: str | os.PathLike[str], *, api_key: str | None = None, **options: Any
) -> Gateway:
    """An ASGI app that serves a folder of models, each loaded and checked before this returns.

    `options` are the flags of `batchproof serve` that do not concern the socket or the process,
    such as `device` and `max_rows`. `api_key` defaults to `BATCHPROOF_API_KEY`.
    """
    key = serving.api_key(api_key)
    state = State(Path(models), serving.Settings(**options))
    return Gateway(Service(state, _api(state), key))


def _api(state: State) -> FastAPI:
    api = FastAPI(
        title="batchproof",
        summary="A row's answer has the same bits whatever it is batched with.",
        version=__version__,
        lifespan=state.running,
        root_path=state.settings.root_path,
        redoc_url=None,
        redirect_slashes=False,
        # Its spans and logs could hold what users send.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={
            HttpError: _our_error,
            HTTPException: _router_error,
            RequestValidationError: _body_error,
        },
    )
    for module in (metadata, health, overview):
        module.add_routes(api, state)
    predictions.describe(api)
    return api


async def _our_error(_: Request, error: HttpError) -> JSONResponse:
    headers = {name.decode(): value.decode() for name, value in error.headers}
    return JSONResponse({"error": str(error)}, error.status, headers)


async def _router_error(_: Request, error: HTTPException) -> JSONResponse:
    message = f"{error.detail}. The routes are described at /docs."
    return JSONResponse({"error": message}, error.status_code, error.headers)


async def _body_error(_: Request, error: RequestValidationError) -> JSONResponse:
    first = error.errors()[0]
    message = f"The request is not as expected, at {brief(first['loc'][-1])}: {first['msg']}."
    return JSONResponse({"error": message}, 400)
