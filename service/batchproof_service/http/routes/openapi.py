"""The prediction routes as OpenAPI describes them. The gateway answers them before FastAPI."""

from fastapi import FastAPI

from batchproof_service.http.protocol import embeddings
from batchproof_service.http.routes.schemas import (
    EmbeddingsError,
    EmbeddingsRequest,
    EmbeddingsResponse,
    InferRequest,
    InferResponse,
    PredictRequest,
    PredictResponse,
    errors,
)
from batchproof_service.models.state import State

_ERRORS = errors(400, 404, 413, 415, 429, 503)
_UNREACHABLE = "the gateway answers this route"


def add_routes(api: FastAPI, state: State) -> None:
    @api.post("/v1/models/{name}/versions/{version}:predict", responses=_ERRORS, tags=["predict"])
    def predict_with_version(name: str, version: str, body: PredictRequest) -> PredictResponse:
        """Score rows with a given version, such as the one that gave a stored score."""
        raise AssertionError(_UNREACHABLE)

    @api.post("/v1/models/{name}:predict", responses=_ERRORS, tags=["predict"])
    def predict(name: str, body: PredictRequest) -> PredictResponse:
        """Score rows with the newest version."""
        raise AssertionError(_UNREACHABLE)

    @api.post(
        embeddings.PATH,
        responses={status: {"model": EmbeddingsError} for status in _ERRORS},
        tags=["predict"],
    )
    def embed(body: EmbeddingsRequest) -> EmbeddingsResponse:
        """Embed texts, for OpenAI's clients."""
        raise AssertionError(_UNREACHABLE)

    @api.post("/v2/models/{name}/versions/{version}/infer", responses=_ERRORS, tags=["predict"])
    def infer_with_version(name: str, version: str, body: InferRequest) -> InferResponse:
        """Run tensors through a given version."""
        raise AssertionError(_UNREACHABLE)

    @api.post("/v2/models/{name}/infer", responses=_ERRORS, tags=["predict"])
    def infer(name: str, body: InferRequest) -> InferResponse:
        """Run tensors through the newest version. They may be JSON or binary, both ways."""
        raise AssertionError(_UNREACHABLE)
