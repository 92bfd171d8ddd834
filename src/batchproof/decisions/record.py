"""One line of a decision log, and reading a folder of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError
from batchproof.tensors import Array, Tensors, ragged

FORMAT = 1


class Record(msgspec.Struct, gc=False):
    """One row's decision. A float is written with the digits that give back its bits."""

    format: int
    time: str
    request_id: str
    row: int  # its place in the request
    model: str
    version: str
    hash: str
    inputs: dict[str, Any]  # by tensor; null is a missing value
    outputs: dict[str, Any]


class _Header(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Unreadable:
    place: str
    torn: bool  # A file's last line was cut short, so no client can have had that answer.


_DECODER = msgspec.json.Decoder(Record)


def by_row(tensors: Tensors) -> list[dict[str, Any]]:
    columns = [_listed(array) for array in tensors.values()]
    return [dict(zip(tensors, row, strict=True)) for row in zip(*columns, strict=True)]


def as_tensors(rows: Sequence[dict[str, Any]], specs: Sequence[TensorSpec]) -> Tensors:
    """The reverse of `by_row`. Values that do not fit the specs raise ValueError."""

    def tensor(spec: TensorSpec) -> Array:
        if spec.is_open:
            return ragged(np.array(row[spec.name], spec.dtype) for row in rows)
        return np.array([row[spec.name] for row in rows], spec.dtype).reshape(
            len(rows), *spec.shape
        )

    try:
        with np.errstate(over="raise"):
            return {spec.name: tensor(spec) for spec in specs}
    except (KeyError, TypeError, ArithmeticError) as error:
        raise ValueError(error) from error


def read_log(folder: Path, containing: bytes = b"") -> Iterator[Record | Unreadable]:
    """Every line of every file, one at a time. Lines without `containing` are not decoded."""
    files = [folder] if folder.is_file() else sorted(folder.rglob("*.jsonl"))
    if not files:
        raise BatchproofError(f"There is no decision log in {folder}: it has no .jsonl file.")
    for path in files:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if containing in line and line.strip():
                    yield _decode(line, f"{path.name}, line {number}")


def _decode(line: bytes, place: str) -> Record | Unreadable:
    try:
        if not line.startswith(b'{"format":%d,' % FORMAT):
            _refuse_newer(msgspec.json.decode(line, type=_Header).format, place)
        return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Unreadable(place, torn=not line.endswith(b"\n"))


def _refuse_newer(version: int, place: str) -> None:
    if version > FORMAT:
        raise BatchproofError(
            f"{place} is in log format {version}, and this batchproof reads up to format {FORMAT}. "
            "Upgrade batchproof."
        )


def _listed(array: Array) -> Any:
    return [row.tolist() for row in array] if array.dtype.kind == "O" else array.tolist()
