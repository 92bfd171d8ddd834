"""Verifying a model on any server that speaks the Open Inference Protocol over REST."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec
import numpy as np

from batchproof.bundle.manifest import Table, TensorSpec
from batchproof.bundle.stats import ColumnStats
from batchproof.columns.codec import Codec
from batchproof.columns.samples import model_rows
from batchproof.errors import BatchproofError, first_line
from batchproof.graphs.reading import Shapes
from batchproof.serving.datatypes import DATATYPES, DTYPES, TEXT
from batchproof.tensors import Tensors, count_rows
from batchproof.verify.sample import trial_count, trial_rows
from batchproof.verify.trials import Report, Setting, run_trials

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


class _Answer(msgspec.Struct):
    outputs: list[_Tensor]


class _Stats(msgspec.Struct):
    columns: list[ColumnStats]


def verify_server(url: str, data: Path | None, shapes: Shapes) -> Report:
    url = url.rstrip("/").removesuffix("/infer")
    if "/v2/models/" not in url:
        raise BatchproofError(f"Expected a URL like http://HOST:PORT/v2/models/NAME, not {url}.")
    key = os.environ.get("BATCHPROOF_API_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with httpx.Client(headers=headers, timeout=60) as client, ThreadPoolExecutor(_CLIENTS) as pool:
        metadata = _call(client, url, None, _Metadata)
        specs, baked = _specs(metadata, shapes)
        count = max(trial_count(specs), baked or 0)
        codec, stats = Codec(specs, metadata.table), _Stats([])
        if metadata.table and not data:
            stats = _call(client, url.replace("/v2/", "/v1/", 1) + "/stats", None, _Stats)
        inputs = codec.with_text(
            trial_rows(data, codec, count) if data else model_rows(codec, stats.columns, count, 1)
        )
        if count_rows(inputs) < (baked or 0):
            raise BatchproofError(f"The model takes batches of {baked}, and {data} has fewer rows.")
        infer = partial(_infer, client, f"{url}/infer")
        settings = [
            Setting("1 client", lambda batches: list(map(infer, batches))),
            Setting(f"{_CLIENTS} clients", lambda batches: list(pool.map(infer, batches))),
        ]
        trials, found = run_trials(settings, inputs, baked=baked, varies="concurrency")
    notes = ["A server's own batches cannot be seen from outside, nor can its other traffic."]
    return Report(url, not found, found.cause if found else None, None, trials, notes)


def _specs(metadata: _Metadata, shapes: Shapes) -> tuple[list[TensorSpec], int | None]:
    if not metadata.inputs:
        raise BatchproofError("The server's metadata for this model lists no inputs.")
    specs = []
    # Only our own metadata says which texts a model takes.
    dtypes = DTYPES | ({TEXT: "int64"} if metadata.table else {})
    for tensor in metadata.inputs:
        shape = shapes.get(tensor.name, tuple(tensor.shape[1:]))
        if tensor.datatype not in dtypes or not tensor.shape:
            raise BatchproofError(f"Input {tensor.name!r} is not rows of numbers.")
        if min(shape, default=1) < 1:
            raise BatchproofError(
                f"Input {tensor.name!r} has an open size. Give a row's: --shape {tensor.name}=N,..."
            )
        specs.append(TensorSpec(tensor.name, dtypes[tensor.datatype], shape))
    size = metadata.inputs[0].shape[0]
    return specs, size if size > 0 else None


def _infer(client: httpx.Client, url: str, inputs: Tensors) -> Tensors:
    tensors = [  # msgspec writes NaN, a missing value, as null
        _Tensor(
            name, DATATYPES.get(array.dtype.name, TEXT), list(array.shape), array.ravel().tolist()
        )
        for name, array in inputs.items()
    ]
    answer = _call(client, url, msgspec.json.encode({"inputs": tensors}), _Answer)
    outputs = {}
    for tensor in answer.outputs:
        try:
            array = np.array(tensor.data, DTYPES.get(tensor.datatype, "U64"))
            array = array.reshape(count_rows(inputs), -1)
        except (ValueError, TypeError, OverflowError) as error:
            raise BatchproofError(
                f"Output {tensor.name!r} does not have one row for each input row."
            ) from error
        outputs[tensor.name] = array.view(np.uint32) if array.dtype.kind == "U" else array
    if not outputs:
        raise BatchproofError(f"{url} answered with no outputs.")
    return outputs


def _call(client: httpx.Client, url: str, body: bytes | None, kind: type[T]) -> T:
    try:
        method, headers = ("POST", {"content-type": "application/json"}) if body else ("GET", {})
        response = client.request(method, url, content=body, headers=headers)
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
