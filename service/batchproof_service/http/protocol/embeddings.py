"""`/v1/embeddings`, as OpenAI's clients send and read it."""

import base64
from typing import Any, Literal

import msgspec

from batchproof.bundle.manifest import TensorSpec
from batchproof.columns.answers import TRUNCATED
from batchproof.errors import brief
from batchproof.serving.settings import Settings
from batchproof.tensors import Array, Tensors
from batchproof_service.errors import HttpError
from batchproof_service.http.body import Headers, check_row_count, decode_json
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.models.served import ServedModel

PATH = "/v1/embeddings"

# What --pooling calls its output, and what sentence-transformers' own exports call theirs.
_OUTPUTS = ("embedding", "sentence_embedding")


class _Addressee(msgspec.Struct, gc=False):
    model: str


class _Request(msgspec.Struct, gc=False):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


_ADDRESSEE = msgspec.json.Decoder(_Addressee)
_DECODER = msgspec.json.Decoder(_Request)


def addressee(body: bytes, settings: Settings) -> tuple[str, str | None]:
    """The name and version that `model` gives, as NAME or NAME/versions/V."""
    name, _, version = decode_json(body, _ADDRESSEE, settings).model.partition("/versions/")
    return name, version or None


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    tokenizer, output = model.scorer.codec.tokenizer, _embedding(model)
    if tokenizer is None or output is None:
        raise HttpError(
            400,
            f"Model {model.name!r} does not turn texts into embeddings. Export it with --tokenizer "
            "and --pooling, or use :predict.",
        )
    request = decode_json(body, _DECODER, settings)
    if request.dimensions not in (None, output.size):
        raise HttpError(
            400,
            f"The model's embeddings have {output.size} dimensions, and cannot be given with "
            f"{brief(request.dimensions)}. Leave `dimensions` out.",
        )
    given = request.input
    rows = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    check_row_count(len(rows), settings)
    inputs = tokenizer.encode_rows(rows)
    model.scorer.check(inputs)
    tokens = sum(map(len, inputs[tokenizer.inputs["ids"].name]))

    def written(vector: Array) -> Any:
        if request.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def reply(outputs: Tensors) -> Reply:
        data = [
            {"object": "embedding", "index": index, "embedding": written(vector)}
            for index, vector in enumerate(outputs[output.name])
        ]
        for row in inputs.truncated:
            data[row][TRUNCATED] = True
        response = {
            "object": "list",
            "data": data,
            "model": model.name,
            "model_version": model.version,
            "model_hash": model.model_hash,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return msgspec.json.encode(response), [JSON]

    return Call(inputs, reply)


def error_object(error: HttpError) -> dict[str, str | None]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
    return {"message": str(error), "type": kind, "param": None, "code": code.get(error.status)}


def _embedding(model: ServedModel) -> TensorSpec | None:
    vectors = (s for s in model.manifest.outputs if len(s.shape) == 1 and not s.is_open)
    return next((spec for spec in vectors if spec.name in _OUTPUTS), None)
