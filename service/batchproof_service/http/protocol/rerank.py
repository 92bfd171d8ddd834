"""`/v1/rerank` and `/v2/rerank`, as Cohere's clients send and read them."""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from batchproof.schema.text_input import TextInput, Tokens
from batchproof.serving import Settings
from batchproof.tensors import Tensors
from batchproof_service.errors import HttpError
from batchproof_service.http.body import Headers
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.http.protocol.decoding import decode
from batchproof_service.http.protocol.rows import check_row_count
from batchproof_service.models.served import ServedModel

PATHS = ("/v1/rerank", "/v2/rerank")


class Document(msgspec.Struct, gc=False):
    text: str


class RerankRequest(msgspec.Struct, gc=False):
    """A query, and the documents to order by how well they answer it."""

    model: Annotated[str, Meta(description="NAME, or NAME/versions/V.")]
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None
    # Cohere has these, and they are refused.
    rank_fields: list[str] | None = None
    max_chunks_per_doc: int | None = None
    max_tokens_per_doc: int | None = None


class Result(msgspec.Struct, omit_defaults=True, gc=False):
    index: int
    relevance_score: Annotated[float, Meta(description="As the model's own library gives it.")]
    document: Document | None = None
    truncated: Annotated[bool, Meta(description="Whether the pair was cut.")] = False


class RerankResponse(msgspec.Struct, gc=False):
    """The best documents first. Those that tie keep their order."""

    results: list[Result]
    model: str
    model_version: str
    model_hash: str


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    schema, output = model.scorer.schema, model.manifest.outputs[0]
    if not isinstance(schema, TextInput) or schema.text.pairs is False or output.size != 1:
        raise HttpError(400, f"Model {model.name!r} does not give one score for a pair of texts.")
    request = decode(body, RerankRequest, settings)
    refuse_given(request, "rank_fields", "max_chunks_per_doc", "max_tokens_per_doc")
    check_row_count(len(request.documents), settings)
    documents = [Document(x) if isinstance(x, str) else x for x in request.documents]
    inputs = model.scorer.encode([(request.query, document.text) for document in documents])
    cut = set(inputs.truncated if isinstance(inputs, Tokens) else ())

    def reply(outputs: Tensors) -> Reply:
        scores = outputs[output.name].ravel()
        results = [
            Result(
                i, float(scores[i]), documents[i] if request.return_documents else None, i in cut
            )
            for i in np.argsort(-scores, kind="stable")[: request.top_n].tolist()
        ]
        response = RerankResponse(results, model.name, model.version, model.model_hash)
        return msgspec.json.encode(response), [JSON]

    return Call(inputs, reply)


def refuse_given(request: Any, *names: str) -> None:
    for name in names:
        if getattr(request, name) not in (None, ["text"]):
            raise HttpError(400, f"`{name}` is not supported. Leave it out.")
