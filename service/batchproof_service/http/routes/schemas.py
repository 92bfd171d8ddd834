"""The bodies of FastAPI's routes, as the OpenAPI document shows them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from batchproof.bundle.manifest import Arithmetic, Precision


class Body(BaseModel):
    model_config = ConfigDict(protected_namespaces=())


class Error(Body):
    error: str


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error} for status in statuses}


class IndexRequest(Body):
    model_config = ConfigDict(extra="forbid")

    ready: bool = False


class TensorMetadata(Body):
    name: str
    datatype: str
    shape: list[int]


class ServerMetadata(Body):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(Body):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    model_version: str
    model_hash: str
    arithmetic: Arithmetic
    precision: Precision
    promise: str
    device: str
    notes: list[str]
    table: dict[str, Any] | None = Field(description="The columns, and a trained model's classes.")
    prediction: dict[str, Any] | None = Field(description="An imported model's classes.")
    text: dict[str, Any] | None = Field(description="A text model's prompts and dimensions.")
    image: dict[str, Any] | None = Field(description="How a model of images prepares a file.")


class ListedModel(Body):
    name: str
    serving: ModelMetadata | None
    promoted: str | None = Field(description="The promoted version. With none, the newest serves.")
    waiting: list[str] = Field(description="Versions newer than it that were never promoted.")
    problems: dict[str, str] = Field(description="Why a version is not served, by its number.")


class OpenAiModel(Body):
    id: str
    object: Literal["model"] = "model"
    created: int = Field(default=0, description="Always 0.")
    owned_by: str = "batchproof"


class ModelList(Body):
    models: list[ListedModel]
    object: Literal["list"] = "list"
    data: list[OpenAiModel] = Field(description="The models that serve, for OpenAI's clients.")
