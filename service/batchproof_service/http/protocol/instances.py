"""`:predict`: rows in, an answer for each out."""

from typing import Any

import msgspec

from batchproof.serving.settings import Settings
from batchproof.tensors import Tensors
from batchproof_service.http.body import Headers, check_row_count, decode_json
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.models.served import ServedModel


class _Request(msgspec.Struct, gc=False):
    instances: list[Any]


class _Response(msgspec.Struct, gc=False):
    predictions: list[dict[str, Any]]
    model_name: str
    model_version: str
    model_hash: str


_DECODER = msgspec.json.Decoder(_Request)


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    rows = decode_json(body, _DECODER, settings).instances
    check_row_count(len(rows), settings)
    inputs = model.scorer.encode(rows)

    def reply(outputs: Tensors) -> Reply:
        answers = model.scorer.answers(inputs, outputs)
        response = _Response(answers, model.name, model.version, model.model_hash)
        return msgspec.json.encode(response), [JSON]

    return Call(inputs, reply)
