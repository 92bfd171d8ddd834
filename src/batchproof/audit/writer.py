"""Appending to a decision log. Each process has files of its own, so none waits for another."""

import logging
import os
import platform
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import onnxruntime

from batchproof.audit.record import FORMAT, NOT_SENT, SEAL, START, Chain, Record, manifest_hash
from batchproof.bundle.disk import sync_folder
from batchproof.errors import BatchproofError
from batchproof.explain.explainer import EXPLAINED, REASONS
from batchproof.schema.answers import Answer
from batchproof.scorer import Scorer
from batchproof.tensors import Tensors, by_row, split

# A file is closed at this size, and at the end of each day.
FILE_BYTES = 2**27
_HEAD_SECONDS = 60
_VALUES_A_STEP = 2**16
_BYTES_A_WRITE = 2**20
_SALT_BYTES = 16

_encode = msgspec.json.Encoder().encode


class Asked(msgspec.Struct, gc=False):
    """What the log keeps of a request. Each sequence has an item for each row."""

    request_id: str
    rows: int
    sent: Sequence[Any] | None = None  # None if they came as tensors
    row_ids: Sequence[str | int] | None = None
    check: bool = False
    prompt_name: str | None = None
    explained: Sequence[Answer] | None = None  # the answers of `:explain`
    explain_class: str | int | None = None


