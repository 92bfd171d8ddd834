"""The Open Inference Protocol's `infer`, with its extension for binary tensors.

A binary body is a JSON header, whose length an HTTP header gives, and then each tensor's bytes.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from types import GeneratorType
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from batchproof.bundle.manifest import Length, TensorSpec
from batchproof.errors import InputError, brief
from batchproof.schema.image_input import B64, IMAGE
from batchproof.schema.nested import flatten
from batchproof.scorer import Flat
from batchproof.serving import TEXT, Settings
from batchproof.tensors import Array, Tensors, by_row, is_ragged, ragged
from batchproof_service.errors import HttpError
from batchproof_service.http.body import as_length
from batchproof_service.http.protocol import images
from batchproof_service.http.protocol.binary import numbers_from_bytes, texts_from_bytes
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
from batchproof_service.http.protocol.decoding import (
    AT_ONCE_BYTES,
    StrictStruct,
    decode,
    decode_all_but,
    decode_as,
)
from batchproof_service.http.protocol.numbers import FEWEST_BYTES, decode_raw, read_numbers
from batchproof_service.http.protocol.rows import check_row_count, encode_batches, row_batches
from batchproof_service.http.protocol.structure import LongList
from batchproof_service.models.decision_log import RequestInfo
from batchproof_service.models.queue import Run
from batchproof_service.models.served import ServedModel

HEADER_LENGTH = b"inference-header-content-length"

_BYTES = (b"content-type", b"application/octet-stream")
_NESTED = re.compile(rb"\[\s*+\[")
# Beyond the model's own inputs, a large request may list this many that export dropped.
_SPARE_INPUTS = 1024

_Refused = Annotated[Any, Meta(description="Refused.")]


class Parameters(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The options of the extension for binary tensors.

    The protocol lets a client send any others, such as a priority or a trace's id. Those that ask
    for another answer, or for something in the decision log, are refused.
    """

    binary_data_size: Annotated[int | None, Meta(description="A binary tensor's bytes.")] = None
    binary_data: Annotated[bool | None, Meta(description="Send this output as bytes.")] = None
    binary_data_output: Annotated[bool, Meta(description="Send every output as bytes.")] = False
    content_type: Annotated[Any, Meta(description="np, pd or str, which have no effect.")] = None
    classification: _Refused = None
    shared_memory_region: _Refused = None
    row_id: _Refused = None
    row_ids: _Refused = None
    prompt_name: _Refused = None
    top_k: _Refused = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("The classification and shared memory extensions are not supported")
        if self.content_type not in (None, "np", "pd", "str"):
            raise ValueError(f"The content_type {brief(self.content_type)} is not supported")
        if (self.row_id, self.row_ids, self.prompt_name, self.top_k) != (None,) * 4:
            raise ValueError("row_ids, prompt_name and top_k are only for :predict")


class Tensor(StrictStruct, omit_defaults=True):
    """An input or output, whose first axis counts rows."""

    name: str
    datatype: str
    shape: list[int]
    data: Annotated[
        list[Any] | None, Meta(description="Flat or nested. Left out of a binary tensor.")
    ] = None
    parameters: Parameters | None = None


class RequestedOutput(StrictStruct):
    """An output to send. If none is named, all are sent."""

    name: str
    parameters: Parameters | None = None


class Request(StrictStruct):
    """A tensor for each of the model's inputs."""

    inputs: list[Tensor]
    outputs: list[RequestedOutput] | None = None
    id: str | None = None
    parameters: Parameters | None = None
    model_name: Annotated[str | None, Meta(description="KServe's. The path decides.")] = None


class _RawTensor(Tensor):
    data: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


class _RawRequest(Request):
    inputs: tuple[_RawTensor]  # type: ignore[assignment]


class Response(msgspec.Struct, omit_defaults=True, gc=False):
    """The outputs, and the model that gave them."""

    model_name: str
    model_version: str
    parameters: Annotated[dict[str, str], Meta(description="Holds `model_hash`.")]
    outputs: list[Tensor]
    id: str | None = None


_NONE = Parameters()
_NO_BYTES = memoryview(b"")


