"""`/v1/rerank` and `/v2/rerank`, as Cohere's clients send and read them."""

from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from batchproof.bundle.manifest import TensorSpec
from batchproof.schema.text_input import TextInput, Tokens
from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol.call import JSON, Call, Headers, Reply, Route, to_json
from batchproof_service.http.protocol.decoding import StrictStruct, decode
from batchproof_service.http.protocol.rows import Rows, check_row_count, row_batches
from batchproof_service.http.protocol.structure import LongList
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Run
from batchproof_service.models.served import ServedModel

_RESULT_BYTES = 96
# The query is tokenised and logged once for each document, so a small body could make much text.
_QUERY_CHARACTERS = 2**23


class Document(msgspec.Struct, gc=False):
    """Cohere allows other keys, and likewise ranks by `text` alone."""

    text: str


class RerankRequest(StrictStruct):
    """A query, and the documents to order by how well they answer it."""

    model: Annotated[str, Meta(description="NAME, or NAME/versions/V.")]
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool | None = None
    priority: Annotated[int | None, Meta(description="Cohere's. It has no effect.")] = None
    # Cohere has these too. They would change the answer, and so they are refused.
    rank_fields: list[str] | None = None
    max_chunks_per_doc: int | None = None
    max_tokens_per_doc: int | None = None
    relevant_spans: Any = None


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


class Rerank(Call, kw_only=True):
    request: RerankRequest
    documents: list[Document]
    shown_bytes: int  # of the documents in the answer

    def reply(self, run: Run, rows: slice) -> Reply:
        model, request = self.model, self.request
        scores = run.outputs[model.manifest.outputs[0].name][rows].ravel()
        cut = set(run.inputs.truncated if isinstance(run.inputs, Tokens) else ())
        shown = request.return_documents
        results = [
            Result(i, float(scores[i]), self.documents[i] if shown else None, i in cut)
            for i in np.argsort(-scores, kind="stable")[: request.top_n].tolist()
        ]
        return to_json(RerankResponse(results, model.name, model.version, model.model_hash)), [JSON]

    def row_bytes(self, outputs: list[TensorSpec]) -> int:
        return _RESULT_BYTES + self.shown_bytes // self.info.rows


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    schema, output = model.scorer.schema, model.manifest.outputs[0]
    if not isinstance(schema, TextInput) or schema.text.pairs is False or output.size != 1:
        raise HttpError(400, f"Model {model.name!r} does not give one score for a pair of texts.")
    request, text = decode(body, RerankRequest, "documents", settings)
    for name in ("rank_fields", "max_chunks_per_doc", "max_tokens_per_doc", "relevant_spans"):
        if getattr(request, name) not in (None, ["text"]):
            raise HttpError(400, f"`{name}` is not supported. Leave it out.")
    rows: Rows = request.documents if text is None else LongList(text)
    count = check_row_count(len(rows), settings)
    if count > (most := _QUERY_CHARACTERS // (len(request.query) or 1)):
        raise HttpError(413, f"So long a query can be paired with at most {most:,} documents.")
    given = chain.from_iterable(row_batches(rows, model, list[str | Document]))
    documents = [Document(x) if isinstance(x, str) else x for x in given]
    pairs = [(request.query, document.text) for document in documents]
    info, encode = RequestInfo("", count, pairs), model.scorer.encode
    shown = len(to_json(documents)) if request.return_documents else 0
    return Rerank(
        info, pairs, encode, model=model, request=request, documents=documents, shown_bytes=shown
    )


ROUTES = [
    Route(
        path,
        "Order documents, for Cohere's clients",
        parse,
        RerankRequest,
        RerankResponse,
        slow=True,
    )
    for path in ("/v1/rerank", "/v2/rerank")
]
