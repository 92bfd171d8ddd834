"""Recording what a model is made from: the files, the options and the libraries."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import google.protobuf
import numpy as np
import onnx
import onnxruntime

from batchproof import __version__
from batchproof.bundle.stats import Input, Origin
from batchproof.errors import BatchproofError
from batchproof.tables.parquet import parquet_files
from batchproof.terminal import printable

# Those that compute or write a model, and those that read a kind of input for it.
_LIBRARIES = (np, onnx, onnxruntime, google.protobuf)
_READERS = {".parquet": "pyarrow", ".xlsx": "python-calamine", "tokenizer": "tokenizers"}


def record_origin(
    command: str,
    inputs: Sequence[Input],
    options: Mapping[str, object],
    earlier: Origin | None = None,
) -> Origin:
    libraries = {"python": platform.python_version(), "batchproof": __version__}
    libraries |= {module.__name__.rpartition(".")[2]: module.__version__ for module in _LIBRARIES}
    kinds = {kind for x in inputs for kind in (x.role, Path(x.name or "").suffix.lower())}
    libraries |= {name: version(name) for kind, name in _READERS.items() if kind in kinds}
    # An option may be a numpy value, or any kind of sequence.
    plain = json.dumps(options, default=lambda x: x.tolist() if hasattr(x, "tolist") else list(x))
    return Origin(command, tuple(inputs), json.loads(plain), libraries, earlier)


def file_input(role: str, path: Path, rows: int | None = None) -> Input:
    if path.is_dir():
        return folder_input(role, path, parquet_files(path), rows)
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BatchproofError(f"Cannot read {path}: {error.strerror}.") from error
    return Input(role, printable(path.name), digest, rows)


def folder_input(role: str, folder: Path, files: Sequence[Path], rows: int | None = None) -> Input:
    """A folder has the hash of its files' places and hashes."""
    parts = (f"{p.relative_to(folder).as_posix()} {file_input(role, p).sha256}\n" for p in files)
    digest = hashlib.sha256("".join(parts).encode(errors="replace")).hexdigest()
    return Input(role, printable(folder.absolute().name), digest, rows)


def source_inputs(path: Path) -> list[Input]:
    """An ONNX file that `read_onnx` has accepted, and the files that hold its external data."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    outside = (t for t in tensors if onnx.external_data_helper.uses_external_data(t))
    names = {onnx.external_data_helper.ExternalDataInfo(tensor).location for tensor in outside}
    weights = (file_input("weights", path.parent / name) for name in sorted(names))
    return [file_input("source", path), *weights]
