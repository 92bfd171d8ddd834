"""The files of a decision log, wherever rotation has left them."""

import bz2
import gzip
import lzma
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from batchproof.errors import BatchproofError

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DAMAGED = (OSError, EOFError, zlib.error, lzma.LZMAError)


def find_files(log: Path) -> tuple[dict[str, Path], list[str]]:
    """The log's files by name, oldest first, and a sentence about each thing that is not one."""
    if log.is_file():
        return {log.name: log}, []
    if not log.is_dir():
        raise BatchproofError(f"There is no decision log at {log}.")
    found, unread = {}, []

    def refused(error: OSError) -> None:
        unread.append(f"{error.filename} was not read: {error.strerror}.")

    for folder, folders, files in os.walk(log, onerror=refused):
        folders[:] = [name for name in folders if name != "lost+found"]
        links = [name for name in folders if Path(folder, name).is_symlink()]
        for path in (Path(folder, name) for name in (*files, *links)):
            name = path.relative_to(log).as_posix()
            if ".jsonl" in path.name and path.is_file():
                found[name] = path
            elif path.is_dir():
                unread.append(f"{name} was not read: it is a link to a folder.")
            elif not path.name.startswith("."):
                unread.append(f"{name} was not read: it is not a .jsonl file.")
    if not found:
        why = unread[0] if unread else "It has no .jsonl file."
        raise BatchproofError(f"There is no decision log in {log}. {why}")
    return dict(sorted(found.items(), key=lambda item: (item[1].name, item[0]))), sorted(unread)


def open_file(path: Path) -> IO[bytes]:
    file: IO[bytes] = COMPRESSED.get(path.suffix, open)(path, "rb")
    return file


def cannot_read(name: str, error: Exception) -> str:
    return f"{name} was not read to its end: {getattr(error, 'strerror', None) or error}."
