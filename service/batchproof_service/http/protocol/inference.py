"""The Open Inference Protocol's `infer`, with its extension for binary tensors.

A binary body is a JSON header, whose length an HTTP header gives, and then each tensor's bytes.
"""

from functools import partial
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.manifest import Length, TensorSpec
from batchproof.columns.nested import flatten
from batchproof.errors import InputError, brief
from batchproof.serving.datatypes import TEXT
from batchproof.serving.settings import Settings
from batchproof.tensors import Array, Tensors, is_ragged, ragged
from batchproof_service.http.body import Headers, check_row_count, decode_json
from batchproof_service.http.protocol.call import JSON, Call, Reply
from batchproof_service.models.served import ServedModel

HEADER_LENGTH = b"inference-header-content-length"


class _Parameters(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    # Triton's extensions that change what is sent. Ignoring them would give a wrong answer.
    classification: int = 0
    shared_memory_region: str = ""


class _Tensor(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: _Parameters | None = None


class _Wanted(msgspec.Struct, gc=False):
    name: str
    parameters: _Parameters | None = None


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Tensor]
    outputs: list[_Wanted] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


class _Response(msgspec.Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    parameters: dict[str, str]
    outputs: list[_Tensor]
    id: str | None = None


_DECODER = msgspec.json.Decoder(_Request)
_NONE = _Parameters()


def parse(body: bytes, headers: Headers, model: ServedModel, settings: Settings) -> Call:
    length = _header_length(headers, body)
    request = decode_json(body[:length], _DECODER, settings)
    inputs: Tensors = {}
    binary = memoryview(body)[length:]
    # Export drops an input that has no values, and a client may still send it.
    tensors = [t for t in request.inputs if t.name in model.inputs or 0 not in t.shape[1:]]
    for tensor in tensors:
        spec = model.inputs.get(tensor.name)
        if spec is None or tensor.name in inputs:
            break
        is_open = spec.is_open
        if is_open and model.manifest.length:
            spec = _at_length(tensor, spec, model.manifest.length)
        rows = _count_rows(tensor, spec, model.input_datatypes[spec.name])
        check_row_count(rows, settings)
        size = (tensor.parameters or _NONE).binary_data_size
        if (size is None) == (tensor.data is None):
            raise InputError(f"Input {spec.name!r} needs either data or a binary_data_size.")
        if size is not None and tensor.datatype != TEXT:
            inputs[spec.name] = _from_bytes(binary, size, rows, spec)
        else:
            values = (
                _from_json(tensor.data or [], rows, spec)
                if size is None
                else _texts_from_bytes(binary, size, rows, spec)
            )
            inputs[spec.name] = model.scorer.codec.encode_flat(values, spec)
        if is_open:
            inputs[spec.name] = ragged(inputs[spec.name])
        binary = binary[size or 0 :]
    if not len(inputs) == len(tensors) == len(model.inputs):
        raise InputError(f"The model takes the inputs {list(model.inputs)}, each once.")
    if binary:
        raise InputError(f"The body has {len(binary)} bytes that belong to no input.")
    return Call(
        model.scorer.check(inputs), partial(_reply, model, _wanted(request, model), request.id)
    )


def _header_length(headers: Headers, body: bytes) -> int:
    text = headers.get(HEADER_LENGTH)
    if text is None:
        return len(body)
    if not (text.isdigit() and len(text) < 19 and int(text) <= len(body)):
        raise InputError("Inference-Header-Content-Length must be a length within the body.")
    return int(text)


def _at_length(tensor: _Tensor, spec: TensorSpec, length: Length) -> TensorSpec:
    """The spec of this request's rows, which all have one length."""
    shape = tuple(tensor.shape[1:])
    size = shape[spec.shape.index(-1)] if len(shape) == len(spec.shape) else 0
    if shape != spec.at(size).shape or not length.shortest <= size <= length.longest:
        raise InputError(
            f"Input {spec.name!r} has the shape {[-1, *spec.shape]}, with a length from "
            f"{length.shortest} to {length.longest}, not {brief(tensor.shape)}."
        )
    return spec.at(size)


def _count_rows(tensor: _Tensor, spec: TensorSpec, datatype: str) -> int:
    if tensor.datatype != datatype:
        raise InputError(f"Input {spec.name!r} is {datatype}, not {brief(tensor.datatype)}.")
    if not tensor.shape or tuple(tensor.shape[1:]) != spec.shape:
        raise InputError(
            f"Input {spec.name!r} has the shape {[-1, *spec.shape]}, not {brief(tensor.shape)}."
        )
    return tensor.shape[0]


def _from_json(data: list[Any], rows: int, spec: TensorSpec) -> list[Any]:
    if data and type(data[0]) is list:
        data = flatten(data, spec)
    if len(data) != rows * spec.size:
        raise InputError(
            f"The shape of {spec.name!r} says {rows * spec.size} values, "
            f"and its data has {len(data)}."
        )
    return data


def _texts_from_bytes(binary: memoryview, size: int, rows: int, spec: TensorSpec) -> list[bytes]:
    """Each text follows its length, which takes four bytes."""
    texts: list[bytes] = []
    end, count = 0, rows * spec.size
    while len(texts) < count and end + 4 <= min(size, len(binary)):
        start = end + 4
        end = start + int.from_bytes(binary[end:start], "little")
        texts.append(bytes(binary[start:end]))
    if len(texts) < count or not end == size <= len(binary):
        raise InputError(
            f"The shape of {spec.name!r} says {count} texts, and its {size} bytes do not hold "
            "that many, each after its length in four bytes."
        )
    return texts


def _from_bytes(binary: memoryview, size: int, rows: int, spec: TensorSpec) -> Array:
    if not size == rows * spec.row_bytes <= len(binary):
        raise InputError(
            f"The shape of {spec.name!r} says {rows * spec.row_bytes} bytes, its binary_data_size "
            f"says {size}, and {len(binary)} are left in the body."
        )
    # A copy, since the bytes follow a header of any length and would not be aligned.
    array = spec.rows_from(bytes(binary[:size]))
    return array.view(np.uint8) != 0 if spec.dtype == "bool" else array


def _wanted(request: _Request, model: ServedModel) -> dict[str, bool]:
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
        tensor = _Tensor(name, model.datatypes[name], list(array.shape))
        if binary:
            blobs.append(array.tobytes())
            tensor.parameters = _Parameters(binary_data_size=len(blobs[-1]))
        else:
            tensor.data = array.ravel().tolist()
        tensors.append(tensor)
    response = _Response(model.name, model.version, {"model_hash": model.model_hash}, tensors, id)
    header = msgspec.json.encode(response)
    if not blobs:
        return header, [JSON]
    headers = [(b"content-type", b"application/octet-stream"), (HEADER_LENGTH, b"%d" % len(header))]
    return b"".join([header, *blobs]), headers
