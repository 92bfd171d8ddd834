"""`/v1/embeddings`, as OpenAI's clients send and read it."""

import base64
import math
import re
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from batchproof.bundle.manifest import TensorSpec, Text
from batchproof.errors import InputError, brief
from batchproof.schema.text_input import TextInput, Tokens
from batchproof.serving import Settings
from batchproof.tensors import Array, Tensors, join
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol.call import (
    JSON,
    NUMBER_BYTES,
    Call,
    Headers,
    Reply,
    Route,
    long_list,
    to_json,
)
from batchproof_service.http.protocol.decoding import StrictStruct, decode
from batchproof_service.http.protocol.rows import (
    Rows,
    as_sent,
    check_row_count,
    decode_row,
    encode_batches,
    row_batches,
)
from batchproof_service.http.protocol.structure import LongList
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Run
from batchproof_service.models.served import ServedModel

PATH = "/v1/embeddings"

# What --pooling calls its output, and what sentence-transformers' own exports call theirs.
_OUTPUTS = ("embedding", "sentence_embedding")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_KEYS_BYTES = 80
_LIST_OF_ROWS = re.compile(rb'\[\s*+["\[]')


class Request(StrictStruct):
    """Texts to embed, and the model to do it."""

    model: Annotated[str, Meta(description="NAME, or NAME/versions/V.")]
    input: Annotated[
        str | list[str | int | list[int]],
        Meta(description="A text or a list of token ids, or a list of either."),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int | None, Meta(description="One that the model was trained for.")] = (
        None
    )
    prompt_name: Annotated[str | None, Meta(description="A prompt to put before each text.")] = None
    input_type: Annotated[str | None, Meta(description="query or document: picks a prompt.")] = None
    normalize: Annotated[bool | None, Meta(description="Scale each to a length of 1.")] = None
    truncate: Annotated[
        bool | str | None,
        Meta(description="With false or NONE, a text that is too long is refused."),
    ] = None
    user: Annotated[str | None, Meta(description="OpenAI's. It has no effect.")] = None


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


