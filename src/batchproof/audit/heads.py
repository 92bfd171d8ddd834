"""What a server says of its decision log in its own log, and reading that back.

It announces each file, and publishes the file's head as it grows. The last head closes the file.
Without one, records could have been cut from its end and nothing would show it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from batchproof.audit.files import DAMAGED, cannot_read, open_file
from batchproof.errors import BatchproofError

# The events.
OPENED = "decision log opened"
HEAD = "decision log head"
# A head's `state`: the file may grow, its writer closed it, or a later start did after a crash.
OPEN, CLOSED, RECOVERED = "open", "closed", "recovered"

# Whatever carries the server's log may put something before each line, or quote it.
_OPENED = re.compile(rb"decision log opened.*?file\W+([\w.-]+)")
_HEAD = re.compile(
    rb"decision log head.*?file\W+([\w.-]+).*?records\W+(\d+).*?head\W+(\w{64})"
    rb"(?:.*?state\W+(open|closed|recovered))?"
)
# Such a line quotes a request's id, in which a caller could spell out an event.
_REQUEST = re.compile(rb"\bevent\W+request\b")


class Head(NamedTuple):
    file: str
    records: int
    chain: bytes
    state: str  # empty if it is from a release that did not say


@dataclass
class Published:
    heads: dict[bytes, Head] = field(default_factory=dict)  # by chain
    unclosed: list[str] = field(default_factory=list)  # files
    recovered: list[str] = field(default_factory=list)


def read_heads(server_logs: Iterable[Path]) -> Published:
    by_file: dict[str, list[Head]] = {}
    for path in server_logs:
        for name, head in _events(path):
            heads = by_file.setdefault(name, [])
            if head:
                heads.append(head)
    found = Published()
    for name, heads in by_file.items():
        closed = [head for head in heads if head.state == CLOSED]
        recovered = [head for head in heads if head.state == RECOVERED]
        if closed or recovered:
            # A file is closed once. A later start cannot vouch for what was added after that.
            last = min(closed or recovered, key=lambda head: head.records)
            heads = [head for head in heads if head.state != RECOVERED] + [last]
            if not closed:
                found.recovered.append(name)
        elif not heads or any(head.state == OPEN for head in heads):
            found.unclosed.append(name)
        found.heads |= {head.chain: head for head in heads}
    return found


def _events(path: Path) -> list[tuple[str, Head | None]]:
    """Each event's file and, unless the event only announces that file, its head."""
    events: list[tuple[str, Head | None]] = []
    try:
        with open_file(path) as file:
            for line in file:
                if b"decision log " not in line or _REQUEST.search(line):
                    continue
                if match := _HEAD.search(line):
                    name, state = match[1].decode(), (match[4] or b"").decode()
                    events.append((name, Head(name, int(match[2]), match[3], state)))
                elif match := _OPENED.search(line):
                    events.append((match[1].decode(), None))
    except DAMAGED as error:
        raise BatchproofError(cannot_read(str(path), error)) from error
    return events