class Infer(Call, kw_only=True):
    id: str | None
    wanted: dict[str, bool]  # the outputs to send, and for each whether as bytes

    def reply(self, run: Run, rows: slice) -> Reply:
        model, tensors, blobs = self.model, [], []
        for name, binary in self.wanted.items():
            array = run.outputs[name][rows]
            if model.manifest.length and is_ragged(array):
                if len({row.shape for row in array}) > 1:
                    raise InputError(
                        f"The rows of {name!r} differ in shape. Send one row a request."
                    )
                array = np.stack(list(array))
            tensor = Tensor(name, model.datatypes[name], [*array.shape])
            if binary:
                blobs.append(array.tobytes())
                tensor.parameters = Parameters(array.nbytes)
            elif array.size <= VALUES_AT_ONCE:
                tensor.data = array.ravel().tolist()
            else:
                parts = np.array_split(array.ravel(), array.size // VALUES_AT_ONCE)
                tensor.data = long_list(part.tolist() for part in parts)
            tensors.append(tensor)
        about = {"model_hash": model.model_hash}
        header = to_json(Response(model.name, model.version, about, tensors, self.id))
        if not blobs:
            return header, [JSON]
        return b"".join([header, *blobs]), [_BYTES, (HEADER_LENGTH, b"%d" % len(header))]

    def row_bytes(self, outputs: list[TensorSpec]) -> int:
        sent = [spec for spec in outputs if spec.name in self.wanted]
        return sum(s.row_bytes if self.wanted[s.name] else json_bytes(s) for s in sent)


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    if HEADER_LENGTH not in headers:
        request, binary = _decode(body, model, settings), _NO_BYTES
    elif length := _header_length(headers[HEADER_LENGTH], body):
        request, binary = _decode(body[:length], model, settings), memoryview(body)[length:]
    else:
        request, binary = _raw_request(body, model)
    if model.manifest.image and [tensor.name for tensor in request.inputs] == [IMAGE]:
        return _with_files(request, binary, model, settings)
    # A text that the model does not know leaves no trace in its tensor, so the log needs the text.
    sent: Tensors | None = {} if settings.decision_log and model.scorer.schema.text_inputs else None
    rows, values = _values(request.inputs, binary, model, settings, sent)
    info, wanted = RequestInfo("", rows, by_row(sent) if sent else None), _wanted(request, model)
    return Infer(info, [values], model.scorer.encode_flat, model, id=request.id, wanted=wanted)


def _decode(text: bytes, model: ServedModel, settings: Settings) -> Request:
    """A tensor's `data` is a list, an array of its plain numbers, or a `LongList`."""
    spec = model.numeric_input
    if spec and len(text) >= FEWEST_BYTES and (raw := decode_raw(text, _RawRequest, settings)):
        (tensor,) = raw.inputs
        numbers = read_numbers(tensor.data, spec.size)
        if numbers is not None and (numbers.ndim == 1 or len(spec.shape) == 1):
            tensor.data = numbers  # type: ignore[assignment]
            return raw
    request, inputs = decode(text, Request, "inputs", settings)
    if inputs is not None:
        request.inputs = _large_inputs(inputs, model)
    return request


def _with_files(
    request: Request, binary: memoryview, model: ServedModel, settings: Settings
) -> Call:
    (tensor,) = request.inputs
    count = images.check_image_count(
        images.count_images(tensor.datatype, tensor.shape), model, settings
    )
    size = (tensor.parameters or _NONE).binary_data_size
    if tensor.data is not None and size is None and not binary:
        sent = files = images.files_from_json(tensor.data, count)
    elif tensor.data is None and size is not None:
        files = images.files_from_bytes(binary, size, count)
        sent = [{B64: file} for file in files]  # The log writes bytes in base64.
    else:
        raise InputError(f"Input {IMAGE!r} needs either data or a binary_data_size.")
    return Infer(
        RequestInfo("", count, sent),
        files,
        model.scorer.encode,
        model=model,
        has_files=True,
        id=request.id,
        wanted=_wanted(request, model),
    )


def _raw_request(body: bytes, model: ServedModel) -> tuple[Request, memoryview]:
    """Triton's raw request has no header. Its body is the only input, and it gets bytes back."""
    (spec, datatype), *others = model.listed_inputs
    if others or spec.shape.count(-1) > 1 or (datatype == TEXT and spec.size > 1):
        raise InputError(
            "With an Inference-Header-Content-Length of 0, the body is the model's only input, "
            "and its size must settle its shape. This model needs a JSON header."
        )
    if datatype == TEXT:
        body, shape = len(body).to_bytes(4, "little") + body, [1, *spec.shape]
    else:
        count, rest = divmod(len(body), spec.row_bytes)
        if rest:
            raise InputError(
                f"With an Inference-Header-Content-Length of 0, the body is {spec.name!r} as "
                f"{datatype}, in a multiple of {spec.row_bytes} bytes, and it has {len(body)}."
            )
        shape = [1, *spec.at(count).shape] if spec.is_open else [count, *spec.shape]
    tensor = Tensor(spec.name, datatype, shape, None, Parameters(binary_data_size=len(body)))
    return Request([tensor], parameters=Parameters(binary_data_output=True)), memoryview(body)


def _large_inputs(text: memoryview, model: ServedModel) -> list[Tensor]:
    """Each tensor's data is left as a `LongList`."""
    count, tensors = len(LongList(text)), []
    if count > len(model.inputs) + _SPARE_INPUTS:
        raise _wrong_inputs(model)
    for item in decode_as(text, list[msgspec.Raw]):
        tensor, data = decode_all_but(memoryview(item), Tensor, "data")
        if len(item) - len(data) > AT_ONCE_BYTES // count:
            raise HttpError(
                413, f"The inputs take over {AT_ONCE_BYTES} bytes, not counting their data."
            )
        tensor.data = None if bytes(data[:4]) in (b"", b"null") else LongList(data)  # type: ignore[assignment]
        tensors.append(tensor)
    return tensors


def _values(
    tensors: list[Tensor],
    binary: memoryview,
    model: ServedModel,
    settings: Settings,
    sent: Tensors | None,
) -> tuple[int, dict[str, Flat]]:
    """The number of rows, and each input's values. `sent` is filled with them as they came."""
    inputs: dict[str, Flat] = {}
    rows, length = 0, model.manifest.length
    for tensor in tensors:
        given = spec = model.inputs.get(tensor.name)
        # Export drops an input that has no values, and a client may still send it.
        if spec is None and 0 in tensor.shape[1:]:
            continue
        if spec is None or tensor.name in inputs:
            raise _wrong_inputs(model)
        if length and spec.is_open:
            spec = _at_length(tensor, spec, length)
        count = check_row_count(_count_rows(tensor, spec, model), settings)
        if inputs and count != rows:
            raise InputError("The inputs have different numbers of rows.")
        rows, size = count, (tensor.parameters or _NONE).binary_data_size
        values: Any = tensor.data
        if (size is None) == (values is None):
            raise InputError(f"Input {spec.name!r} needs either data or a binary_data_size.")
        if size is not None:
            read = texts_from_bytes if tensor.datatype == TEXT else numbers_from_bytes
            values, binary = read(binary, size, rows, spec), binary[size:]
        elif isinstance(values, list):
            values = flatten(values, spec) if values and type(values[0]) is list else values
            _check_value_count(len(values), rows, spec)
        elif isinstance(values, LongList):
            values = _batches(values, rows, spec, model)
        else:
            _check_value_count(values.size, rows, spec)
            values = values.reshape(rows, *spec.shape)
        if sent is not None:
            values = list(chain(*values)) if isinstance(values, GeneratorType) else values
            kept = spec.rows_from(values) if isinstance(values, memoryview) else ragged(values)
            sent[spec.name] = kept.reshape(rows, *spec.shape)
        if isinstance(values, GeneratorType):  # of batches, which are never all held at once
            values = _encode(values, rows, spec, model)
        if spec is not given:
            values = ragged(model.scorer.tensor([values], spec))
        inputs[spec.name] = values
    if len(inputs) != len(model.inputs):
        raise _wrong_inputs(model)
    if binary:
        raise InputError(f"The body has {len(binary)} bytes that belong to no input.")
    return rows, inputs


def _wrong_inputs(model: ServedModel) -> InputError:
    names = [spec.name for spec, _ in model.listed_inputs]
    return InputError(f"The model takes the inputs {names}, each once.")


def _header_length(text: bytes, body: bytes) -> int:
    length = as_length(text)
    if length is None or length > len(body):
        raise InputError("Inference-Header-Content-Length must be a length within the body.")
    return length


def _at_length(tensor: Tensor, spec: TensorSpec, length: Length) -> TensorSpec:
    """The spec of this request's rows, which all have one length."""
    shape = tuple(tensor.shape[1:])
    size = shape[spec.shape.index(-1)] if len(shape) == len(spec.shape) else 0
    if shape != spec.at(size).shape or not length.shortest <= size <= length.longest:
        raise InputError(
            f"Input {spec.name!r} takes the shape {[-1, *spec.shape]}, with a length from "
            f"{length.shortest} to {length.longest}, and was sent as {brief(tensor.shape)}."
        )
    return spec.at(size)


def _count_rows(tensor: Tensor, spec: TensorSpec, model: ServedModel) -> int:
    datatype = model.input_datatypes[spec.name]
    if not spec.shape and tensor.shape[1:] == [1]:  # as /config describes a row of one value
        tensor.shape = tensor.shape[:1]
    elif spec.shape == (1,) and len(tensor.shape) == 1:
        tensor.shape = [*tensor.shape, 1]
    if tensor.datatype != datatype:
        raise InputError(f"Input {spec.name!r} takes {datatype}, not {brief(tensor.datatype)}.")
    if not tensor.shape or tuple(tensor.shape[1:]) != spec.shape:
        raise InputError(
            f"Input {spec.name!r} takes the shape {[-1, *spec.shape]}, and was sent as "
            f"{brief(tensor.shape)}."
        )
    return tensor.shape[0]


def _batches(
    data: LongList, rows: int, spec: TensorSpec, model: ServedModel
) -> Iterator[list[Any]]:
    """A large tensor's values, flat, in batches of whole rows."""
    nested = _NESTED.match(data.text)
    _check_value_count(len(data) * (spec.size if nested else 1), rows, spec)
    values: list[Any] = []
    for batch in row_batches(data, model, list[Any]):
        values += flatten(batch, spec) if nested else batch
        if whole := len(values) - len(values) % spec.size:
            yield values[:whole]
            del values[:whole]
        # Lists among flat values would otherwise pile up, unchecked, until they made a row.
        if not {list, dict}.isdisjoint(map(type, values[-len(batch) :])):
            raise InputError(f"The data of {spec.name!r} must be flat, or nested as its shape is.")


def _check_value_count(count: int, rows: int, spec: TensorSpec) -> None:
    if count != rows * spec.size:
        raise InputError(
            f"The shape of {spec.name!r} says {rows * spec.size} values, and its data has {count}."
        )


def _encode(batches: Iterable[list[Any]], rows: int, spec: TensorSpec, model: ServedModel) -> Array:
    def encode(values: list[Any]) -> Tensors:
        return {spec.name: model.scorer.schema.encode_flat(values, spec)}

    return encode_batches(batches, rows, encode)[spec.name]


def _wanted(request: Request, model: ServedModel) -> dict[str, bool]:
    """The outputs to send, and for each whether to send it as bytes."""
    names, default = model.datatypes, (request.parameters or _NONE).binary_data_output
    if not request.outputs:
        return dict.fromkeys(names, default)
    wanted = {}
    for output in request.outputs:
        options = output.parameters or _NONE
        if output.name not in names:
            raise InputError(f"The model has the outputs {[*names]}, and no {brief(output.name)}.")
        wanted[output.name] = default if options.binary_data is None else options.binary_data
    return wanted


ROUTES = [
    Route("/v2/models/MODEL/infer", "Run tensors, as JSON or binary", parse, Request, Response)
]