class Embed(Call, kw_only=True):
    output: str
    size: int
    normalise: bool
    as_base64: bool
    tokens: int
    cut: set[int]

    def reply(self, run: Run, rows: slice) -> Reply:
        data = long_list(
            [Embedding("embedding", index, self._written(vector), index in self.cut)]
            for index, vector in enumerate(run.outputs[self.output][rows, : self.size])
        )
        model, usage = self.model, {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        response = Response("list", data, model.name, model.version, model.model_hash, usage)
        return to_json(response), [JSON]

    def row_bytes(self, outputs: list[TensorSpec]) -> int:
        return _KEYS_BYTES + self.size * (6 if self.as_base64 else NUMBER_BYTES)

    def _written(self, vector: Array) -> Any:
        vector = _unit(vector) if self.normalise else vector
        if self.as_base64:
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    tokenizer, output = model.scorer.schema, _embedding(model)
    if not isinstance(tokenizer, TextInput) or output is None:
        raise HttpError(
            400,
            f"Model {model.name!r} does not turn texts into embeddings. Export it with --tokenizer "
            "and --pooling, or use :predict.",
        )
    request, rows = _read(body, model, settings)
    size, normalise = _shape(request, tokenizer.text, output.size)
    count, prompt = check_row_count(len(rows), settings), _prompt_name(request, tokenizer.text)
    batches = row_batches(rows, model, list[str | list[int]])
    inputs = encode_batches(batches, count, partial(_encode, tokenizer.prompted(prompt)))
    tokenizer.check(inputs)
    cut = set(inputs.truncated if isinstance(inputs, Tokens) else ())
    if not _may_truncate(request.truncate) and cut:
        raise InputError(f"The text is over {tokenizer.length.longest} tokens.", min(cut))
    return Embed(
        RequestInfo("", count, as_sent(rows, settings), prompt_name=prompt),
        [inputs],
        join,
        model=model,
        output=output.name,
        size=size,
        normalise=normalise,
        as_base64=request.encoding_format == "base64",
        tokens=sum(map(len, inputs[tokenizer.roles["ids"].name])),
        cut=cut,
    )


def _shape(request: Request, text: Text, own: int) -> tuple[int, bool]:
    """How many values to give, and whether they must be scaled to a length of 1 after the model."""
    if request.dimensions not in (None, own, *text.dimensions):
        trained = ", ".join(map(str, text.dimensions))
        raise HttpError(
            400,
            f"The model's embeddings have {own} dimensions, and cannot be given with "
            f"{brief(request.dimensions)}. "
            + (f"It was also trained for {trained}." if trained else "Leave `dimensions` out."),
        )
    if request.normalize is False and text.normalized:
        raise HttpError(400, "The model scales its own embeddings, so `normalize` cannot be false.")
    size = request.dimensions or own
    return size, size < own if text.normalized else bool(request.normalize)


def _unit(vector: Array) -> Array:
    """The squares of float32s are exact in float64, and `fsum` rounds once, on any machine."""
    wide = vector.astype(np.float64)
    return np.asarray(wide / (math.sqrt(math.fsum((wide * wide).tolist())) or 1.0), np.float32)


def _prompt_name(request: Request, text: Text) -> str | None:
    if request.input_type is None:
        return request.prompt_name
    if request.prompt_name is not None:
        raise HttpError(400, "Give `prompt_name` or `input_type`, not both.")
    kind = request.input_type.removeprefix("search_")
    alike = _DOCUMENT_PROMPTS if kind in _DOCUMENT_PROMPTS else ()
    return next(
        (x for x in (request.input_type, kind, *alike) if x in text.prompts), request.input_type
    )


def _may_truncate(asked: bool | str | None) -> bool:
    choices = {"none": asked is None, "false": False, "true": True, "end": True, "right": True}
    if str(asked).lower() not in choices:
        raise HttpError(
            400, f"A text can only lose its end, so `truncate` cannot be {brief(asked)}."
        )
    return choices[str(asked).lower()]


def _encode(schema: TextInput, rows: list[Any]) -> Tensors:
    """LangChain sends OpenAI's token ids, which would get a vector that means nothing."""
    start, end = schema.special_ids
    for index, ids in enumerate(rows):
        if not (isinstance(ids, list) and ids and all(isinstance(x, int) for x in ids)):
            continue
        ends = ids[: len(start)], ids[len(ids) - len(end) :]
        if ends != (start, end) or max(ids) > schema.largest_id:
            raise InputError(
                f"These token ids are not this model's, which start with {start}, end with {end} "
                f"and go up to {schema.largest_id}. Send the text itself. In LangChain, pass "
                "check_embedding_ctx_length=False to OpenAIEmbeddings.",
                index,
            )
    return schema.encode_rows(rows)


def error_object(error: HttpError) -> dict[str, str | None]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
    return {"message": str(error), "type": kind, "param": None, "code": code.get(error.status)}


def _read(body: bytes, model: ServedModel, settings: Settings) -> tuple[Request, Rows]:
    request, text = decode(body, Request, "input", settings)
    given = request.input
    if text is not None:
        if _LIST_OF_ROWS.match(text):
            return request, LongList(text)
        given = decode_row(text, model, 0, str | list[str | int | list[int]])
    if isinstance(given, str) or (given and isinstance(given[0], int)):
        return request, [given]
    return request, given


def _embedding(model: ServedModel) -> TensorSpec | None:
    vectors = (s for s in model.manifest.outputs if len(s.shape) == 1 and not s.is_open)
    return next((spec for spec in vectors if spec.name in _OUTPUTS), None)


ROUTES = [Route(PATH, "Embed texts, for OpenAI's clients", parse, Request, Response, error_object)]
