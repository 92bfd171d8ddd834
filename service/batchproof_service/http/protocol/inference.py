"""The Open Inference Protocol's `infer`, with its extension for binary tensors.

A binary body is a JSON header, whose length an HTTP header gives, and then each tensor's bytes.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from batchproof.bundle.manifest import Length, TensorSpec
from batchproof.errors import InputError, brief
from batchproof.schema.nested import flatten
from batchproof.serving import TEXT, Settings
from batchproof.tensors import Array, Tensors, is_ragged, ragged
from batchproof_service.errors import HttpError
from batchproof_service.http.body import Headers, as_length
from batchproof_service.http.protocol.binary import array_from_bytes, texts_from_bytes
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.http.protocol.decoding import WHOLE, decode, decode_around, decode_as
from batchproof_service.http.protocol.floats import floats_of
from batchproof_service.http.protocol.rows import check_row_count, encode_batches, row_batches
from batchproof_service.http.protocol.structure import LongList, check_depth
from batchproof_service.models.served import ServedModel

HEADER_LENGTH = b"inference-header-content-length"

_BYTES = (b"content-type", b"application/octet-stream")
_NESTED = re.compile(rb"\[\s*+\[")
# Beyond the model's own inputs, a large request may list this many that export dropped.
_SPARE_INPUTS = 1024


class Parameters(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The options of the extension for binary tensors. Others are ignored."""

    binary_data_size: Annotated[int | None, Meta(description="A binary tensor's bytes.")] = None
    binary_data: Annotated[bool | None, Meta(description="Send this output as bytes.")] = None
    binary_data_output: Annotated[bool, Meta(description="Send every output as bytes.")] = False
    # Triton's extensions that change what is sent. Ignoring them would give a wrong answer.
    classification: Annotated[int, Meta(description="Refused.")] = 0
    shared_memory_region: Annotated[str, Meta(description="Refused.")] = ""


class Tensor(msgspec.Struct, omit_defaults=True, gc=False):
    """An input or output, whose first axis counts rows."""

    name: str
    datatype: str
    shape: list[int]
    data: Annotated[
        list[Any] | None, Meta(description="Flat or nested. Left out of a binary tensor.")
    ] = None
    parameters: Parameters | None = None


class RequestedOutput(msgspec.Struct, gc=False):
    """An output to send. If none is named, all are sent."""

    name: str
    parameters: Parameters | None = None


class Request(msgspec.Struct, gc=False):
    """A tensor for each of the model's inputs."""

    inputs: list[Tensor]
    outputs: list[RequestedOutput] | None = None
    id: str | None = None
    parameters: Parameters | None = None


class Response(msgspec.Struct, omit_defaults=True, gc=False):
    """The outputs, and the model that gave them."""

    model_name: str
    model_version: str
    parameters: Annotated[dict[str, str], Meta(description="Holds `model_hash`.")]
    outputs: list[Tensor]
    id: str | None = None


# Each tensor with its data, which in a large request is still text.
_Given = list[tuple[Tensor, list[Any] | LongList | None]]


