"""Closing the files of processes that died.

While a process has a file open, it holds a lock on a hidden marker beside it. The system frees the
lock when the process dies, so a marker that can be locked belongs to a file that nobody will close.
"""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from batchproof.audit.files import DAMAGED, cannot_read, find_files, open_file
from batchproof.audit.heads import HEAD, RECOVERED
from batchproof.audit.record import decode, stated_chain
from batchproof.bundle.disk import locked
from batchproof.errors import BatchproofError


def marker_of(file: Path) -> Path:
    return file.with_name(f".{file.stem}.open")


def close_abandoned(folder: Path, log: Callable[..., None]) -> None:
    """Publish the last head of each such file. The file itself is not changed."""
    for marker in sorted(folder.glob(".*.open")):
        name = f"{marker.stem.removeprefix('.')}.jsonl"
        try:
            with locked(marker, wait=False):
                # Rotation may have renamed, compressed or copied it since.
                copies = [p for p in find_files(folder)[0].values() if p.name.startswith(name)]
                if not copies:  # Its writer may be about to make it.
                    continue
                records, head = max(map(_last_head, copies))
                if records:
                    log(HEAD, file=name, records=records, head=head.decode(), state=RECOVERED)
        except (BlockingIOError, BatchproofError):  # It is in use, or not a log that we can read.
            continue
        except DAMAGED as error:
            log("decision log not closed", logging.ERROR, error=cannot_read(name, error))
            continue
        with suppress(OSError):
            marker.unlink()


def _last_head(path: Path) -> tuple[int, bytes]:
    """How many whole records a file has, and the chain of the last."""
    records, head = 0, b""
    with open_file(path) as file:
        for line in file:
            if decode(line, path.name):
                records, head = records + 1, stated_chain(line)
        os.fsync(file.fileno())  # A head is published only for what would outlive a power cut.
    return records, head
