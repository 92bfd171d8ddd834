"""`:explain`: the body of `:predict`, and its answers with their reasons."""

from typing import Annotated, Any
from weakref import WeakKeyDictionary

from msgspec import Meta

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError, DeviceError
from batchproof.explain.explainer import Explainer
from batchproof.serving import Settings
from batchproof_service.errors import HttpError
from batchproof_service.http.protocol import instances
from batchproof_service.http.protocol.call import Call, Headers, Reply, Route, long_list, to_json
from batchproof_service.http.protocol.decoding import decode
from batchproof_service.models.queue import Run
from batchproof_service.models.served import ServedModel

# What a column's reason and a row's `explained` take, as Python's values while they wait.
_REASON_BYTES, _EXPLAINED_BYTES = 400, 1000
_EXPLAINERS = WeakKeyDictionary[ServedModel, Explainer]()


class Request(instances.Request, gc=False, rename={"explain_class": "class"}):
    """Rows to score and explain."""

    explain_class: Annotated[
        str | int | None, Meta(description="The class to explain, if not the predicted one.")
    ] = None
    summarize: Annotated[
        bool, Meta(description="Add `reasons_summary`: which reasons a person should be told.")
    ] = False


class Response(instances.Response, gc=False):
    """An answer for each row, in order, with its reasons, and the model that gave them."""

    predictions: Annotated[
        list[dict[str, Any]],
        Meta(
            description="Each is the answer of `:predict`, and two more keys. `reasons` has each "
            "`column`, its `value`, its `reference` and its `contribution`. `explained` names the "
            "`score`, and gives it `at_row` and `at_reference`. If it is an `estimate`, each "
            "reason has an `error`, and the first `settled` reasons are sure of their place."
        ),
    ]


class Explain(instances.Predict):
    """Its reasons are worked out first. Its rows then join a run, and are recorded as usual."""

    summarize: bool = False

    def explain(self) -> None:
        info, explainer, inputs = self.info, _explainer(self.model), self.tensors()
        info.explained = explainer.explain(inputs, info.explain_class)
        if self.summarize:
            explainer.summarize(inputs, info.explained, info.explain_class)

    def reply(self, run: Run, rows: slice) -> Reply:
        answers = self.info.explained or ()
        return self.written(long_list(self.shortened([answer]) for answer in answers))

    def row_bytes(self, outputs: list[TensorSpec]) -> int:
        names = self.model.scorer.schema.names
        reasons = len(to_json(names)) + len(names) * _REASON_BYTES + _EXPLAINED_BYTES
        if self.summarize:  # It has three lists of names.
            reasons += 3 * len(to_json(names))
        return super().row_bytes(outputs) + reasons


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    each = 1 + _explainer(model).made_up_rows
    request, text = decode(body, Request, "instances", settings)
    call = instances.read(Explain, request, text, model, settings)
    if call.info.rows > (most := settings.max_rows // each or 1):
        raise HttpError(
            413,
            f"Explaining a row takes {each:,} rows, and a request may have {settings.max_rows:,}. "
            f"This one asks for {call.info.rows:,}. Send at most {most:,} at a time, or use "
            "`batchproof predict --reasons`.",
        )
    call.info.explain_class, call.summarize = request.explain_class, request.summarize
    return call


def _explainer(model: ServedModel) -> Explainer:
    if model not in _EXPLAINERS:
        try:
            _EXPLAINERS[model] = Explainer(model.scorer)
        except DeviceError:
            raise
        except BatchproofError as error:
            raise HttpError(400, str(error)) from None
    return _EXPLAINERS[model]


ROUTES = [
    Route(
        "/v1/models/MODEL:explain",
        "Score rows, and give the reasons",
        parse,
        Request,
        Response,
        slow=True,
    )
]
