"""Appending to a decision log. Each process has files of its own, so none waits for another."""

import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from batchproof.audit.heads import CLOSED, HEAD, OPEN, OPENED
from batchproof.audit.record import SEAL, START, Chain, Record
from batchproof.audit.recorder import Recorder, RequestInfo
from batchproof.audit.recovery import close_abandoned, marker_of
from batchproof.bundle.disk import locked, sync_folder
from batchproof.errors import BatchproofError
from batchproof.tensors import Tensors

# A file is closed at this size, and at the end of each day.
FILE_BYTES = 2**27
_HEAD_SECONDS = 60
_BYTES_A_WRITE = 2**20
_LINE_END = SEAL + b"\n"

_encode = msgspec.json.Encoder().encode


class _File:
    """A new file of the log. Its marker stays locked until `held` is closed."""

    def __init__(self, folder: Path, now: str) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path = folder / f"{now[:26].replace(':', '')}-{secrets.token_hex(6)}.jsonl"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)
        self.held = ExitStack()
        try:
            self.held.enter_context(locked(marker_of(self.path)))
            self.descriptor = os.open(self.path, flags, 0o600)
        except OSError:
            self.held.close()
            self.remove_marker()
            raise
        self.held.callback(os.close, self.descriptor)
        self.inode, self.day = os.fstat(self.descriptor).st_ino, now[:10]
        self.size = self.records = 0
        self.head = START
        self.published = 0  # how many records the last published head covers
        self.publish_at = 0.0

    def takes_more(self, now: str) -> bool:
        """A file that was deleted, renamed or cut short is given up."""
        if self.size >= FILE_BYTES or not now.startswith(self.day):
            return False
        try:
            state = self.path.stat()
        except OSError:
            return False
        return (state.st_ino, state.st_size) == (self.inode, self.size)

    def remove_marker(self) -> None:
        with suppress(OSError):
            marker_of(self.path).unlink()


class Writer:
    """`log(event, **fields)` hears of each file and head, and of a failure's start and end."""

    def __init__(self, folder: Path, log: Callable[..., None]) -> None:
        self._folder, self._log, self._chain = folder, log, Chain()
        self._lock, self._syncing = threading.Lock(), threading.Lock()
        self._head = START
        self._file: _File | None = None
        self._left: list[_File] = []  # not yet synced and closed
        self._last_write = 1  # its size in bytes
        # Why the last write or sync failed, if it did. A write that works says nothing of syncs.
        self._failures: dict[str, str | None] = {"write": None, "sync": None}
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BatchproofError(f"Cannot keep a log in {folder}: {error.strerror}.") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise BatchproofError(f"Cannot keep a log in {folder}: it is not writable.")
        close_abandoned(folder, log)

    @property
    def problem(self) -> str | None:
        why = self._failures["write"] or self._failures["sync"]
        return why and f"The decision log cannot be written: {why}."

    def write(
        self, recorder: Recorder, requests: Sequence[RequestInfo], inputs: Tensors, outputs: Tensors
    ) -> bool:
        """Whether the lines were written, and so outlive the process. If not, none is kept."""

        def append(file: _File, now: str) -> None:
            self._append(file, recorder.records(requests, inputs, outputs, now))

        with self._lock:
            return self._attempt(append)

    def sync(self) -> None:
        """Make what has been written outlive a power cut too, and then publish its heads."""
        with self._syncing:
            with self._lock:
                if self._failures["write"]:  # An unready server gets no request to find out by.
                    self._attempt(self._probe)
                left, self._left = self._left, []
                files = [*left, self._file] if self._file else left
                heads = [(file, file.records, file.head) for file in files]
            failure = None
            for file, records, head in heads:
                try:
                    self._sync_file(file, records, head, closing=file in left)
                except OSError as error:
                    failure = error
            with self._lock:
                self._report("sync", failure)

    def close(self) -> None:
        with self._lock:
            self._leave()
            self._failures["write"] = None  # so that no file is opened for a probe
        self.sync()

    def _attempt(self, write: Callable[[_File, str], None]) -> bool:
        """Write to the present file or, if that cannot grow, to a new one."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        try:
            file = self._current(now)
            try:
                write(file, now)
            except OSError:
                if not file.size:  # A new file would do no better.
                    raise
                self._leave()
                write(self._current(now), now)
        except (OSError, MemoryError) as error:
            self._report("write", error)
            return False
        if self._failures["write"]:
            self._report("write", None)
        return True

    def _append(self, file: _File, records: Iterator[Record]) -> None:
        head, hash, text, count, size = self._head, self._chain.hash, bytearray(), 0, 0
        try:
            for record in records:
                if not (count or file.size):
                    record = replace(record, previous=head.decode(), key=self._chain.key)
                # A row that is still the caller's JSON may be spread over lines.
                body = _encode(record)[:-1].replace(b"\n", b" ").replace(b"\r", b" ")
                head = hash(head + hash(body))
                text += body
                text += _LINE_END % head
                count += 1
                if len(text) > _BYTES_A_WRITE:
                    size += self._drain(text, file)
            size += self._drain(text, file)
        except Exception:
            self._take_back(file)
            raise
        if not file.size:
            self._log(OPENED, file=file.path.name)
        file.size += size
        file.records += count
        file.head = self._head = head

    def _probe(self, file: _File, now: str) -> None:
        """Repeat the write that failed, with spaces, which every reader of a log skips."""
        try:
            self._drain(bytearray(b" " * self._last_write), file)
        finally:
            self._take_back(file)

    def _drain(self, text: bytearray, file: _File) -> int:
        size = len(text)
        while text:
            self._last_write = size
            del text[: os.write(file.descriptor, text)]
        return size

    def _current(self, now: str) -> _File:
        if not (self._file and self._file.takes_more(now)):
            self._leave()
            self._file = _File(self._folder, now)
        return self._file

    def _take_back(self, file: _File) -> None:
        try:
            os.ftruncate(file.descriptor, file.size)
        except OSError:  # The torn line then stays the last of its file, and of its chain.
            self._leave()
            self._head = START

    def _leave(self) -> None:
        if self._file:
            self._left.append(self._file)
        self._file = None

    def _sync_file(self, file: _File, records: int, head: bytes, *, closing: bool) -> None:
        """A file that fails here keeps its marker, and so the next start closes it."""
        try:
            os.fsync(file.descriptor)
            due = records > file.published and time.monotonic() > file.publish_at
            if records and (closing or due):
                if not file.published:
                    with suppress(FileNotFoundError):
                        sync_folder(self._folder)  # or the file itself could vanish
                name, state = file.path.name, CLOSED if closing else OPEN
                self._log(HEAD, file=name, records=records, head=head.decode(), state=state)
                file.published, file.publish_at = records, time.monotonic() + _HEAD_SECONDS
        finally:
            if closing:
                file.held.close()
        if closing:
            file.remove_marker()

    def _report(self, step: str, error: Exception | None) -> None:
        before, why = self.problem, getattr(error, "strerror", None) or "Out of memory"
        self._failures[step] = why if error else None
        if self.problem and not before:
            self._log("decision log failed", logging.ERROR, error=why)
        elif before and not self.problem:
            self._log("decision log resumed")
