"""The ways in which servers are sent rows, and how to read the probabilities that come back."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from batchproof.tensors import Array
from batchproof_training.demo import breast_cancer

Headers = dict[str, str]

_JSON = {"content-type": "application/json"}
_LENGTH = "inference-header-content-length"
_INFER = "/v2/models/model/infer"


@dataclass(frozen=True)
class Format:
    path: str
    write: Callable[[Array], tuple[bytes, Headers]]
    read: Callable[[bytes, Headers], object]


def _dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _typed(rows: Array) -> list[list[float]]:
    """Each value with the few digits that a person would have written."""
    return rows.astype(str).astype(float).tolist()


def _tensor(rows: Array, **content: object) -> dict[str, object]:
    tensor = {"name": "features", "datatype": "FP32", "shape": rows.shape, **content}
    return {"id": "1", "inputs": [tensor]}


def _binary_tensor(rows: Array) -> tuple[bytes, Headers]:
    request = _tensor(rows, parameters={"binary_data_size": rows.nbytes})
    header = _dump(request | {"parameters": {"binary_data_output": True}})
    return header + rows.tobytes(), {_LENGTH: str(len(header))}


def _named(rows: Array) -> tuple[bytes, Headers]:
    names = list(breast_cancer())[:-1]
    return _dump({"instances": [dict(zip(names, r, strict=True)) for r in _typed(rows)]}), _JSON


LISTS = Format(
    "/predict",
    lambda rows: (_dump({"instances": _typed(rows)}), _JSON),
    lambda body, _: json.loads(body)["predictions"],
)
RAW = Format("/raw", lambda rows: (rows.tobytes(), {}), lambda body, _: np.frombuffer(body, "f"))
TENSOR = Format(
    _INFER,
    lambda rows: (_dump(_tensor(rows, data=np.ravel(_typed(rows)).tolist())), _JSON),
    lambda body, _: json.loads(body)["outputs"][0]["data"],
)
BINARY_TENSOR = Format(
    _INFER, _binary_tensor, lambda body, headers: np.frombuffer(body[int(headers[_LENGTH]) :], "f")
)
NAMED = Format(
    "/v1/models/model:predict",
    _named,
    lambda body, _: [[*p["probabilities"].values()] for p in json.loads(body)["predictions"]],
)
