"""Erasing records so that the chain still holds.

A plain file is overwritten in place, each line at its own length, so a server can go on appending.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from batchproof.audit.files import COMPRESSED, DAMAGED, cannot_read, find_files, open_file
from batchproof.audit.record import FORMAT, Chain, Erased, Record, decode, stated_chain
from batchproof.bundle.disk import locked, sync_folder

_LOCK = ".forget.lock"
_DRAFT = ".forget.draft"


@dataclass
class Forgotten:
    erased: int
    left: list[str]  # what could not be read or changed, and so may still hold such rows


class _Whose(msgspec.Struct):
    """How every record begins, even one that is cut short."""

    time: datetime
    request_id: str
    row_id: str | int | None = None


def forget(log: Path, *, id: str | None = None, before: datetime | None = None) -> Forgotten:
    """Erase the records with this id, or those from before this time."""
    files, unread = find_files(log)
    done, chain, now = Forgotten(0, unread), Chain(), datetime.now(UTC)
    limit = min(before or now, now)  # A later line may be still being written.

    def wanted(line: _Whose) -> bool:
        own = line.request_id if line.row_id is None else str(line.row_id)
        return line.time < limit and id in (None, own)

    with locked((log if log.is_dir() else log.parent) / _LOCK):
        for name, path in files.items():
            try:
                rewrite = _replace if path.suffix in COMPRESSED else _overwrite
                done.erased += rewrite(path, _lines(name, path, wanted, chain, done.left))
            except DAMAGED as error:
                done.left.append(cannot_read(name, error))
    return done


def _lines(
    name: str, path: Path, wanted: Callable[[_Whose], bool], chain: Chain, left: list[str]
) -> Iterator[tuple[bytes, bytes | None]]:
    """Each line and, if it is to be erased, what takes its place."""
    key, notes = chain.key, dict[str, None]()
    with open_file(path) as file:
        for number, line in enumerate(file, start=1):
            entry = None if line.isspace() else decode(line, f"{name}, line {number}")
            key = entry.key if entry and entry.previous else key
            if line.isspace() or isinstance(entry, Erased):
                yield line, None
            elif (whose := _whose(line, entry)) is None:
                notes[f"{name} has a damaged line, which does not say whose it is."] = None
                yield line, None
            elif not wanted(whose):
                yield line, None
            elif entry is None or entry.format == 1:  # It is in no chain.
                yield line, b""
            elif problem := chain.key_problem(key):
                notes[f"{name} was left as it is: it {problem}."] = None
                yield line, None
            else:
                yield line, _erased(line, entry, chain)
    left += notes


def _whose(line: bytes, record: Record | None) -> _Whose | None:
    text = line if record else line.partition(b',"model":')[0] + b"}"
    try:
        whose = msgspec.json.decode(text, type=_Whose)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return whose if whose.time.tzinfo else None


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
