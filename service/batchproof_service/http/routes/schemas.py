"""The bodies of requests and answers, as the OpenAPI document shows them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from batchproof.bundle.manifest import Arithmetic


class Schema(BaseModel):
    model_config = ConfigDict(protected_namespaces=())


class Error(Schema):
    error: str


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error} for status in statuses}


class PredictRequest(Schema):
    instances: list[Any] = Field(
        min_length=1,
        description="Each row as an object by column or input name, or as a list. "
        "With a tokenizer: a text, or a list of two.",
    )


class Prediction(Schema):
    model_config = ConfigDict(extra="allow")

    prediction: Any
    probabilities: Any = Field(None, description="By class, for a classifier trained here.")
    unseen: list[str] = Field([], description="Columns whose category training never saw.")
    truncated: bool = Field(False, description="Whether the text was cut to the longest length.")


class PredictResponse(Schema):
    predictions: list[Prediction]
    model_name: str
    model_version: str
    model_hash: str


class EmbeddingsRequest(Schema):
    model: str = Field(description="NAME, or NAME/versions/V.")
    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Refused unless it is the model's own.")


class Embedding(Schema):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    truncated: bool = False


class EmbeddingsResponse(Schema):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    model_version: str
    model_hash: str
    usage: dict[str, int]


class EmbeddingsError(Schema):
    error: dict[str, str | None] = Field(description="`message`, `type`, `param` and `code`.")


class TensorMetadata(Schema):
    name: str
    datatype: str
    shape: list[int]


class Tensor(TensorMetadata):
    data: list[Any] | None = Field(None, description="Flat or nested. Left out of a binary tensor.")
    parameters: dict[str, Any] | None = None


class RequestedOutput(Schema):
    name: str
    parameters: dict[str, Any] | None = None


class InferRequest(Schema):
    inputs: list[Tensor]
    outputs: list[RequestedOutput] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class InferResponse(Schema):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, str] = Field(description="Holds `model_hash`.")
    outputs: list[Tensor]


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
    problems: dict[str, str] = Field(description="Why a version is not served, by its number.")


class ModelList(Schema):
    models: list[ListedModel]
