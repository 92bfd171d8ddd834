"""`/v1/embeddings`, as OpenAI's clients send and read it."""

import base64
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import brief
from batchproof.schema.text_input import TextInput, Tokens
from batchproof.serving import Settings
from batchproof.tensors import Array, Tensors
from batchproof_service.errors import HttpError
from batchproof_service.http.body import Headers
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.http.protocol.decoding import WHOLE, decode, decode_around
from batchproof_service.http.protocol.rows import (
    check_row_count,
    decode_row,
    encode_batches,
    row_batches,
)
from batchproof_service.http.protocol.structure import LongList, check_depth
from batchproof_service.models.served import ServedModel

PATH = "/v1/embeddings"

# What --pooling calls its output, and what sentence-transformers' own exports call theirs.
_OUTPUTS = ("embedding", "sentence_embedding")
_LIST_OF_ROWS = re.compile(rb'\[\s*+["\[]')


class Request(msgspec.Struct, gc=False):
    """Texts to embed, and the model to do it."""

    model: Annotated[str, Meta(description="NAME, or NAME/versions/V.")]
    input: Annotated[
        str | list[str | int | list[int]],
        Meta(description="A text or a list of token ids, or a list of either."),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int | None, Meta(description="Refused unless it is the model's own.")] = (
        None
    )


class Embedding(msgspec.Struct, omit_defaults=True, gc=False):
    """One text's vector. As base64, it is little-endian float32."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    truncated: Annotated[bool, Meta(description="Whether the text was cut.")] = False


class Response(msgspec.Struct, gc=False):
    """An embedding for each text, in order."""

    object: Literal["list"]
    data: list[Embedding]
    model: str
    model_version: str
    model_hash: str
    usage: Annotated[dict[str, int], Meta(description="`prompt_tokens` and `total_tokens`.")]


class _Addressee(msgspec.Struct, gc=False):
    model: str


def addressee(body: bytes, settings: Settings) -> tuple[str, str | None]:
    """The name and version that `model` gives, as NAME or NAME/versions/V."""
    if len(body) <= WHOLE:
        request = decode(body, _Addressee, settings)
    else:
        check_depth(body, settings)
        request, _ = decode_around(body, _Addressee, None)
    name, _, version = request.model.partition("/versions/")
    return name, version or None


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    tokenizer, output = model.scorer.schema, _embedding(model)
    if not isinstance(tokenizer, TextInput) or output is None:
        raise HttpError(
            400,
            f"Model {model.name!r} does not turn texts into embeddings. Export it with --tokenizer "
            "and --pooling, or use :predict.",
        )
    request, count, batches = _read(body, model, settings)
    if request.dimensions not in (None, output.size):
        raise HttpError(
            400,
            f"The model's embeddings have {output.size} dimensions, and cannot be given with "
            f"{brief(request.dimensions)}. Leave `dimensions` out.",
        )
    check_row_count(count, settings)
    inputs = encode_batches(batches, count, tokenizer.encode_rows)
    model.scorer.schema.check(inputs)
    tokens = sum(map(len, inputs[tokenizer.roles["ids"].name]))

    def written(vector: Array) -> Any:
        if request.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def reply(outputs: Tensors) -> Reply:
        cut = set(inputs.truncated if isinstance(inputs, Tokens) else ())
        data = [
            Embedding("embedding", index, written(vector), index in cut)
            for index, vector in enumerate(outputs[output.name])
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        response = Response("list", data, model.name, model.version, model.model_hash, usage)
        return msgspec.json.encode(response), [JSON]

    return Call(inputs, reply)


def error_object(error: HttpError) -> dict[str, str | None]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
    return {"message": str(error), "type": kind, "param": None, "code": code.get(error.status)}


def _read(
    body: bytes, model: ServedModel, settings: Settings
) -> tuple[Request, int, Iterable[list[Any]]]:
    """The request, the number of its rows, and those rows in batches."""
    if len(body) <= WHOLE:
        request = decode(body, Request, settings)
        given = request.input
    else:
        check_depth(body, settings)
        request, text = decode_around(body, Request, "input")
        if _LIST_OF_ROWS.match(text):
            listed = LongList(text)
            return request, listed.count, row_batches(listed, model, list[str | list[int]])
        given = decode_row(text, model, 0, str | list[str | int | list[int]])
    rows = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
    return request, len(rows), [rows]


def _embedding(model: ServedModel) -> TensorSpec | None:
    vectors = (s for s in model.manifest.outputs if len(s.shape) == 1 and not s.is_open)
    return next((spec for spec in vectors if spec.name in _OUTPUTS), None)
