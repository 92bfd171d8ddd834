"""`:predict`: rows in, an answer for each out."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import counted
from batchproof.schema.answers import Answer, class_output
from batchproof.schema.top_k import TopK
from batchproof.serving import Settings
from batchproof.tensors import Tensors, count_rows, join, split
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol.call import (
    JSON,
    VALUES_AT_ONCE,
    Call,
    Headers,
    Reply,
    Route,
    json_bytes,
    long_list,
    to_json,
)
from batchproof_service.http.protocol.decoding import StrictStruct, decode, decode_as
from batchproof_service.http.protocol.images import check_image_count
from batchproof_service.http.protocol.numbers import FEWEST_BYTES, decode_raw, read_numbers
from batchproof_service.http.protocol.rows import (
    Rows,
    as_sent,
    check_row_count,
    encode_batches,
    row_batches,
)
from batchproof_service.http.protocol.structure import LongList
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Run
from batchproof_service.models.served import ServedModel

_KEYS_BYTES = 64


class Request(StrictStruct):
    """Rows to score."""

    instances: Annotated[
        list[Any],
        Meta(
            description="Each row as an object by column or input name, or as a list. "
            "With a tokenizer: a text, or a list of two. "
            'An image: {"b64": "..."}.',
            extra_json_schema={"minItems": 1},
        ),
    ]
    prompt_name: Annotated[str | None, Meta(description="A prompt to put before each text.")] = None
    row_ids: Annotated[
        list[Annotated[str, Meta(min_length=1, max_length=256)] | int] | None,
        Meta(description="Your own key for each row, which the decision log records."),
    ] = None
    top_k: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Keep only a classifier's best classes, best first."),
    ] = None


class _RawRequest(Request):
    instances: msgspec.Raw  # type: ignore[assignment]


class Response(msgspec.Struct, gc=False):
    """An answer for each row, in order, and the model that gave them."""

    predictions: Annotated[
        list[dict[str, Any]],
        Meta(
            description="Each has `prediction`. A classifier trained here adds `probabilities` by "
            "class, and an imported model each output by name, with `class_probabilities` if "
            "its classes have names. `unseen` lists the columns whose "
            "category training never saw, and `out_of_range` those whose number is far outside "
            "training's range. `truncated` marks a text that was cut."
        ),
    ]
    model_name: str
    model_version: str
    model_hash: str


class Predict(Call):
    top_k: TopK | None = None

    def reply(self, run: Run, rows: slice) -> Reply:
        model = self.model
        if self.info.rows * model.output_size > VALUES_AT_ONCE:  # Such a run is not shared.
            return self.written(long_list(self._in_parts(run)))
        return self.written(self.shortened(run.answers(model.scorer)[rows]))

    def shortened(self, answers: list[Answer]) -> list[Answer]:
        return self.top_k.answers(answers) if self.top_k else answers

    def written(self, answers: list[Answer]) -> Reply:
        model = self.model
        return to_json(Response(answers, model.name, model.version, model.model_hash)), [JSON]

    def row_bytes(self, outputs: list[TensorSpec]) -> int:
        """The first output is also the `prediction`, and a class's score follows its name."""
        named = class_output(self.model.scorer.output)
        classes = len(to_json(named.classes if named else ()))
        return sum(map(json_bytes, [outputs[0], *outputs])) + 2 * classes + _KEYS_BYTES

    def _in_parts(self, run: Run) -> Iterator[list[Answer]]:
        scorer, row = self.model.scorer, 0
        doubts = run.doubts(scorer)
        for outputs in split(run.outputs, VALUES_AT_ONCE // self.model.output_size or 1):
            answers = self.shortened(scorer.output.answers(outputs))
            for answer in answers:
                answer |= doubts.get(row, {})
                row += 1
            yield answers


P = TypeVar("P", bound=Predict)


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    if len(body) >= FEWEST_BYTES and (found := _decode_matrix(body, model, settings)):
        raw, inputs = found
        call = _call(Predict, raw, count_rows(inputs), model, settings)
        if settings.decision_log:
            call.info.sent = decode_as(memoryview(raw.instances), list[msgspec.Raw])
        call.values, call.encode = [inputs], model.scorer.encode_flat
        return call
    request, text = decode(body, Request, "instances", settings)
    return read(Predict, request, text, model, settings)


def read(
    kind: type[P], request: Request, text: memoryview | None, model: ServedModel, settings: Settings
) -> P:
    rows: Rows = request.instances if text is None else LongList(text)
    call = _call(kind, request, len(rows), model, settings)
    call.info.sent = as_sent(rows, settings)
    if model.manifest.image:
        call.values = [row for batch in row_batches(rows, model, list[Any]) for row in batch]
        call.has_files = True
    elif isinstance(rows, list):
        call.values = rows
    else:
        inputs = encode_batches(row_batches(rows, model, list[Any]), len(rows), call.encode)
        call.values, call.encode = [inputs], join
    return call


def _call(kind: type[P], request: Request, rows: int, model: ServedModel, settings: Settings) -> P:
    """A call with the request's options, checked, and with no values yet."""
    check_row_count(rows, settings)
    ids, prompt = request.row_ids, request.prompt_name
    if ids is not None and len(ids) != rows:
        sizes = f"{counted(rows, 'row')} and {counted(len(ids), 'row id')}"
        raise HttpError(400, f"The request has {sizes}. Give one for each row.")
    if model.manifest.image:
        check_image_count(rows, model, settings)
    call = kind(RequestInfo("", rows, None, ids), [], model.scorer.encode, model)
    if request.top_k is not None:
        call.top_k = TopK(model.scorer.output, request.top_k)
    if prompt is not None:
        call.info.prompt_name = prompt
        call.encode = partial(model.scorer.encode, prompt_name=prompt)
    return call


def _decode_matrix(
    body: bytes, model: ServedModel, settings: Settings
) -> tuple[_RawRequest, Tensors] | None:
    """The request and its unchecked inputs, if its rows are a plain matrix of numbers."""
    spec = model.numeric_input
    if spec is None or len(spec.shape) != 1 or body.rfind(b"{") > 0:  # It has rows by name.
        return None
    request = decode_raw(body, _RawRequest, settings)
    if request is None or request.prompt_name is not None:
        return None
    matrix = read_numbers(request.instances, spec.size)
    return None if matrix is None or matrix.ndim != 2 else (request, {spec.name: matrix})


ROUTES = [Route("/v1/models/MODEL:predict", "Score rows", parse, Request, Response)]
