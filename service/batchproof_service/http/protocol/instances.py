"""`:predict`: rows in, an answer for each out."""

import struct
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import astuple

from batchproof.serving import Settings
from batchproof.tensors import Tensors
from batchproof_service.http.body import Headers
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.http.protocol.decoding import WHOLE, decode, decode_around
from batchproof_service.http.protocol.floats import floats_of
from batchproof_service.http.protocol.rows import check_row_count, encode_batches, row_batches
from batchproof_service.http.protocol.structure import LongList, check_depth
from batchproof_service.models.served import ServedModel

_FLAT_ROWS_DEPTH = 3
_ENCODER = msgspec.json.Encoder()


class Request(msgspec.Struct, gc=False):
    """Rows to score."""

    instances: Annotated[
        list[Any],
        Meta(
            description="Each row as an object by column or input name, or as a list. "
            "With a tokenizer: a text, or a list of two.",
            extra_json_schema={"minItems": 1},
        ),
    ]
    prompt_name: Annotated[str | None, Meta(description="A prompt to put before each text.")] = None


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


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    if len(body) > WHOLE:
        inputs = _encode_large(body, model, settings)
    else:
        inputs = _encode_floats(body, model, settings) or _encode_any(body, model, settings)
    return Call(inputs, partial(_reply, model, inputs))


def _encode_floats(body: bytes, model: ServedModel, settings: Settings) -> Tensors | None:
    """The short way. It refuses nothing: what it cannot take, `_encode_any` takes or explains."""
    floats = floats_of(model)
    if floats is None or floats.instances is None or settings.max_depth < _FLAT_ROWS_DEPTH:
        return None
    packed = []
    try:
        for row in floats.instances.decode(body).instances:
            packed.append(floats.pack(*(row if type(row) is list else astuple(row))))
    except (ValueError, OverflowError, struct.error, msgspec.DecodeError):
        return None
    if not 0 < len(packed) <= settings.max_rows:
        return None
    return {floats.name: np.ndarray([len(packed), *floats.shape], floats.dtype, b"".join(packed))}


def _encode_any(body: bytes, model: ServedModel, settings: Settings) -> Tensors:
    request = decode(body, Request, settings)
    check_row_count(len(request.instances), settings)
    return model.scorer.encode(request.instances, request.prompt_name)


def _encode_large(body: bytes, model: ServedModel, settings: Settings) -> Tensors:
    check_depth(body, settings)
    request, listed = decode_around(body, Request, "instances")
    rows, encode = LongList(listed), partial(model.scorer.encode, prompt_name=request.prompt_name)
    check_row_count(rows.count, settings)
    return encode_batches(row_batches(rows, model, list[Any]), rows.count, encode)


def _reply(model: ServedModel, inputs: Tensors, outputs: Tensors) -> Reply:
    answers = model.scorer.answers(inputs, outputs)
    return _ENCODER.encode(Response(answers, model.name, model.version, model.model_hash)), [JSON]
