"""Verifying a model on any server that speaks the Open Inference Protocol over REST."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec
import numpy as np

from batchproof.bundle.manifest import ImageRecipe, Length, Table, TensorSpec, open_axes
from batchproof.bundle.stats import ColumnStats
from batchproof.compiler.onnx_file import Shapes
from batchproof.errors import BatchproofError, first_line
from batchproof.schema import ImageInput, schema_for
from batchproof.serving import DATATYPES, DTYPES, TEXT
from batchproof.tensors import Array, Tensors, count_rows, split
from batchproof.trials import (
    OWN_PADDING,
    Report,
    Setting,
    as_ragged,
    assumed_length,
    conclude,
    mixed_lengths_trial,
    padding_trials,
    rectangular,
    run_trials,
    trial_count,
    trial_rows,
)

T = TypeVar("T")
_CLIENTS = 16


class _Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] = []


class _Metadata(msgspec.Struct):
    inputs: list[_Tensor] = []
    table: Table | None = None  # only from batchproof
    arithmetic: str | None = None  # likewise
    image: ImageRecipe | None = None  # likewise


class _Config(msgspec.Struct):
    length: Length | None = None


class _Answer(msgspec.Struct):
    outputs: list[_Tensor]


class _Stats(msgspec.Struct):
    columns: list[ColumnStats]


def verify_server(
    url: str, data: Path | None, shapes: Shapes, max_length: int | None = None
) -> Report:
    url = url.rstrip("/").removesuffix("/infer")
    if "/v2/models/" not in url:
        raise BatchproofError(f"Expected a URL like http://HOST:PORT/v2/models/NAME, not {url}.")
    # Marked as a check, so that a batchproof server does not take these rows for drift.
    headers = {"x-batchproof-check": "1"}
    if key := os.environ.get("BATCHPROOF_API_KEY"):
        headers["authorization"] = f"Bearer {key}"
    with httpx.Client(headers=headers, timeout=60) as client, ThreadPoolExecutor(_CLIENTS) as pool:
        metadata = _call(client, url, None, _Metadata)
        length = None
        if metadata.arithmetic and any(-1 in tensor.shape[1:] for tensor in metadata.inputs):
            length = _call(client, f"{url}/config", None, _Config).length
        specs, fixed_batch = _specs(metadata, shapes, open_length=bool(length or max_length))
        axes = open_axes(specs)
        if max_length and not axes:
            raise BatchproofError(f"--max-length is for an open size, and {url} has none left.")
        if max_length and length:
            raise BatchproofError(f"--max-length is not needed: {url} gives its own lengths.")
        count = max(trial_count(specs), fixed_batch or 0)
        bounds = (length or assumed_length(max_length)) if axes else None
        stats = _Stats([])
        if metadata.table and not data:
            stats = _call(client, url.replace("/v2/", "/v1/", 1) + "/stats", None, _Stats)
        schema = schema_for(
            specs, metadata.table, bounds, stats=stats.columns, image=metadata.image
        )
        mixed = schema.with_text(trial_rows(data, schema, count))
        inputs = rectangular(mixed, axes)
        if count_rows(inputs) < (fixed_batch or 0):
            raise BatchproofError(
                f"The model takes batches of {fixed_batch}, and {data} has fewer rows."
            )
        infer = partial(_infer, client, f"{url}/infer")
        settings = [
            Setting("1 client", lambda batches: list(map(infer, batches))),
            Setting(f"{_CLIENTS} clients", lambda batches: list(pool.map(infer, batches))),
        ]
        trials, _ = run_trials(settings, inputs, fixed_batch=fixed_batch, varies="concurrency")
        notes = ["A server's own batches cannot be seen from outside, nor can its other traffic."]
        if axes and fixed_batch:
            notes.append(
                f"The model takes batches of {fixed_batch} only, so padding was not varied."
            )
        elif bounds:
            together = settings[1].run([rectangular(row, axes) for row in split(mixed, 1)])
            trials.append(mixed_lengths_trial(settings[0], mixed, axes, as_ragged(together)))
            if length is None or (length.padding and metadata.arithmetic == "exact"):
                trials += padding_trials(settings[0], mixed, axes, bounds.longest)
            else:
                notes.append(OWN_PADDING)
    return conclude(url, trials, None, notes)


def _specs(
    metadata: _Metadata, shapes: Shapes, *, open_length: bool
) -> tuple[list[TensorSpec], int | None]:
    if metadata.image and not shapes:  # It takes pixels too, and the trials regroup those.
        return list(ImageInput(metadata.image).inputs), None
    if not metadata.inputs:
        raise BatchproofError("The server's metadata for this model lists no inputs.")
    if unknown := shapes.keys() - {tensor.name for tensor in metadata.inputs}:
        raise BatchproofError(f"--shape names {min(unknown)!r}, and the model has no such input.")
    specs, dtypes = [], dict(DTYPES)
    if metadata.table:  # Only our own metadata says which texts a model takes.
        dtypes[TEXT] = "int64"
    most_open_sizes = 1 if open_length else 0
    for tensor in metadata.inputs:
        shape = shapes.get(tensor.name, tuple(tensor.shape[1:]))
        if tensor.datatype not in dtypes or not tensor.shape:
            raise BatchproofError(f"Input {tensor.name!r} is not rows of numbers.")
        if 0 in shape or min(shape, default=1) < -1 or shape.count(-1) > most_open_sizes:
            raise BatchproofError(
                f"Input {tensor.name!r} has an open size. One may stay open, with --max-length N. "
                f"Or give the shape of a row: --shape {tensor.name}=N,..."
            )
        specs.append(TensorSpec(tensor.name, dtypes[tensor.datatype], shape))
    size = metadata.inputs[0].shape[0]
    return specs, size if size > 0 else None


def _infer(client: httpx.Client, url: str, inputs: Tensors) -> Tensors:
    tensors = []
    for name, array in inputs.items():
        datatype = DATATYPES.get(array.dtype.name, TEXT)
        tensors.append(_Tensor(name, datatype, list(array.shape), array.ravel().tolist()))
    # msgspec writes NaN, a missing value, as null.
    answer = _call(client, url, msgspec.json.encode({"inputs": tensors}), _Answer)
    if not answer.outputs:
        raise BatchproofError(f"{url} answered with no outputs.")
    return {tensor.name: _as_rows(tensor, count_rows(inputs)) for tensor in answer.outputs}


def _as_rows(tensor: _Tensor, rows: int) -> Array:
    """An output as numbers, with the rows first. Text becomes its code points."""
    try:
        array = np.array(tensor.data, DTYPES.get(tensor.datatype, "U64"))
        if array.dtype.kind == "U":
            return array.reshape(rows, -1).view(np.uint32)
        if len(tensor.shape) > 1 and tensor.shape[0] == rows:
            return array.reshape(tensor.shape)  # If it grows with the padding, it is cut by axis.
        return array.reshape(rows, -1)
    except (ValueError, TypeError, OverflowError) as error:
        raise BatchproofError(
            f"Output {tensor.name!r} does not have one row for each input row."
        ) from error


def _call(client: httpx.Client, url: str, body: bytes | None, kind: type[T]) -> T:
    try:
        if body:
            response = client.post(url, content=body, headers={"content-type": "application/json"})
        else:
            response = client.get(url)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BatchproofError(f"Cannot reach {url}: {first_line(error)}.") from error
    if not response.is_success:
        raise BatchproofError(f"{url} answered {response.status_code}: {response.text[:300]!r}")
    try:
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        raise BatchproofError(
            f"{url} does not speak the Open Inference Protocol: {error}."
        ) from None
