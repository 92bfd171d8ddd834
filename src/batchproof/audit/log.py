"""The lines of a decision log. Each process appends to files of its own, so none waits."""

import os
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchproof.bundle.folder import Bundle
from batchproof.bundle.manifest import TensorSpec
from batchproof.errors import BatchproofError
from batchproof.tensors import Array, Tensors, by_row, count_rows, join, ragged, split

FORMAT = 1

# A file is closed at this size, and at the end of each day.
FILE_BYTES = 2**27
_VALUES_A_STEP = 2**16

Decision = tuple[str, Tensors, Tensors]  # a request's id, its rows and their outputs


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


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._file: int | None = None
        self._day = ""
        self._unsynced: list[int] = []  # files that have been left, and are not yet closed
        self._encoder = msgspec.json.Encoder()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BatchproofError(f"Cannot keep a log in {folder}: {error.strerror}.") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise BatchproofError(f"Cannot keep a log in {folder}: it is not writable.")

    def write(self, bundle: Bundle, decisions: list[Decision]) -> None:
        """Once this returns, the lines outlive the process. If it raises OSError, none is kept."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        pieces = list(map(self._encoder.encode_lines, _records(bundle, decisions, now)))
        with self._lock:
            file, size = self._current(now)
            try:
                for piece in pieces:
                    left = memoryview(piece)
                    while left:
                        left = left[os.write(file, left) :]
            except OSError:
                self._take_back(file, size)
                raise

    def sync(self) -> None:
        """Make what has been written outlive a power cut too."""
        with self._lock:
            files, self._unsynced = self._unsynced, []
            files += [] if self._file is None else [os.dup(self._file)]
        try:
            for file in files:
                os.fsync(file)
        finally:
            for file in files:
                os.close(file)

    def close(self) -> None:
        with self._lock:
            self._leave()
        self.sync()

    def _current(self, now: str) -> tuple[int, int]:
        """The file to write to, and its size. One that was deleted to make room is given up."""
        if self._file is not None:
            state = os.fstat(self._file)
            if state.st_nlink and state.st_size < FILE_BYTES and now.startswith(self._day):
                return self._file, state.st_size
            self._leave()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        name = f"{now[:26].replace(':', '')}-{secrets.token_hex(6)}.jsonl"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)
        self._file, self._day = os.open(self._folder / name, flags, 0o600), now[:10]
        with suppress(OSError):  # The folder is synced too, where the system can.
            self._unsynced.append(os.open(self._folder, os.O_RDONLY))
        return self._file, 0

    def _take_back(self, file: int, size: int) -> None:
        try:
            os.ftruncate(file, size)
        except OSError:  # The torn line then stays the file's last.
            self._leave()

    def _leave(self) -> None:
        self._unsynced += [] if self._file is None else [self._file]
        self._file = None


def _records(bundle: Bundle, decisions: list[Decision], now: str) -> Iterable[list[Record]]:
    """A few rows at a time, since Python's numbers take far more memory than their text."""
    about = bundle.name, bundle.version, bundle.model_hash
    places = ((id, row) for id, inputs, _ in decisions for row in range(count_rows(inputs)))
    step = max(1, _VALUES_A_STEP // sum(spec.size for spec in bundle.manifest.inputs))
    asked, given = join([d[1] for d in decisions]), join([d[2] for d in decisions])
    for inputs, outputs in zip(split(asked, step), split(given, step), strict=True):
        rows = zip(by_row(inputs), by_row(outputs), places, strict=False)
        yield [Record(FORMAT, now, id, row, *about, x, y) for x, y, (id, row) in rows]
