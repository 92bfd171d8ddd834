"""Printing for people. Names come from users' files, so control characters are shown escaped."""

import sys
from collections.abc import Sequence
from typing import TextIO


def say(*lines: str) -> None:
    _write(lines, sys.stdout)


def warn(*lines: str) -> None:
    _write(lines, sys.stderr)


def _write(lines: Sequence[str], stream: TextIO) -> None:
    """A letter that the stream's encoding lacks is escaped too."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    for line in map(printable, lines):
        print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines whose cells line up."""
    widths = [min(40, max(map(len, column))) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