class Recorder:
    """Turns one version's runs into records."""

    def __init__(self, scorer: Scorer) -> None:
        bundle, manifest = scorer.bundle, scorer.manifest
        self._about = bundle.name, bundle.version, bundle.model_hash, manifest_hash(bundle)
        self._runtime = _runtime(scorer)
        size = sum(spec.size for spec in (*manifest.inputs, *manifest.outputs))
        self._step = max(1, _VALUES_A_STEP // size // (512 if manifest.length else 1))

    def records(
        self, asked: Sequence[Asked], inputs: Tensors, outputs: Tensors, now: str
    ) -> Iterator[Record]:
        model, version, model_hash, manifest = self._about
        tensors = self._rows(inputs) if any(one.sent is None for one in asked) else None
        salts = os.urandom(_SALT_BYTES * sum(one.rows for one in asked)).hex(" ", _SALT_BYTES)
        given = zip(self._rows(outputs), salts.split(), strict=True)
        for one in asked:
            for row in range(one.rows):
                answer, salt = next(given)
                taken = next(tensors) if tensors else None
                record = Record(
                    format=FORMAT,
                    time=now,
                    request_id=one.request_id,
                    row=row,
                    row_id=one.row_ids[row] if one.row_ids else None,
                    check=one.check,
                    model=model,
                    version=version,
                    hash=model_hash,
                    manifest=manifest,
                    runtime=self._runtime,
                    sent=one.sent[row] if one.sent else NOT_SENT,
                    prompt_name=one.prompt_name,
                    inputs=None if one.sent else taken,
                    outputs=answer,
                    salt=salt,
                )
                if one.explained:
                    record.explain_class = one.explain_class
                    record.reasons = one.explained[row][REASONS]
                    record.explained = one.explained[row][EXPLAINED]
                yield record

    def _rows(self, tensors: Tensors) -> Iterator[dict[str, Any]]:
        """A few at a time, since Python's numbers take far more memory than their text."""
        for part in split(tensors, self._step):
            yield from by_row(part)


def _runtime(scorer: Scorer) -> str | None:
    """What the bits depend on besides the bundle."""
    if scorer.manifest.arithmetic == "exact":
        return None
    machine = f"{scorer.engine.device} of {platform.node()} ({platform.machine()})"
    return f"onnxruntime {onnxruntime.__version__} on {machine}"


@dataclass
class _File:
    path: Path
    descriptor: int
    inode: int
    day: str
    size: int = 0
    records: int = 0
    head: bytes = START
    published: int = 0  # how many records the last published head covers
    publish_at: float = 0.0


def _drain(text: bytearray, descriptor: int) -> int:
    size = len(text)
    while text:
        del text[: os.write(descriptor, text)]
    return size


class Writer:
    """`tell(event, **fields)` hears of each head, and of the start and end of a failure."""

    def __init__(self, folder: Path, tell: Callable[..., None]) -> None:
        self._folder, self._tell, self._chain = folder, tell, Chain()
        self._lock, self._syncing = threading.Lock(), threading.Lock()
        self._head = START
        self._file: _File | None = None
        self._left: list[_File] = []  # not yet synced and closed
        self.problem: str | None = None  # why nothing can be written
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BatchproofError(f"Cannot keep a log in {folder}: {error.strerror}.") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise BatchproofError(f"Cannot keep a log in {folder}: it is not writable.")

    def write(
        self, recorder: Recorder, asked: Sequence[Asked], inputs: Tensors, outputs: Tensors
    ) -> bool:
        """Whether the lines were written, and so outlive the process. If not, none is kept."""
        with self._lock:
            now = datetime.now(UTC).isoformat(timespec="microseconds")
            try:
                self._append(self._current(now), recorder.records(asked, inputs, outputs, now))
            except (OSError, MemoryError) as error:
                self._report(error)
                return False
            self._report(None)
            return True

    def sync(self) -> None:
        """Make what has been written outlive a power cut too, and then publish its heads."""
        with self._syncing:
            with self._lock:
                left, self._left = self._left, []
                files = [*left, self._file] if self._file else left
                heads = [(file, file.records, file.head) for file in files]
            try:
                for file, records, head in heads:
                    os.fsync(file.descriptor)
                    if file in left or time.monotonic() > file.publish_at:
                        self._publish(file, records, head)
                if self.problem:  # An unready server gets no request to find out by.
                    self._try_the_disk()
            except OSError as error:
                self._report(error)
            finally:
                for file in left:
                    os.close(file.descriptor)

    def close(self) -> None:
        with self._lock:
            self._leave()
        self.sync()

    def _append(self, file: _File, records: Iterator[Record]) -> None:
        head, hash, text, count, size = self._head, self._chain.hash, bytearray(), 0, 0
        try:
            for count, record in enumerate(records, start=1):
                if count == 1 and not file.size:
                    record.previous, record.key = head.decode(), self._chain.key
                # A row that is still the caller's JSON may be spread over lines.
                body = _encode(record)[:-1].replace(b"\n", b" ").replace(b"\r", b" ")
                head = hash(head + hash(body))
                text += body
                text += SEAL % head + b"\n"
                if len(text) > _BYTES_A_WRITE:
                    size += _drain(text, file.descriptor)
            size += _drain(text, file.descriptor)
        except Exception:
            self._take_back(file)
            raise
        file.size += size
        file.records += count
        file.head = self._head = head

    def _current(self, now: str) -> _File:
        """A file that was deleted, renamed or cut short is given up."""
        if (file := self._file) and file.size < FILE_BYTES and now.startswith(file.day):
            with suppress(FileNotFoundError):
                state = file.path.stat()
                if (state.st_ino, state.st_size) == (file.inode, file.size):
                    return file
        self._leave()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._folder / f"{now[:26].replace(':', '')}-{secrets.token_hex(6)}.jsonl"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)
        descriptor = os.open(path, flags, 0o600)
        self._file = _File(path, descriptor, os.fstat(descriptor).st_ino, now[:10])
        return self._file

    def _take_back(self, file: _File) -> None:
        try:
            os.ftruncate(file.descriptor, file.size)
        except OSError:  # The torn line then stays the last of its file, and of its chain.
            self._leave()
            self._head = START

    def _leave(self) -> None:
        self._left += [self._file] if self._file else []
        self._file = None

    def _publish(self, file: _File, records: int, head: bytes) -> None:
        if records > file.published:
            if not file.published:
                with suppress(FileNotFoundError):
                    sync_folder(self._folder)  # or the file itself could vanish
            self._tell(
                "decision log head", file=file.path.name, records=records, head=head.decode()
            )
            file.published, file.publish_at = records, time.monotonic() + _HEAD_SECONDS

    def _try_the_disk(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as scratch:
            scratch.write(bytes(2**16))
            scratch.flush()
            os.fsync(scratch.fileno())
        self._report(None)

    def _report(self, error: Exception | None) -> None:
        before, why = self.problem, getattr(error, "strerror", None) or "Out of memory"
        self.problem = f"The decision log cannot be written: {why}." if error else None
        if error and not before:
            self._tell("decision log failed", logging.ERROR, error=why)
        elif before and not error:
            self._tell("decision log resumed")
