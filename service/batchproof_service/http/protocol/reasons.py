"""`:explain`: the body of `:predict`, and its answers with their reasons."""

from typing import Annotated, Any
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Meta

from batchproof.errors import BatchproofError, DeviceError
from batchproof.explain.explainer import Explainer
from batchproof.serving import Settings
from batchproof.tensors import Tensors, count_rows, join, take
from batchproof_service.errors import HttpError
from batchproof_service.http.body import Headers
from batchproof_service.http.protocol import instances
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.models.served import ServedModel

_EXPLAINERS = WeakKeyDictionary[ServedModel, Explainer]()


class Response(instances.Response, gc=False):
    """An answer for each row, in order, with its reasons, and the model that gave them."""

    predictions: Annotated[
        list[dict[str, Any]],
        Meta(
            description="Each is the answer of `:predict`, and two more keys. `reasons` has each "
            "`column`, its `value`, its `reference` and its `contribution`. `explained` names the "
            "`score`, and gives it `at_row` and `at_reference`."
        ),
    ]


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    explainer = _explainer(model)
    inputs = instances.parse(body, headers, model, settings).inputs
    rows = count_rows(inputs)
    _check_size(rows, explainer, settings)

    def reply(outputs: Tensors) -> Reply:
        real, made_up = take(outputs, slice(rows)), take(outputs, slice(rows, None))
        answers = explainer.answers(inputs, real, made_up)
        response = Response(answers, model.name, model.version, model.model_hash)
        return msgspec.json.encode(response), [JSON]

    return Call(join([inputs, explainer.make_up(inputs)]), reply, real=rows)


def _explainer(model: ServedModel) -> Explainer:
    if model not in _EXPLAINERS:
        try:
            _EXPLAINERS[model] = Explainer(model.scorer)
        except DeviceError:
            raise
        except BatchproofError as error:
            raise HttpError(400, str(error)) from None
    return _EXPLAINERS[model]


def _check_size(rows: int, explainer: Explainer, settings: Settings) -> None:
    each = 1 + explainer.made_up_rows
    size = each * explainer.row_bytes
    most = min(settings.max_rows // each, settings.max_body_bytes // size)
    if rows > most:
        remedy = f"Send at most {most:,} at a time" if most else "Raise the server's limits"
        raise HttpError(
            413,
            f"Explaining a row takes {each:,} rows and {size:,} bytes, and a request may have "
            f"{settings.max_rows:,} rows and {settings.max_body_bytes:,} bytes. This one asks for "
            f"{rows:,}. {remedy}, or use `batchproof predict --reasons`.",
        )
