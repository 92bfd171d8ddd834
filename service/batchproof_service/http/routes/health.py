"""The server's health, and its name and version."""

from fastapi import FastAPI

from batchproof import __version__
from batchproof_service.errors import HttpError
from batchproof_service.http.routes.schemas import ServerMetadata, errors
from batchproof_service.models.state import State


def add_routes(api: FastAPI, state: State) -> None:
    @api.get("/v2", tags=["server"])
    async def server_metadata() -> ServerMetadata:
        extensions = ["binary_tensor_data", "model_configuration", "statistics"]
        return ServerMetadata(name="batchproof", version=__version__, extensions=extensions)

    @api.head("/v2/health/live", include_in_schema=False)
    @api.get("/v2/health/live", responses=errors(503), tags=["server"])
    async def live() -> dict[str, bool]:
        """Fails only when the process needs a restart."""
        if state.lost_device:
            raise HttpError(503, state.lost_device)
        return {"live": True}

    @api.head("/v2/health/ready", include_in_schema=False)
    @api.get("/v2/health/ready", responses=errors(503), tags=["server"])
    async def ready() -> dict[str, bool]:
        if reason := state.why_not_ready():
            raise HttpError(503, reason)
        return {"ready": True}
