"""Erasing records so that the chain still holds.

A plain file is overwritten in place, each line at its own length, so a server can go on appending.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from batchproof.audit.files import COMPRESSED, DAMAGED, cannot_read, find_files, open_file
from batchproof.audit.record import FORMAT, Chain, Erased, Record, decode, stated_chain
from batchproof.bundle.disk import locked, sync_folder
from batchproof.errors import BatchproofError, brief

_LOCK = ".forget.lock"
_DRAFT = ".forget.draft"


@dataclass
class Forgotten:
    erased: int = 0  # or, in a dry run, that would be
    left: list[str] = field(default_factory=list)  # why some such rows may remain


class _RecordStart(msgspec.Struct):
    """How every record begins, even one that is cut short."""

    time: datetime
    request_id: str
    row_id: str | int | None = None


@dataclass
class Selection:
    """The records to erase. Exactly one of the first three fields is given."""

    row_id: str | None = None
    request_id: str | None = None
    before: datetime | None = None
    other_kind: bool = False  # whether the id was met as the other kind of id

    def matches(self, record: _RecordStart) -> bool:
        if self.before is not None:
            return record.time < self.before
        row_id = None if record.row_id is None else str(record.row_id)
        if self.row_id is not None:
            self.other_kind |= record.request_id == self.row_id
            return row_id == self.row_id
        self.other_kind |= row_id == self.request_id
        return record.request_id == self.request_id

    def why_none(self) -> str:
        if self.row_id is not None:
            said = f"The log has no row with the id {brief(self.row_id)}."
            hint = " A request has that id. To erase its rows, use --request-id."
        else:
            said = f"The log has no request with the id {brief(self.request_id)}."
            hint = " A row has that id. To erase it, use --id."
        return said + hint if self.other_kind else said


def forget(log: Path, selection: Selection, *, dry_run: bool = False) -> Forgotten:
    files, unread = find_files(log)
    done, chain, began = Forgotten(left=unread), Chain(), datetime.now(UTC)
    if selection.before is not None and selection.before > began:
        raise BatchproofError(
            f"--before {selection.before.isoformat()} is in the future, so it would erase the "
            f"whole log. It is now {began.isoformat(timespec='seconds')}."
        )
    with nullcontext() if dry_run else locked((log if log.is_dir() else log.parent) / _LOCK):
        for name, path in files.items():
            lines = _lines(name, path, selection.matches, began, chain, done.left)
            try:
                if dry_run:
                    done.erased += sum(new is not None for _, new in lines)
                elif path.suffix in COMPRESSED:
                    done.erased += _replace(path, lines)
                else:
                    done.erased += _overwrite(path, lines)
            except DAMAGED as error:
                done.left.append(cannot_read(name, error))
    if selection.before is None and not (done.erased or done.left):
        raise BatchproofError(selection.why_none())
    return done


def _lines(
    name: str,
    path: Path,
    wanted: Callable[[_RecordStart], bool],
    began: datetime,
    chain: Chain,
    left: list[str],
) -> Iterator[tuple[bytes, bytes | None]]:
    """Each line and, if it is to be erased, what takes its place."""
    key, notes = chain.key, dict[str, None]()
    with open_file(path) as file:
        for number, line in enumerate(file, start=1):
            entry = None if line.isspace() else decode(line, f"{name}, line {number}")
            key = entry.key if entry and entry.previous else key
            if line.isspace() or isinstance(entry, Erased):
                yield line, None
            elif (start := _record_start(line, entry)) is None:
                notes[f"{name} has a damaged line, which does not say whose it is."] = None
                yield line, None
            elif not wanted(start):
                yield line, None
            elif start.time >= began:  # It may be still being written.
                notes[f"{name} has such a row from after this command began. Run it again."] = None
                yield line, None
            elif entry is None or entry.format == 1:  # It is in no chain.
                yield line, b""
            elif problem := chain.key_problem(key):
                notes[f"{name} was left as it is: it {problem}."] = None
                yield line, None
            else:
                yield line, _erased(line, entry, chain)
    left += notes


def _record_start(line: bytes, record: Record | None) -> _RecordStart | None:
    text = line if record else line.partition(b',"model":')[0] + b"}"
    try:
        start = msgspec.json.decode(text, type=_RecordStart)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return start if start.time.tzinfo else None


def _erased(line: bytes, record: Record, chain: Chain) -> bytes:
    """The digest is that of the line as it is now, so erasing it does not hide an edit."""
    digest, stated = chain.digest(line).decode(), stated_chain(line).decode(errors="replace")
    return msgspec.json.encode(
        Erased(format=FORMAT, erased=digest, previous=record.previous, key=record.key, chain=stated)
    )


def _overwrite(path: Path, lines: Iterator[tuple[bytes, bytes | None]]) -> int:
    erased = offset = 0
    with path.open("r+b", buffering=0) as file:
        for line, new in lines:
            if new is not None:
                room = len(line.rstrip(b"\r\n"))
                file.seek(offset)
                file.write(new.ljust(room) if len(new) <= room else b" " * room)
                erased += 1
            offset += len(line)
        os.fsync(file.fileno())
    return erased


def _replace(path: Path, lines: Iterator[tuple[bytes, bytes | None]]) -> int:
    path, erased = path.resolve(), 0
    draft, state = path.with_name(_DRAFT), path.stat()
    try:
        draft.touch(mode=0o600)
        with draft.open("wb") as raw:
            with COMPRESSED[path.suffix](raw, "wb") as file:
                for line, new in lines:
                    file.write(line if new is None else new + b"\n")
                    erased += new is not None
            raw.flush()
            os.fsync(raw.fileno())
        if erased:
            draft.chmod(state.st_mode)
            if state.st_uid != draft.stat().st_uid:
                os.chown(draft, state.st_uid, state.st_gid)
            draft.replace(path)
            sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)
    return erased
