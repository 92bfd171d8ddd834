"""The bodies of FastAPI's answers, as the OpenAPI document shows them."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from batchproof.bundle.manifest import Arithmetic


class Schema(BaseModel):
    model_config = ConfigDict(protected_namespaces=())


class Error(Schema):
    error: str


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error} for status in statuses}


class TensorMetadata(Schema):
    name: str
    datatype: str
    shape: list[int]


class ServerMetadata(Schema):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(Schema):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    model_version: str
    model_hash: str
    arithmetic: Arithmetic
    promise: str
    device: str
    notes: list[str]
    table: dict[str, Any] | None = Field(description="The columns, and a trained model's classes.")


class ListedModel(Schema):
    name: str
    serving: ModelMetadata | None
    promoted: str | None = Field(description="The promoted version. With none, the newest serves.")
    waiting: list[str] = Field(description="Versions newer than it that were never promoted.")
    problems: dict[str, str] = Field(description="Why a version is not served, by its number.")


class ModelList(Schema):
    models: list[ListedModel]
