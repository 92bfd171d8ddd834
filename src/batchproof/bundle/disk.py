"""Changing a folder so that other writers, a kill and a power cut all leave it usable."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec


def pretty_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_durably(path: Path, content: bytes) -> None:
    """Readers see the old content or the new. Writers must hold a lock: they share the draft."""
    draft = path.with_name(f".draft-{path.name}")
    draft.unlink(missing_ok=True)  # A killed writer may have been another user.
    write_durably(draft, content)
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    if sys.platform != "win32":  # which cannot open a folder
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Keep out other threads and processes. The system frees the lock if its holder dies.

    Without `wait`, a lock that another holds raises OSError. The library filelock would not do: it
    cannot lock a file that another user made, and several users may share a model's folder.
    """
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:
        if not path.exists():
            raise
        descriptor = os.open(path, os.O_RDONLY)  # Another user's. Only NFS needs it writable.
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