# The usual request, narrowed until decoding it is checking it: one flat tensor of floats.
class _Size(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    binary_data_size: int | None = None


class _Form(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    binary_data_output: bool = False


class _FloatTensor(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    datatype: str
    shape: list[int]
    data: list[float] | None = None
    parameters: _Size | None = None


class _FloatRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    inputs: tuple[_FloatTensor]
    id: str | None = None
    parameters: _Form | None = None


_FLOAT_REQUEST = msgspec.json.Decoder(_FloatRequest)
_FLOAT_REQUEST_DEPTH = 4
# A client of binary tensors sends the same short header again and again.
_decode_header = lru_cache(maxsize=256)(_FLOAT_REQUEST.decode)
_SHORT_HEADER = 512
_ENCODER = msgspec.json.Encoder()
_NONE = Parameters()


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    length = len(body)
    if HEADER_LENGTH in headers:
        length = _header_length(headers[HEADER_LENGTH], body)
        if not length:
            return _parse_raw(body, model, settings)
    return _parse_floats(body, length, model, settings) or _parse_any(body, length, model, settings)


def _parse_floats(body: bytes, length: int, model: ServedModel, settings: Settings) -> Call | None:
    """The short way. It refuses nothing: what it cannot take, `_parse_any` takes or explains."""
    floats = floats_of(model)
    if floats is None or length > WHOLE or settings.max_depth < _FLOAT_REQUEST_DEPTH:
        return None
    read = (
        _decode_header if length < len(body) and length < _SHORT_HEADER else _FLOAT_REQUEST.decode
    )
    try:
        request = read(body[:length])
        tensor = request.inputs[0]
        shape, data = tensor.shape, tensor.data
        if not (
            tensor.name == floats.name
            and tensor.datatype == "FP32"
            and shape[1:] == floats.shape
            and 0 < shape[0] <= settings.max_rows
        ):
            return None
        count = shape[0] * floats.size
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if data is not None and size is None and len(data) == count and length == len(body):
            pack = floats.pack if shape[0] == 1 else struct.Struct(f"<{count}f").pack
            array: Array = np.ndarray(shape, floats.dtype, pack(*data))
        elif data is None and size == 4 * count == len(body) - length:
            array = np.ndarray(shape, floats.dtype, body[length:])
            if 0 in np.isfinite(array).tobytes():
                return None
        else:
            return None
    except (ValueError, OverflowError, IndexError, msgspec.DecodeError):
        return None
    binary = request.parameters is not None and request.parameters.binary_data_output
    wanted = floats.as_bytes if binary else floats.as_json
    return Call({floats.name: array}, partial(_reply, model, wanted, request.id))


def _parse_any(body: bytes, length: int, model: ServedModel, settings: Settings) -> Call:
    if length <= WHOLE:
        request = decode(body[:length], Request, settings)
        given: _Given = [(tensor, tensor.data) for tensor in request.inputs]
    else:
        request, given = _decode_large(memoryview(body)[:length], model, settings)
    inputs = _inputs(given, memoryview(body)[length:], model, settings)
    return Call(inputs, partial(_reply, model, _wanted(request, model), request.id))


def _parse_raw(body: bytes, model: ServedModel, settings: Settings) -> Call:
    """Triton's raw request has no header. Its body is the only input, and it gets bytes back."""
    spec, *others = model.inputs.values()
    datatype = model.input_datatypes[spec.name]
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
    inputs = _inputs([(tensor, None)], memoryview(body), model, settings)
    return Call(inputs, partial(_reply, model, dict.fromkeys(model.datatypes, True), None))


def _decode_large(
    text: memoryview, model: ServedModel, settings: Settings
) -> tuple[Request, _Given]:
    check_depth(text, settings)
    request, inputs = decode_around(text, Request, "inputs")
    listed = LongList(inputs)
    if listed.count > len(model.inputs) + _SPARE_INPUTS:
        raise _wrong_inputs(model)
    given: _Given = []
    for item in decode_as(inputs, list[msgspec.Raw]):
        tensor, data = decode_around(memoryview(item), Tensor, "data")
        if len(item) - len(data) > WHOLE // listed.count:
            raise HttpError(413, f"The inputs take over {WHOLE} bytes, not counting their data.")
        given.append((tensor, None if bytes(data[:4]) in (b"", b"null") else LongList(data)))
    return request, given


def _inputs(given: _Given, binary: memoryview, model: ServedModel, settings: Settings) -> Tensors:
    inputs: Tensors = {}
    for tensor, data in given:
        spec = model.inputs.get(tensor.name)
        # Export drops an input that has no values, and a client may still send it.
        if spec is None and 0 in tensor.shape[1:]:
            continue
        if spec is None or tensor.name in inputs:
            raise _wrong_inputs(model)
        is_open = spec.is_open
        if is_open and model.manifest.length:
            spec = _at_length(tensor, spec, model.manifest.length)
        rows = _count_rows(tensor, spec, model.input_datatypes[spec.name])
        check_row_count(rows, settings)
        size = (tensor.parameters or _NONE).binary_data_size
        if data is not None and size is None:
            array = _encode(_values(data, rows, spec, model), rows, spec, model)
        elif data is not None or size is None:
            raise InputError(f"Input {spec.name!r} needs either data or a binary_data_size.")
        elif tensor.datatype == TEXT:
            array = _encode(texts_from_bytes(binary, size, rows, spec), rows, spec, model)
        else:
            array = array_from_bytes(binary, size, rows, spec)
        inputs[spec.name] = ragged(array) if is_open else array
        binary = binary[size or 0 :]
    if len(inputs) != len(model.inputs):
        raise _wrong_inputs(model)
    if binary:
        raise InputError(f"The body has {len(binary)} bytes that belong to no input.")
    return model.scorer.schema.check(inputs)


def _wrong_inputs(model: ServedModel) -> InputError:
    return InputError(f"The model takes the inputs {list(model.inputs)}, each once.")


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


def _count_rows(tensor: Tensor, spec: TensorSpec, datatype: str) -> int:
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


def _values(
    data: list[Any] | LongList, rows: int, spec: TensorSpec, model: ServedModel
) -> Iterator[list[Any]]:
    """A tensor's values, flat, in batches of whole rows."""
    if isinstance(data, list):
        values = flatten(data, spec) if data and type(data[0]) is list else data
        _check_value_count(len(values), rows, spec)
        yield values
        return
    nested = _NESTED.match(data.text)
    _check_value_count(data.count * (spec.size if nested else 1), rows, spec)
    values = []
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
    names = model.datatypes.keys()
    default = (request.parameters or _NONE).binary_data_output
    if not request.outputs:
        return dict.fromkeys(names, default)
    wanted = {}
    for output in request.outputs:
        options = output.parameters or _NONE
        if output.name not in names:
            raise InputError(f"The model has the outputs {[*names]}, and no {brief(output.name)}.")
        if options.classification or options.shared_memory_region:
            raise InputError("The classification and shared memory extensions are not supported.")
        wanted[output.name] = default if options.binary_data is None else options.binary_data
    return wanted


def _reply(model: ServedModel, wanted: dict[str, bool], id: str | None, outputs: Tensors) -> Reply:
    tensors, blobs = [], []
    for name, binary in wanted.items():
        array = outputs[name]
        if is_ragged(array):
            if len({row.shape for row in array}) > 1:
                raise InputError(f"The rows of {name!r} differ in shape. Send one row a request.")
            array = np.stack(list(array))
        tensor = Tensor(name, model.datatypes[name], [*array.shape])
        if binary:
            blobs.append(array.tobytes())
            tensor.parameters = Parameters(array.nbytes)
        else:
            tensor.data = array.ravel().tolist()
        tensors.append(tensor)
    response = Response(model.name, model.version, {"model_hash": model.model_hash}, tensors, id)
    header = _ENCODER.encode(response)
    if not blobs:
        return header, [JSON]
    return b"".join([header, *blobs]), [_BYTES, (HEADER_LENGTH, b"%d" % len(header))]
